"""Checks on the numbers that define a task."""

import math
from numbers import Real


def finite(name: str, value: object) -> float:
    """Return ``value`` as a float, refusing anything but a finite number."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    """Return ``value`` as a float, refusing anything but a finite number above zero."""
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {value!r}")
    return number


def within(name: str, value: object, low: float, high: float) -> float:
    """Return ``value`` as a float, refusing anything but a number in ``[low, high]``."""
    number = finite(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value!r}")
    return number
