"""Drawing our results with the published values marked."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from pyro_vt.core.storage import atomic
from pyro_vt.plots.curves import learning_curves
from pyro_vt.plots.style import as_text, axes, line_style
from pyro_vt.reproduce.preset import Figure, Sweep


def draw_curves(figure: Figure, curves: pd.DataFrame, last: int, path: Path) -> None:
    """Save the curves, with a diamond at each published final value and a ring at each published crossing."""
    canvas, ax = _canvas(figure)
    learning_curves(curves, last, ax=ax)
    legend = ax.get_legend()
    assert legend is not None
    labels = [text.get_text() for text in legend.get_texts()]
    entries: dict[str, Any] = dict(zip(labels, legend.legend_handles, strict=True))
    if figure.axis == "gradient steps":
        ax.set(xlabel="Gradient steps", ylabel="Discounted return", xscale="symlog")
    if figure.threshold is not None:
        ax.axhline(figure.threshold, color="grey", linewidth=0.6, linestyle=":")
    marks = {"paper: final return": "D", "paper: reaches the line": "o"}
    for index, label in enumerate(curves.method.unique()):
        if (paper := figure.published.get(label)) is None:
            continue
        points = [(curves.step.max(), paper.final), (paper.reached, figure.threshold)]
        for (name, marker), (x, y) in zip(marks.items(), points, strict=True):
            if x is not None and y is not None and x <= curves.step.max():
                look = {"marker": marker, "linestyle": "", "markerfacecolor": "white", "markeredgewidth": 1.5}
                ax.plot(x, y, color=line_style(index)["color"], clip_on=False, zorder=3, **look)  # type: ignore[arg-type]
                (entries[name],) = ax.plot([], [], color="grey", **look)  # type: ignore[arg-type]
    ax.legend(entries.values(), entries.keys(), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    save(canvas, path)


def draw_sweep(figure: Figure, sweep: Sweep, table: pd.DataFrame, path: Path) -> None:
    """Save each method's score against the swept value, with 95% intervals."""
    canvas, ax = _canvas(figure)
    for index, (label, own) in enumerate(table.groupby("method", sort=False)):
        look = {"marker": "o", "capsize": 3, "label": as_text(label), **line_style(index)}
        ax.errorbar(own[sweep.key], own.score, own.score_margin, **look)
    ax.set(xlabel=as_text(sweep.key), ylabel="Score", xscale=sweep.scale)
    ax.set_xticks(sweep.values, [f"{value:g}" for value in sweep.values])
    ax.minorticks_off()
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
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
