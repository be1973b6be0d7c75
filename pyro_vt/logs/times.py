"""Where a log's time column breaks the chain of transitions."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from pyro_vt.core.spaces import Array
from pyro_vt.logs.columns import numbers, refuse

GAP = 1.5
"""By default, an interval of more than this many median intervals is a gap."""


def breaks(cells: pd.Series, inside: Array, max_gap: Any, time_format: str | None) -> Array:
    """Say which rows are not followed by the next one in time, shape ``(rows - 1,)``.

    Args:
        cells: Numbers, timestamps, or dates as text.
        inside: Which intervals lie inside an episode. Only those count toward the usual one.
        max_gap: The longest interval that is no gap: a number (for dates, of seconds), or a duration.
        time_format: The `strftime` format of dates as text.
    """
    intervals = _intervals(cells, time_format)
    backward = inside & (intervals <= 0)
    if backward.sum() > max(inside.sum() / 10, 1):  # A few are clock changes and repeated readings.
        why = "no later than the row before. Sort the log by time, or name its episode column"
        refuse(cells.iloc[1:], backward, why)
    forward = intervals[inside & ~backward]
    if max_gap is None:
        longest = GAP * np.quantile(forward, 0.5, method="lower") if forward.size else 0.0
    else:
        try:
            longest = float(max_gap)
        except (TypeError, ValueError):
            longest = pd.Timedelta(max_gap).total_seconds()
    return ~((intervals > 0) & (intervals <= longest))


def _intervals(cells: pd.Series, time_format: str | None) -> Array:
    if cells.dtype.kind in "mM":
        return cells.diff().dt.total_seconds().to_numpy()[1:]
    if time_format is None and cells.dtype.kind in "iuf":
        return np.diff(numbers(cells)[:, 0])
    text = cells.astype(str)
    forms = [time_format] if time_format else _plausible_formats(text.iloc[0])
    readings = [pd.to_datetime(text, format=form, errors="coerce", utc=True) for form in forms]
    best = max(readings, key=pd.Series.count)
    refuse(cells, best.isna(), "which is not a time like the others. Give its time_format")
    first, *others = (_intervals(reading, None) for reading in readings if reading.notna().all())
    if any(not np.array_equal(first, other) for other in others):
        why = f"so the day could come first or second. Give time_format as {' or '.join(forms)}"
        refuse(cells, True, why)
    return first


def _plausible_formats(example: str) -> list[str]:
    """List the ways to read a date. One that starts with its year is never ambiguous."""
    if example[:4].isdigit():
        return ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):  # Pandas warns when it overrules `dayfirst`.
        guesses = {guess_datetime_format(example[:100], dayfirst=first) for first in (False, True)}
    return sorted(guess for guess in guesses if guess) or ["ISO8601"]
