"""Logs in CSV and Parquet files, read as people save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from pyro_vt.core.settings import import_extra
from pyro_vt.core.storage import PathLike
from pyro_vt.logs.columns import ROLES, bare, named, position, refuse, roles_of, usual_names

MOST_BYTES = 256 * 2**20
"""The size of a file, and of a Parquet file's columns once expanded."""
MOST_CELLS = 10_000_000
"""Rows times the columns that are read."""
LONGEST_LINE = 2**20
HEADER_WITHIN = 50
"""The header is among this many first rows."""
BLOCK_ROWS = 16_384

_SPLIT = "Split it and fit each part, or load it yourself and use Transitions.from_frame."
_TORN = "was cut short, as by a crash or a writer that is still at work"
_OTHER = {".": ",", ",": "."}


def read_log(path: PathLike, options: Mapping[str, Any], decimal: str | None, encoding: str) -> pd.DataFrame:
    """Return the columns that play a part, given the `options` of `Transitions.from_frame`."""
    path = Path(path).expanduser()
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {decimal!r}.')
    if not path.is_file():
        raise FileNotFoundError(f"There is no log file at {path}.")
    _limit(path.stat().st_size, MOST_BYTES, "bytes")
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path, options)
    try:
        with path.open(encoding=encoding, newline="") as file:
            return _read_csv(file, options, decimal)
    except UnicodeError as error:
        if "unexpected end of data" in str(error):
            raise ValueError(f"Its last row {_TORN}. Delete that row.") from None
        raise ValueError(
            f"It is not text in {encoding.removesuffix('-sig')}. Save a workbook as CSV, unpack an archive, "
            "or give the text's encoding, such as cp1252 or utf-16."
        ) from None
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding.") from None


def _limit(size: int, most: int, what: str) -> None:
    if size > most:
        raise ValueError(f"It has more than the limit of {most:,} {what}. {_SPLIT}")


def _wanted(roles: Mapping[str, Any], header: Sequence[str], parts: Sequence[str] = ROLES) -> list[int]:
    return sorted({position(header, name) for name in named(roles, parts)})


def _read_parquet(path: Path, options: Mapping[str, Any]) -> pd.DataFrame:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            header = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            names = [header[index] for index in _wanted(roles_of(header, options), header)]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            parts = [group.column(index) for group in groups for index in range(group.num_columns)]
            parts = [x for x in parts if any(f"{x.path_in_schema}.".startswith(f"{n}.") for n in names)]
            _limit(sum(part.num_values for part in parts), MOST_CELLS, "cells")
            _limit(sum(part.total_uncompressed_size for part in parts), MOST_BYTES, "bytes once expanded")
        # Repeated text is stored once, so its expanded size shows only when it is read unexpanded.
        table = parquet.read_table(path, columns=names, read_dictionary=names)
        texts = [x for own in table.columns if arrow.types.is_dictionary(own.type) for x in own.chunks]
        longest = (max(map(len, x.dictionary.drop_null().to_pylist()), default=0) * len(x) for x in texts)
        _limit(sum(longest), MOST_BYTES, "bytes once expanded")
        return table.to_pandas(ignore_metadata=True)
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"It is damaged, or not a Parquet file ({error}).") from None


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), ""), 1):
        if "\0" in line:
            if number == 1:
                raise UnicodeError  # As UTF-16 is, when it is read as UTF-8.
            raise ValueError(f"Line {number} is filled with zero bytes, so it {_TORN}. Delete that line.")
        if len(line) == LONGEST_LINE:
            raise ValueError(f"It has a line of more than the limit of {LONGEST_LINE:,} characters.")
        yield line


def _find_header(top: list[str], options: Mapping[str, Any]) -> tuple[int, str]:
    """Return the line and the delimiter that give most of the named columns, and then most columns."""
    names = {*map(bare, named(options)), *usual_names("action", "reward")}

    def fit(place: tuple[int, str]) -> tuple[int, int]:
        cells = {bare(cell) for cell in top[place[0]].split(place[1])} - {""}
        return len(names & cells), sum(any(map(str.isalpha, cell)) for cell in cells)

    return max(itertools.product(range(len(top)), ",;\t|"), key=fit)


def _read_csv(file: TextIO, options: Mapping[str, Any], decimal: str | None) -> pd.DataFrame:
    lines = _lines(file)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        raise ValueError("It is empty.")
    start, delimiter = _find_header(top, options)
    records = csv.reader(itertools.chain(top[start:], lines), delimiter=delimiter, skipinitialspace=True)
    try:
        header = [name.strip() for name in next(records)]
        roles = roles_of(header, options)
        textual = {"episode", *["time", "date"] * bool(options.get("time_format"))}
        if (
            options.get("actions") is not None
            and _all_numbers(pd.Series(options["actions"]).explode()) is None
        ):
            textual.add("action")
        names = [header[index] for index in _wanted(roles, header, [x for x in ROLES if x not in textual])]
        blocks = _blocks(enumerate(records, start + 2), header, _wanted(roles, header), delimiter)
        return _with_numbers(blocks, names, decimal, delimiter)
    except csv.Error as error:
        raise ValueError(f"It is not valid CSV near line {start + records.line_num}: {error}.") from None


def _blocks(
    records: Iterator[tuple[int, list[str]]], header: list[str], wanted: list[int], delimiter: str
) -> Iterator[pd.DataFrame]:
    """Yield the `wanted` columns of numbered records as text, some rows at a time."""
    width = max(index for index, name in enumerate(header) if name) + 1
    filled = ((number, record) for number, record in records if any(map(str.strip, record)))
    rows = 0
    while True:
        numbers: list[int] = []
        cells: list[str] = []
        for number, record in itertools.islice(filled, min(BLOCK_ROWS, MOST_CELLS // len(wanted) + 1)):
            if len(record) < width:
                raise ValueError(
                    f"Row {number} has {len(record)} cells, but the header has {width}. It probably {_TORN}. "
                    "Complete the row or delete it."
                )
            if len(record) > width and "".join(record[width:]).strip():
                raise ValueError(
                    f"Row {number} has {len(record)} cells, but the header has {width}. "
                    f"A cell that holds {delimiter!r} must be in quotes."
                )
            numbers.append(number)
            cells += map(record.__getitem__, wanted)
        if not numbers:
            break
        rows += len(numbers)
        _limit(rows * len(wanted), MOST_CELLS, "cells")
        columns = {header[place]: cells[offset :: len(wanted)] for offset, place in enumerate(wanted)}
        yield pd.DataFrame(columns, pd.Index(np.array(numbers)), dtype=str)
    if not rows:
        raise ValueError("The log has no rows.")


def _grouped(marks: str) -> str:
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+"


def _with_numbers(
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
    return frame.astype({name: "string" for name in names if frame[name].dtype == object})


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
    if re.search(r"(?i)[:[]|[0-9][-/][0-9]|true|false", cells.iloc[0]):  # Times, arrays or flags.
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
    cells = np.asarray(text, object)
    try:
        return pd.Series(np.where(cells == "", "nan", cells).astype(float), text.index, name=text.name)
    except ValueError:
        return None
