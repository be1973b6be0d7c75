"""Learning curves."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from scipy import special

from pyro_vt.plots.style import as_text, axes, legend_beside, line_style


def learning_curves(curves: pd.DataFrame, ylabel: str, *, ax: Axes | None = None) -> Axes:
    """Draw `curves` (``method, step, mean, margin``), a line and a band for each method."""
    ax = axes(ax)
    lines = {}
    for index, (label, own) in enumerate(curves.groupby("method", sort=False)):
        (lines[as_text(label)],) = ax.plot(own.step, own["mean"], **line_style(index))
        band = (own["mean"] - own.margin, own["mean"] + own.margin)
        ax.fill_between(own.step, *band, color=line_style(index)["color"], alpha=0.15, linewidth=0)
    ax.set(xlabel="Environment steps", ylabel=ylabel, xlim=(0, None))
    legend_beside(ax, lines)
    return ax


def learning_curve(subject: Any, *, last: int = 20, ax: Axes | None = None) -> Axes:
    """Draw the learning curves of results, or the episodes of an agent or its history.

    One run gets a dot for each episode, and the mean of the `last` ones with its 95% t interval.
    """
    if hasattr(subject, "curves"):
        return subject.plot(ax)
    episodes = getattr(subject, "history", subject).episodes
    if episodes.empty:
        raise ValueError("No episode has ended yet, so there is no curve to draw.")
    returns = episodes.discounted_return
    window = returns.rolling(last, min_periods=1)
    margin = (window.std() / window.count() ** 0.5 * special.stdtrit(window.count() - 1, 0.975)).where(
        window.count() > 4
    )
    curve = {"method": episodes.method, "step": episodes.end_step, "mean": window.mean(), "margin": margin}
    ax = learning_curves(pd.DataFrame(curve), "Discounted return", ax=ax)
    (dots,) = ax.plot(episodes.end_step, returns, ".", color="0.6", markersize=4, zorder=1)
    legend_beside(ax, {f"mean of last {last}": ax.lines[-2], "episode": dots})
    return ax
