"""Numbers as spreadsheets write them, with a decimal point or comma and marks between thousands."""

import itertools
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from pyro_vt.logs.columns import refuse

_OTHER = {".": ",", ",": "."}


def _grouped(marks: str) -> str:
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+"


def with_numbers(
    blocks: Iterable[pd.DataFrame], names: list[str], mark: str | None, delimiter: str
) -> pd.DataFrame:
    """Join a file's blocks of text, with the columns `names` as numbers.

    Without a decimal `mark`, it is that of the first number that can be read only one way. From there on
    each block is converted as it comes, which is quicker and smaller than holding the text.
    """
    waiting, done = [], []
    for block in blocks:
        waiting.append(block)
        if mark := mark or _evident_mark([block[name] for name in names]):
            done += [_converted(x, names, mark) for x in waiting]
            waiting.clear()
    for block in waiting:
        for name, doubtful in itertools.product(names, ",." if delimiter == ";" else ","):
            fractions = _fractions(block[name], doubtful)
            why = 'whose mark could be a decimal or a thousands one. Give decimal as "." or ","'
            refuse(fractions, len(fractions) > 0, why)
        done.append(_converted(block, names, "."))
    frame = pd.concat(done)
    return frame.astype({name: str for name in names if frame[name].dtype == object})


def _fractions(cells: pd.Series, mark: str) -> pd.Series:
    marked = cells[cells.str.contains(mark, regex=False)].str.strip()
    return marked[marked.str.fullmatch(rf"[^{mark}:]*[{mark}][0-9]+(?:[eE][-+]?[0-9]+)?")]


def _evident_mark(texts: list[pd.Series]) -> str | None:
    for mark, cells in itertools.product(".,", texts):
        if not _fractions(cells, mark).str.fullmatch(_grouped(mark)).all():
            return mark
    return None


def _converted(block: pd.DataFrame, names: list[str], mark: str) -> pd.DataFrame:
    return pd.DataFrame({name: _parsed(x, mark) if name in names else x for name, x in block.items()})


def _parsed(cells: pd.Series, mark: str) -> pd.Series:
    """Return a column of text as numbers. A cell that is no number with this decimal `mark` stays text."""
    if mark == "." and (whole := _all_numbers(cells)) is not None:
        return whole
    if re.search(r":|[0-9][-/][0-9]", cells.iloc[0]):  # Dates or times.
        return cells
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
