"""Curves, scores and intervals from a table of episodes."""

from collections.abc import Callable
from functools import partial
from itertools import permutations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from pyro_vt.core.spaces import Array

RESAMPLES = 2_000
_COLUMNS = ["estimate", "low", "high"]


def scores(episodes: pd.DataFrame, at: int, value: str = "discounted_return") -> pd.Series:
    """Give each of the first `at` steps its episode's `value`, and average, by method and run."""
    steps = (episodes.end_step.clip(upper=at) - (episodes.end_step - episodes.length)).clip(lower=0)
    weighted = episodes.assign(steps=steps, total=steps * episodes[value])
    sums = weighted.groupby(["method", "run"], sort=False)[["total", "steps"]].sum()
    return (sums.total / sums.steps).rename("score")


def trailing_returns(
    episodes: pd.DataFrame, steps: Array, last: int, value: str = "discounted_return"
) -> Array:
    """Average the `value` of one run's `last` episodes at each of `steps`; NaN before any episode ends."""
    totals = np.concatenate([[0.0], episodes[value].cumsum()])
    ended = np.searchsorted(episodes.end_step, steps, side="right")
    counted = np.minimum(ended, last)
    return (totals[ended] - totals[ended - counted]) / np.where(counted, counted, np.nan)


def mean_and_margin(values: ArrayLike) -> tuple[Array, Array]:
    """Return the mean over the first axis and the half-width of its 95% t interval, skipping NaN."""
    frame = pd.DataFrame(np.asarray(values, float))
    margin = frame.sem() * special.stdtrit(frame.count() - 1, 0.975)
    shape = np.shape(values)[1:]
    return frame.mean().to_numpy().reshape(shape), margin.to_numpy().reshape(shape)


def _estimate(values: Array, statistic: Callable[..., Array]) -> tuple[float, float, float]:
    """Return a statistic of the runs and its 95% percentile interval; NaN where runs are too few."""
    if len(values) < 2:
        return (float(values[0]) if len(values) else np.nan), np.nan, np.nan
    resampled = statistic(np.random.default_rng(0).choice(values, (RESAMPLES, len(values))), axis=-1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(statistic(values, axis=-1)), low, high


def interquartile_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Average the middle half of each column's runs: ``estimate, low, high`` by method."""
    from scipy import stats

    middle = partial(stats.trim_mean, proportiontocut=0.25)
    rows = [_estimate(scores[method].dropna().to_numpy(), middle) for method in scores]
    return pd.DataFrame(rows, index=pd.Index(scores.columns, name="method"), columns=_COLUMNS)


def improvements(scores: pd.DataFrame) -> pd.DataFrame:
    """Estimate the probability that ``method`` beats ``over`` on the same run. A tie counts a half."""
    pairs = list(permutations(scores.columns, 2))
    rows = [
        _estimate((np.sign((scores[a] - scores[b]).dropna().to_numpy()) + 1) / 2, np.mean) for a, b in pairs
    ]
    return pd.DataFrame(
        rows, index=pd.MultiIndex.from_tuples(pairs, names=["method", "over"]), columns=_COLUMNS
    )
