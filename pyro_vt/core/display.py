"""What every display shares: pieces of HTML, and the look of plots. Users' text is escaped only here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's colours, which stay apart under the common kinds of colour blindness."""


def short(value: Any) -> str:
    """Write a value, or the values in a list, to three significant digits."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(short, value))})"
    return f"{value:.3g}" if isinstance(value, float) else str(getattr(value, "__name__", value))


def element(tag: str, text: object, attributes: str = "") -> str:
    """Wrap text in a tag."""
    return f"<{tag}{attributes and ' ' + attributes}>{escape(str(text))}</{tag}>"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Make a table whose first column names the rows."""
    head = "".join(element("th", name) for name in header)
    body = "".join(
        f"<tr>{element('th', first)}{''.join(element('td', x) for x in rest)}</tr>" for first, *rest in rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def facts(rows: Mapping[str, object]) -> str:
    """List names beside their values."""
    left = "text-align:left;vertical-align:top"
    name_style, value_style = f'style="{left};white-space:nowrap"', f'style="{left}"'
    cells = (element("th", name, name_style) + element("td", x, value_style) for name, x in rows.items())
    return f'<table class="facts">{"".join(f"<tr>{row}</tr>" for row in cells)}</table>'


def card(title: str, *parts: str) -> str:
    """Put a title over pieces of HTML, for a notebook. A dollar sign in them is not mathematics."""
    opening = '<div class="tex2jax_ignore mathjax_ignore" style="max-width:60em">'
    return f"{opening}{element('b', title)}{''.join(parts)}</div>"


@contextmanager
def progress(title: str, total: float | None, *, shown: bool) -> Iterator[Callable[..., None]]:
    """Show a bar on a terminal or in a notebook. Give what moves it: by an amount, or to ``completed``."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not (shown and (console.is_terminal or (console.is_jupyter and find_spec("ipywidgets"))))
    with Progress(console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(title, total=total)
        yield lambda advance=None, **state: bar.update(task, advance=advance, **state)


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
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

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
