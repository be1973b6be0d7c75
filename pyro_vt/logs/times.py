"""Times as people spell them, and where they break a log's chain of transitions."""

import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from pyro_vt.core.spaces import Array
from pyro_vt.logs.columns import empty, number, refuse

GAP = 1.5
"""By default, an interval of more than this many median intervals is a gap."""

_CLOCK = r"(?:\d+ days?,? )?\d+:\d\d(?::\d\d(?:\.\d+)?)?"
_YEAR_LAST = r"^(?:[^\W\d]+,? )?(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4}|\d\d)\b,?"
_RESPELLINGS: dict[str, Any] = {
    r"(?<=[\d ])([ap])\.? ?m\b\.?": lambda match: f"{match[1].upper()}M",
    r"(?<=[\dM]) [A-Z]{3,4}$": "",  # Names of zones are ambiguous.
    r"_(\d\d)[-_:]?(\d\d)[-_:]?(\d\d)$": r" \1:\2:\3",
}
_COMPACT_DATES = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def breaks(cells: pd.Series, inside: Array, max_gap: Any, time_format: str | None, *, ordered: bool) -> Array:
    """Say which rows are not followed by the next one in time, shape ``(rows - 1,)``.

    Args:
        cells: Numbers, timestamps, durations, or any of them as text. An empty one breaks nothing.
        inside: Which intervals lie inside an episode. Only those count toward the usual one.
        max_gap: The longest interval that is no gap: a number in the column's unit, or a duration.
        time_format: The `strftime` format of text.
        ordered: Refuse a log with many steps backward. A few are clock changes and repeated readings.
    """
    intervals, restarts, in_seconds = _intervals(cells, time_format)
    backward = inside & (intervals <= 0) & ~restarts
    if ordered and backward.sum() > max(inside.sum() / 10, 1):
        why = "no later than the row before. Sort the log, name its episode column, or give time=False"
        refuse(cells.iloc[1:], backward, why)
    usual = _usual(intervals[inside])
    longest = GAP * usual if max_gap is None else _longest(max_gap, usual, None if in_seconds else cells)
    return (intervals <= 0) | (intervals > longest * (1 + 1e-9))


def skips(cells: pd.Series, inside: Array) -> Array:
    """Say where a count of steps or days skips or restarts. A column that does not count breaks nothing."""
    with suppress(ValueError):
        intervals, restarts, _ = _intervals(cells, None)
        usual = _usual(intervals[inside])
        if usual and 2 * (np.isclose(intervals, usual, 1e-3, 0) | restarts)[inside].sum() > inside.sum():
            return (intervals <= 0) | (intervals > GAP * usual)
    return np.zeros_like(inside)


def _intervals(cells: pd.Series, time_format: str | None) -> tuple[Array, Array, bool]:
    """Return the intervals, which of them go back to the earliest time, and whether they are seconds."""
    filled, moments, in_seconds = ~empty(cells), np.full(len(cells), np.nan), True
    if filled.any():
        moments[filled], in_seconds = _instants(cells[filled], time_format)
    intervals = np.diff(moments)
    return intervals, (intervals < 0) & (moments[1:] == np.fmin.reduce(moments)), in_seconds


def _usual(intervals: Array) -> float:
    forward = intervals[intervals > 0]
    return float(np.quantile(forward, 0.5, method="lower")) if forward.size else 0.0


