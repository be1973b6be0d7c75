"""Curves, scores and intervals from a table of episodes."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from pyro_vt.core.spaces import Array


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
