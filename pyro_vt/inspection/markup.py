"""Pieces of HTML. Whatever is given as text is escaped here, and nowhere else."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape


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
