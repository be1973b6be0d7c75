"""Learning curves."""

import pandas as pd
from matplotlib.axes import Axes

from pyro_vt.plots.style import as_text, axes, line_style


def learning_curves(curves: pd.DataFrame, last: int, *, ax: Axes | None = None) -> Axes:
    """Draw `curves` (``method, step, mean, margin``), which average the `last` episodes."""
    ax = axes(ax)
    lines = {}
    for index, (label, own) in enumerate(curves.groupby("method", sort=False)):
        (lines[as_text(label)],) = ax.plot(own.step, own["mean"], **line_style(index))
        band = (own["mean"] - own.margin, own["mean"] + own.margin)
        ax.fill_between(own.step, *band, color=line_style(index)["color"], alpha=0.15, linewidth=0)
    ax.set(xlabel="Environment steps", ylabel=f"Discounted return, last {last} episodes", xlim=(0, None))
    ax.legend(lines.values(), lines.keys(), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
