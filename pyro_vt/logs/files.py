"""Logs in CSV and Parquet files, read as people save them."""

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from pyro_vt.core.settings import import_extra
from pyro_vt.core.storage import PathLike
from pyro_vt.logs import decimals, roles
from pyro_vt.logs.columns import folded, position

MOST_BYTES = 256 * 2**20
"""The size of a file, and of a Parquet file's columns once expanded."""
MOST_CELLS = 10_000_000
"""Rows times the columns that are read."""
LONGEST_LINE = 2**20
HEADER_WITHIN = 50
"""The header is among this many first rows."""
BLOCK_ROWS = 16_384

_SPLIT = "Split it and fit each part, or load it yourself and use Transitions.from_frame."


def read_log(
    path: PathLike, options: Mapping[str, Any], decimal: str | None, encoding: str
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the columns that are needed, and `options` with the columns' roles completed."""
    path = Path(path)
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
    except UnicodeError:
        raise ValueError(
            f"It is not text in {encoding.removesuffix('-sig')}. Save a workbook as CSV, unpack an archive, "
            "or give the text's encoding, such as cp1252 or utf-16."
        ) from None
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding.") from None


def _limit(size: int, most: int, what: str) -> None:
    if size > most:
        raise ValueError(f"It has more than the limit of {most:,} {what}. {_SPLIT}")


def _wanted(
    options: Mapping[str, Any], header: Sequence[str], parts: Sequence[str] = roles.ROLES
) -> list[int]:
    return sorted({position(header, name) for name in roles.named(options, parts)})


def _read_parquet(path: Path, options: Mapping[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            header = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            options = roles.completed(options, header)
            names = [header[index] for index in _wanted(options, header)]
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
        frame = table.to_pandas(ignore_metadata=True)
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"It is damaged, or not a Parquet file ({error}).") from None
    return frame, options


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(LONGEST_LINE):
        if len(line) == LONGEST_LINE:
            raise ValueError(f"It has a line of more than the limit of {LONGEST_LINE:,} characters.")
        yield line


def _find_header(top: list[str], options: Mapping[str, Any]) -> tuple[int, str]:
    """Return the line and the delimiter that give most of the named columns, and then most columns."""
    names = set(map(folded, roles.named(roles.required(options))))

    def fit(place: tuple[int, str]) -> tuple[int, int]:
        cells = {folded(cell.strip().strip('"')) for cell in top[place[0]].split(place[1])} - {""}
        return len(names & cells), sum(any(map(str.isalpha, cell)) for cell in cells)

    return max(itertools.product(range(len(top)), ",;\t|"), key=fit)


def _read_csv(
    file: TextIO, options: Mapping[str, Any], decimal: str | None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    lines = _lines(file)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        raise ValueError("It is empty.")
    start, delimiter = _find_header(top, options)
    records = csv.reader(itertools.chain(top[start:], lines), delimiter=delimiter, skipinitialspace=True)
    try:
        header = [name.strip() for name in next(records)]
        options = roles.completed(options, header)
        numeric = [role for role in roles.NUMERIC if role != "action" or "actions" not in options]
        if "time_format" in options:
            numeric.remove("time")
        names = [header[index] for index in _wanted(options, header, numeric)]
        blocks = _blocks(enumerate(records, start + 2), header, _wanted(options, header), delimiter)
        return decimals.with_numbers(blocks, names, decimal, delimiter), options
    except csv.Error as error:
        raise ValueError(f"It is not valid CSV near line {start + records.line_num}: {error}.") from None


def _blocks(
    records: Iterator[tuple[int, list[str]]], header: list[str], wanted: list[int], delimiter: str
) -> Iterator[pd.DataFrame]:
    """Yield the `wanted` columns of numbered records as text, some rows at a time."""
    width = max(index for index, name in enumerate(header) if name) + 1
    filled = ((number, record) for number, record in records if "".join(record).strip())
    rows = 0
    while True:
        numbers: list[int] = []
        cells: list[str] = []
        for number, record in itertools.islice(filled, min(BLOCK_ROWS, MOST_CELLS // len(wanted) + 1)):
            if len(record) != width and (len(record) < width or "".join(record[width:]).strip()):
                raise ValueError(
                    f"Row {number} has {len(record)} cells, but the header has {width}. "
                    f"A cell that holds {delimiter!r} must be in quotes."
                )
            numbers.append(number)
            cells += [record[index] for index in wanted]
        if not numbers:
            break
        rows += len(numbers)
        _limit(rows * len(wanted), MOST_CELLS, "cells")
        columns = {header[place]: cells[offset :: len(wanted)] for offset, place in enumerate(wanted)}
        yield pd.DataFrame(columns, pd.Index(np.array(numbers)), dtype=str)
    if not rows:
        raise ValueError("The log has no rows.")
