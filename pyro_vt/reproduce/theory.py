"""The paper's theorems as a figure."""

from pathlib import Path

import pandas as pd

from pyro_vt import theory
from pyro_vt.reproduce.drawing import save


def theorems(folder: Path, _parallel: object, /, *, runs: int, seed: int = 0) -> pd.DataFrame:
    """Draw Theorem 2's experiment on `runs` problems, and tabulate Theorem 1's on twenty times as many."""
    save(theory.plot_finite_sample(theory.finite_sample_study(runs, seed=seed)), folder / "figure.png")
    study = theory.fixed_point_study(20 * runs, seed=seed)
    study = study.assign(ratio=study.contraction / study.gamma, holds=study.error <= study.bound + 1e-10)
    return study.groupby("kappa", as_index=False).agg(
        largest_contraction_over_gamma=("ratio", "max"),
        median_error=("error", "median"),
        median_bound=("bound", "median"),
        share_within_bound=("holds", "mean"),
    )
