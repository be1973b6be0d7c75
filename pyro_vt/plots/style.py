"""The look that all plots share."""

from typing import Any

from matplotlib.axes import Axes

PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's colours, which stay apart under the common kinds of colour blindness."""


def axes(ax: Axes | None) -> Axes:
    """Return `ax`, or new axes, without the top and right spines."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line_style(index: int) -> dict[str, Any]:
    """Give the `index`-th line a colour, and a dash pattern once the colours repeat."""
    dashes = ("-", "--", ":", "-.")
    return {"color": PALETTE[index % len(PALETTE)], "linestyle": dashes[index // len(PALETTE) % len(dashes)]}


def as_text(label: object) -> str:
    """Keep Matplotlib from reading a user's name as mathematics."""
    return str(label).replace("$", r"\$")
