"""Comparing methods by statistics that a few lucky runs cannot sway, with bootstrap intervals."""

from collections.abc import Callable
from itertools import permutations

import numpy as np
import pandas as pd
from scipy import stats

from pyro_vt.core import display as markup
from pyro_vt.core.spaces import Array
from pyro_vt.experiments.results import Results

RESAMPLES = 2_000
COLUMNS = ["estimate", "low", "high"]


def _estimate(values: Array, statistic: Callable[..., Array]) -> tuple[float, float, float]:
    """Return a statistic of the runs and its 95% percentile interval; NaN where runs are too few."""
    if len(values) < 2:
        return (float(values[0]) if len(values) else np.nan), np.nan, np.nan
    resampled = statistic(np.random.default_rng(0).choice(values, (RESAMPLES, len(values))), axis=-1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(statistic(values, axis=-1)), low, high


def interquartile_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Average the middle half of each column's runs: ``estimate, low, high`` by method."""

    def middle(values: Array, axis: int) -> Array:
        return stats.trim_mean(values, 0.25, axis=axis)

    rows = [_estimate(scores[method].dropna().to_numpy(), middle) for method in scores]
    return pd.DataFrame(rows, index=pd.Index(scores.columns, name="method"), columns=COLUMNS)


def improvements(scores: pd.DataFrame) -> pd.DataFrame:
    """Estimate the probability that ``method`` beats ``over`` on the same run. A tie counts a half."""
    pairs = list(permutations(scores.columns, 2))
    rows = [
        _estimate((np.sign((scores[a] - scores[b]).dropna().to_numpy()) + 1) / 2, np.mean) for a, b in pairs
    ]
    return pd.DataFrame(
        rows, index=pd.MultiIndex.from_tuples(pairs, names=["method", "over"]), columns=COLUMNS
    )


def _with_interval(estimate: float, low: float, high: float, form: str = ".3f") -> str:
    return f"{estimate:{form}}" + ("" if np.isnan(low) else f" [{low:{form}}, {high:{form}}]")


def score_table(results: Results) -> str:
    """Tabulate each method's scores in HTML."""
    middle = interquartile_means(results.scores())
    rows = [
        [
            method,
            _with_interval(*middle.loc[method]),
            *(
                _with_interval(row[x], row[x] - row[f"{x}_margin"], row[x] + row[f"{x}_margin"])
                for x in ("score", "final")
            ),
            f"{row.seconds_per_run:.2f}",
        ]
        for method, row in results.table().iterrows()
    ]
    return markup.table(
        ["Method", "Score, interquartile mean", "Score, mean", "Final return", "Seconds per run"], rows
    )


def improvement_table(results: Results) -> str:
    """Tabulate `improvements` in HTML, a row and a column for each method."""
    found, methods = improvements(results.scores()), results.methods
    cells = {pair: _with_interval(row.estimate, row.low, row.high, ".2f") for pair, row in found.iterrows()}
    return markup.table(["", *methods], [[a, *(cells.get((a, b), "") for b in methods)] for a in methods])


def results_html(results: Results) -> str:
    """Give the scores with their intervals, and the paired comparisons."""
    parts = [score_table(results)]
    if len(results.methods) > 1:
        parts += [
            markup.element("p", "How often the row beats the column on the same task:"),
            improvement_table(results),
        ]
    title = f"{results.config['runs']} runs of {results.config['steps']:,} steps, with 95% intervals"
    return markup.card(title, *parts)