def _longest(max_gap: Any, usual: float, plain: pd.Series | None) -> float:
    """Express `max_gap` in seconds, or in the unit of a time column of `plain` numbers."""
    count = float(pd.to_numeric(str(max_gap), errors="coerce"))  # NaN for a duration.
    longest = pd.to_timedelta(max_gap, errors="coerce").total_seconds() if np.isnan(count) else count
    if not longest > 0:
        raise ValueError(f'max_gap must be positive, as in 1200 or "20min", got {max_gap!r:.80}.')
    if plain is None:
        # As seconds, 1e9 would be thirty years. It is how pandas and NumPy count one second.
        return longest / 1e9 if count >= 1e9 else longest
    if not np.isnan(count):
        return count
    if (latest := number(plain, False).max()) >= 1e8:  # Unix time, whose size shows its unit.
        return longest * 1000.0 ** ((np.log10(latest) - 8) // 3)
    refuse(plain, longest > 20 * usual, "whose unit is unknown. Give max_gap as a number in that unit")
    return longest


def on_date(dates: pd.Series, times: pd.Series) -> pd.Series:
    """Join times of day to their dates. Times that say more than that need none."""
    text = times.astype(str)
    if not re.fullmatch(rf"{_CLOCK}(?: ?[ap]m)?", text.iloc[0], re.IGNORECASE):
        return times
    days = dates.astype(str).str.removesuffix(".0")
    return (days + " " + text).rename(times.name).mask(empty(times))


def _instants(cells: pd.Series, time_format: str | None = None) -> tuple[Array, bool]:
    """Return the time since the first row, and whether that is known to be in seconds.

    Args:
        cells: Numbers, timestamps, durations, or any of them as text. None may be empty.
        time_format: The `strftime` format of text.
    """
    if cells.dtype.kind in "mM":
        return (cells - cells.iloc[0]).dt.total_seconds().to_numpy(), True
    if time_format is None and pd.notna(pd.to_numeric(str(cells.iloc[0]), errors="coerce")):
        values = number(cells)
        seconds = _compact(values)
        return (values - values[0], False) if seconds is None else (seconds, True)
    text = cells.astype(str).str[:100]
    if time_format is not None:
        readings = [pd.to_datetime(text, format=time_format, errors="coerce", utc=True)]
    elif re.fullmatch(_CLOCK, text.iloc[0]):
        readings = [pd.to_timedelta(text.mask(text.str.count(":") == 1, text + ":00"), errors="coerce")]
    else:
        readings = list(map(_dates, _year_first(text)))
    refuse(cells, readings[0].isna(), "which is not a time like the others. Give its time_format")
    seconds, *others = (_instants(reading)[0] for reading in readings)
    why = "so the day could come first or second. Give a time_format, such as '%d/%m/%Y %H:%M'"
    refuse(cells, any(not np.array_equal(seconds, other) for other in others), why)
    return seconds, True


def _compact(values: Array) -> Array | None:
    """Return the seconds since the first, if all these numbers are dates such as 202501130015."""
    digits = len(first := f"{values[0]:.0f}")
    if digits == 17:  # Milliseconds follow.
        values, digits = values / 1000, 14
    elif digits in (10, 12) and "21" <= first[:2] <= "39":  # The century is left out.
        values, digits = values + 20 * 10.0**digits, digits + 2
    if digits not in _COMPACT_DATES or not 19 <= values[0] / 10 ** (digits - 2) < 21:
        return None
    text = pd.Series(values // 1).map("{:.0f}".format)
    dates = pd.to_datetime(text, format=_COMPACT_DATES[digits], errors="coerce")
    return _instants(dates)[0] + values % 1 if dates.notna().all() else None


def _year_first(text: pd.Series) -> list[pd.Series]:
    """Rewrite dates such as 13/01/2025 to begin with the year, in each order that all of them allow."""
    if not re.match(_YEAR_LAST, text.iloc[0]):
        return [text]
    first, second, year = (part for _, part in text.str.extract(_YEAR_LAST).items())
    year, rest = year.mask(year.str.len() == 2, "20" + year), text.str.replace(_YEAR_LAST, "", regex=True)
    orders = [
        (month, day) for month, day in ((first, second), (second, first)) if month.astype(float).max() <= 12
    ]
    refuse(
        text, (not orders) & (second.astype(float) > 12), "whose day and month are not in the others' order"
    )
    return [(year + "-" + month + "-" + day + rest).fillna(text) for month, day in orders]


def _dates(text: pd.Series) -> pd.Series:
    """Read unambiguous dates: all at once where they are spelled alike, and the rest singly."""
    for pattern, plain in _RESPELLINGS.items():
        if re.search(pattern, text.iloc[0]):
            text = text.str.replace(pattern, plain, regex=True)
    with warnings.catch_warnings(action="ignore"):  # Pandas warns of formats that begin with the day.
        guesses = (guess_datetime_format(x) for x in text.iloc[:: len(text) // 8 + 1])
        form = next(filter(None, guesses), "ISO8601")
    dates = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    if dates.isna().any():
        singly = pd.to_datetime(text.where(dates.isna()), format="mixed", errors="coerce", utc=True)
        dates = dates.dt.as_unit("us").where(dates.notna(), singly.dt.as_unit("us").array)
    return dates
