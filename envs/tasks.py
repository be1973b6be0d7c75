"""The keywords that make an environment one task of a family: distributions over them, and checks."""

import copy
import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np


class TaskDistribution:
    """Independent distributions over an environment's keywords.

    Args:
        parameters: For each keyword, one of

            - a fixed value;
            - ``{"low": a, "high": b}``: uniform over real numbers. The bounds are two numbers, or two
              lists of one length, drawn entry by entry. ``"log": True`` makes it uniform in the logarithm;
            - ``{"choice": [a, b, ...]}``: one of these values, each as likely. This is also the way to
              draw whole numbers, or to give a keyword a mapping as its value.

    Attributes:
        parameters: The same description in JSON's types.

    Example:
        >>> TaskDistribution({"maze": {"choice": [0, 5]}}).enumerate()
        [{'maze': 0}, {'maze': 5}]
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        if not isinstance(parameters, Mapping) or not all(isinstance(name, str) for name in parameters):
            raise ValueError(f"task parameters must map keyword names to values, got {parameters!r}")
        self.parameters = {name: _plain(name, spec) for name, spec in parameters.items()}
        self._laws = {name: _law(name, spec) for name, spec in self.parameters.items()}

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """Draw one task, as keywords for ``gym.make`` that JSON can hold.

        Keywords are drawn in the order of their names, and a fixed one uses no randomness. So neither
        reordering a description nor adding a fixed keyword changes the tasks that a seed gives.
        """
        drawn = {name: self._laws[name].sample(rng) for name in sorted(self._laws)}
        return {name: drawn[name] for name in self._laws}

    def enumerate(self) -> list[dict[str, Any]] | None:
        """List every task, the last keyword changing fastest, or return ``None`` if one has a range."""
        options = [law.values for law in self._laws.values() if isinstance(law, _Choice)]
        if len(options) < len(self._laws):
            return None
        return [copy.deepcopy(dict(zip(self._laws, row, strict=True))) for row in itertools.product(*options)]

    def __repr__(self) -> str:
        return f"TaskDistribution({self.parameters!r})"


@dataclass(frozen=True)
class _Choice:
    values: list[Any]

    def sample(self, rng: np.random.Generator) -> Any:
        return copy.deepcopy(self.values[rng.integers(len(self.values)) if len(self.values) > 1 else 0])


@dataclass(frozen=True)
class _Range:
    low: float | list[float]
    high: float | list[float]
    log: bool

    def sample(self, rng: np.random.Generator) -> Any:
        if self.log:
            value = np.exp(rng.uniform(np.log(self.low), np.log(self.high)))
        else:
            value = rng.uniform(self.low, self.high)
        return np.clip(value, self.low, self.high).tolist()  # exp(log(x)) can round past a bound.


def _plain(name: str, spec: Any) -> Any:
    """Copy a description into JSON's types."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, range):
            return list(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise TypeError(f"found {value!r}")

    try:
        return json.loads(json.dumps(spec, default=convert, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"task parameter {name!r} must be made of finite numbers, text, booleans and lists: {error}"
        ) from None


def _law(name: str, spec: Any) -> _Choice | _Range:
    """Read one keyword's description."""
    where = f"task parameter {name!r}"
    if not isinstance(spec, dict):
        return _Choice([spec])
    if spec.keys() == {"choice"}:
        if not isinstance(spec["choice"], list) or not spec["choice"]:
            raise ValueError(f"{where}: choice must be a list of at least one value, got {spec['choice']!r}")
        return _Choice(spec["choice"])
    if spec.keys() - {"log"} != {"low", "high"}:
        raise ValueError(
            f"{where} has the keys {list(spec)}; give 'low' and 'high' (and 'log' if wanted), "
            "or 'choice' alone, or a fixed value"
        )
    low, high, log = spec["low"], spec["high"], spec.get("log", False)
    if not isinstance(log, bool):
        raise ValueError(f"{where}: log must be true or false, got {log!r}")
    lows, highs = (bound if isinstance(bound, list) else [bound] for bound in (low, high))
    if isinstance(low, list) != isinstance(high, list) or len(lows) != len(highs) or not lows:
        raise ValueError(
            f"{where}: low and high must be two numbers or two lists of one length, got {low!r} and {high!r}"
        )
    check, scale = (positive, " on a log scale") if log else (finite, "")
    for a, b in zip(lows, highs, strict=True):
        if check(f"{where}: low{scale}", a) > check(f"{where}: high{scale}", b):
            raise ValueError(f"{where}: low must not exceed high, got {low!r} and {high!r}")
    return _Range(low, high, log)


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
