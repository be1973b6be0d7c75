"""Drawing our results with the published values marked."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from pyro_vt.core.display import as_text, axes, learning_curves, legend_beside, line_style
from pyro_vt.core.storage import atomic
from pyro_vt.reproduce.preset import Figure, Sweep


def draw_curves(figure: Figure, curves: pd.DataFrame, labels: tuple[str, str], path: Path) -> None:
    """Save the curves, with a diamond at each published final value and a ring at each published crossing.

    Args:
        figure: The title, the threshold and the published values.
        curves: ``method, step, mean, margin``.
        labels: Of the x and the y axis.
        path: The picture's file.
    """
    canvas, ax = _canvas(figure)
    learning_curves(curves, labels[1], ax=ax)
    entries = dict(zip(map(as_text, curves.method.unique()), ax.lines, strict=True))
    ax.set(xlabel=labels[0], xscale="symlog" if figure.axis == "gradient steps" else "linear")
    if figure.threshold is not None:
        ax.axhline(figure.threshold, color="grey", linewidth=0.6, linestyle=":")
    marks = {"paper: final": "D", "paper: reaches the line": "o"}
    for index, label in enumerate(curves.method.unique()):
        if (paper := figure.published.get(label)) is None:
            continue
        points = [(curves.step.max(), paper.final), (paper.reached, figure.threshold)]
        for (name, marker), (x, y) in zip(marks.items(), points, strict=True):
            if x is not None and y is not None and x <= curves.step.max():
                look: dict[str, Any] = {"marker": marker, "ls": "", "mfc": "white", "mew": 1.5}
                ax.plot(x, y, color=line_style(index)["color"], clip_on=False, zorder=3, **look)
                (entries[name],) = ax.plot([], [], color="grey", **look)
    legend_beside(ax, entries)
    save(canvas, path)


def draw_sweep(figure: Figure, sweep: Sweep, table: pd.DataFrame, path: Path) -> None:
    """Save each method's score against the swept value, with 95% intervals."""
    canvas, ax = _canvas(figure)
    bars = {
        as_text(label): ax.errorbar(
            own[sweep.key], own.score, own.score_margin, marker="o", capsize=3, **line_style(index)
        )
        for index, (label, own) in enumerate(table.groupby("method", sort=False))
    }
    ax.set(xlabel=as_text(sweep.key), ylabel="Score", xscale=sweep.scale)
    ax.set_xticks(sweep.values, [f"{value:g}" for value in sweep.values])
    ax.minorticks_off()
    legend_beside(ax, bars)
    save(canvas, path)


def save(canvas: Canvas, path: Path) -> None:
    """Write a picture atomically."""
    with atomic(path) as temporary:
        canvas.savefig(temporary, dpi=90)


def _canvas(figure: Figure) -> tuple[Canvas, Axes]:
    canvas = Canvas(figsize=(7.5, 3.8), layout="constrained")
    ax = axes(canvas.subplots())
    ax.set_title(as_text(figure.title), loc="left")
    return canvas, ax
