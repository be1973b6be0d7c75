"""The look that all plots share."""

from collections.abc import Mapping
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's colours, which stay apart under the common kinds of colour blindness."""


def axes(ax: Axes | None, size: tuple[float, float] = (7, 4.2)) -> Axes:
    """Return `ax`, or new axes, without the top and right spines."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line_style(index: int) -> dict[str, Any]:
    """Give the `index`-th line a colour, and a dash pattern once the colours repeat."""
    dashes = ("-", "--", ":", "-.")
    return {"color": PALETTE[index % len(PALETTE)], "linestyle": dashes[index // len(PALETTE) % len(dashes)]}


def distinct_colours(count: int) -> list[str]:
    """Return `count` colours: the palette's, or if those run out, even steps in lightness."""
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return [to_hex(colormaps["viridis"](index / (count - 1))) for index in range(count)]


def legend_beside(ax: Axes, entries: Mapping[str, Any], title: str | None = None) -> None:
    """Put a legend to the right of the axes, where it covers nothing."""
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(entries) // 16}
    ax.legend(entries.values(), entries.keys(), title=title, frameon=False, **place)


def as_text(label: object) -> str:
    """Keep Matplotlib from reading a user's name as mathematics."""
    return str(label).replace("$", r"\$")
