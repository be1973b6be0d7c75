"""A table's columns as checked arrays. Every refusal names the column and the row."""

import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_vt.core.settings import require_known
from pyro_vt.core.spaces import LARGEST, Array

_FLAGS = dict.fromkeys(["1", "1.0", "true", "yes"], True) | dict.fromkeys(["0", "0.0", "false", "no"], False)


def folded(name: object) -> str:
    """Return the form in which names are compared: no letter case or outer space, one spelling of accents."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def position(header: Iterable[Hashable], name: Hashable) -> int:
    """Find a column by its exact name, or failing that by its `folded` one."""
    names = list(header)
    found = [index for index, own in enumerate(names) if own == name]
    found = found or [index for index, own in enumerate(names) if folded(own) == folded(name)]
    if not found:
        require_known(str(name), map(str, names), "column")
    if len(found) > 1:
        raise ValueError(f"The log has {len(found)} columns called {name!r}. Rename all but one.")
    return found[0]


def column(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return a column, or the index if it has that name, refusing empty cells."""
    if name == frame.index.name and name not in frame.columns:
        cells = frame.index.to_series()
    else:
        cells = frame.iloc[:, position(frame.columns, name)]
    empty = cells.isna()
    if pd.api.types.is_string_dtype(cells):
        cells = cells.str.strip()
        empty |= cells == ""
    if empty.any():
        raise ValueError(
            f"The column {cells.name!r} is empty in row {cells.index[empty.argmax()]}. Fill the cell, "
            "or drop the row and name a time column so that the gap breaks the chain."
        )
    return cells


def refuse(cells: pd.Series, bad: Any, why: str) -> None:
    """Raise for the first cell that is `bad`."""
    if np.any(bad):
        row = int(np.argmax(bad))
        (value,) = cells.iloc[[row]].tolist()
        raise ValueError(f"The column {cells.name!r} has {value!r:.80} in row {cells.index[row]}, {why}.")


def numbers(cells: pd.Series) -> Array:
    """Return finite numbers, shape ``(rows, width)``. The width is 1 unless the cells hold arrays."""
    if cells.dtype.kind in "mMc":
        refuse(cells, True, "which is not a real number")
    if isinstance(cells.iloc[0], list | tuple | np.ndarray):
        width = np.size(cells.iloc[0])
        refuse(cells, cells.map(np.size) != width, f"where the first row has {width} numbers")
        values = np.array([np.ravel(cell) for cell in cells], float)
    else:
        values = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)[:, None]
    refuse(cells, ~(np.abs(values) <= LARGEST).all(-1), "which is not a finite number")
    return values


def flags(cells: pd.Series) -> Array:
    """Read true and false, yes and no, or 1 and 0."""
    values = _look_up(cells, _FLAGS)
    refuse(cells, np.isnan(values), "where true or false (or 1 or 0) is needed")
    return values.astype(bool)


def positions(cells: pd.Series, names: Sequence[Any]) -> Array:
    """Return each cell's position among `names`."""
    table = {folded(name): index for index, name in enumerate(names)}
    if len(table) < len(names):
        raise ValueError(f"The actions {list(names)} must differ by more than letter case.")
    values = _look_up(cells, table)
    refuse(cells, np.isnan(values), f"which is not among the actions {list(names)}")
    return values


def _look_up(cells: pd.Series, table: dict[str, Any]) -> Array:
    codes, distinct = pd.factorize(cells)
    keys = [folded(value) for value in distinct]
    return np.array([table.get(key, table.get(key.removesuffix(".0"))) for key in keys], float)[codes]
