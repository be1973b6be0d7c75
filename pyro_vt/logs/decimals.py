"""Numbers as spreadsheets write them, with a decimal point or comma and marks between thousands."""

import numpy as np
import pandas as pd

from pyro_vt.logs.columns import refuse

_OTHER = {".": ",", ",": "."}


def _grouped(marks: str) -> str:
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+"


def decimal_mark(texts: list[pd.Series], delimiter: str) -> str:
    """Find the decimal mark of a file's numeric columns, from a number that can be read only one way."""
    doubtful = None
    for mark in ".,":
        for cells in texts:
            marked = cells[cells.str.contains(mark, regex=False)].str.strip()
            fractions = marked[marked.str.fullmatch(rf"[^{mark}:]*[{mark}][0-9]+(?:[eE][-+]?[0-9]+)?")]
            if not fractions.str.fullmatch(_grouped(mark)).all():
                return mark
            if len(fractions) and (mark == "," or delimiter == ";"):
                doubtful = fractions
    if doubtful is not None:
        refuse(doubtful, True, 'whose mark could be a decimal or a thousands one. Give decimal as "." or ","')
    return "."


def parsed(cells: pd.Series, mark: str) -> pd.Series:
    """Return a column of text as numbers. A cell that is no number with this decimal `mark` stays text."""
    if mark == "." and (whole := _all_numbers(cells)) is not None:
        return whole
    text = cells.str.strip().str.replace("\N{MINUS SIGN}", "-")
    thousands = f"{_OTHER[mark]} '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
    grouped = text.str.fullmatch(rf"{_grouped(thousands)}(?:[{mark}][0-9]*)?")
    text[grouped] = text[grouped].str.replace(f"[{thousands}]", "", regex=True)
    stray = text.str.fullmatch(rf"[-+]?[0-9]*[{_OTHER[mark]}][0-9]+(?:[eE][-+]?[0-9]+)?")
    refuse(cells, stray, f"but the file's decimal mark is {mark!r}")
    text = text.str.replace(mark, ".", regex=False)
    if (whole := _all_numbers(text)) is not None:
        return whole
    return cells.mask(pd.to_numeric(text, errors="coerce").notna(), text)


def _all_numbers(text: pd.Series) -> pd.Series | None:
    try:
        return pd.Series(np.array(text.tolist(), float), text.index, name=text.name)
    except ValueError:
        return None
