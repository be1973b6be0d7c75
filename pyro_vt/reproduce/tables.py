"""A figure's table as text."""

import math
from typing import Any

import numpy as np
import pandas as pd


def cells(table: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows of text, with each margin joined to the column before it."""
    columns: dict[str, list[str]] = {}
    for name in table.columns:
        texts = [_text(value) for value in table[name]]
        if str(name).endswith("margin") and columns:
            last = list(columns)[-1]
            pairs = zip(columns[last], texts, strict=True)
            columns[last] = [f"{value} ± {margin}" if margin else value for value, margin in pairs]
        else:
            columns[str(name).replace("_", " ")] = texts
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def markdown(table: pd.DataFrame) -> str:
    """Return the table in Markdown, in which its cells stay plain text."""
    header, rows = cells(table)
    lines = [map(escaped, header), ["---"] * len(header), *(map(escaped, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def escaped(text: str) -> str:
    """Keep Markdown from reading text as markup."""
    return "".join(f"\\{x}" if x in "\\`*_[]<>|&$" else x for x in " ".join(text.split()))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value == math.inf:
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 12):.3g}"
