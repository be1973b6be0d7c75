"""Print the figures of docs/mathematics.md, and redraw its picture."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

from pyro_vt import theory


def slopes(study: pd.DataFrame, x: str, y: str) -> None:
    """Print each method's slope of log y on log x, with a 95% interval over problems."""
    for method, rows in study.groupby("method"):
        each = [np.polyfit(np.log(part[x]), np.log(part[y]), 1)[0] for _, part in rows.groupby("problem")]
        low, high = stats.ttest_1samp(each, 0).confidence_interval()
        print(f"  {method}: {np.mean(each):.2f} ({low:.2f} to {high:.2f})")


def theorem_1() -> None:
    study = theory.fixed_point_study(problems=200)
    print("Largest contraction / gamma:", (study.contraction / study.gamma).max())
    bounds = study.filter(like="bound")
    print("Failures:", bounds.lt(study.error - 1e-10, axis=0).groupby(study.kappa).sum(), sep="\n")
    shares = bounds[["bound", "entropy_bound"]].rdiv(study.error, axis=0).assign(error=study.error)
    print("Median error / bound, and median error:", shares.groupby(study.kappa).median(), sep="\n")


def theorem_2() -> None:
    start = time.process_time()
    study = theory.finite_sample_study()
    print(f"The study took {time.process_time() - start:.1f} s")
    print(study.pivot_table(["error", "distance"], ["method", "shift"], "samples").to_string())
    print("Slope in N, at shift 0")
    slopes(study.query("shift == 0"), "samples", "error")
    at_zero = study.query("shift == 0").set_index(["method", "samples", "problem"]).error.rename("at_zero")
    far = study.join(at_zero, on=at_zero.index.names).query("shift >= 2 and samples == 64")
    print("Slope in the distance of the error above that at shift 0, for N = 64 and shifts from 2")
    slopes(far.assign(excess=far.error - far.at_zero), "distance", "excess")
    noisy = theory.finite_sample_study(shifts=[0], branching=4)
    print("With random transitions:", noisy.pivot_table("error", "method", "samples"), sep="\n")
    theory.plot_finite_sample(study).savefig(Path(__file__).parents[1] / "docs" / "theory.png", dpi=90)


if __name__ == "__main__":
    torch.set_num_threads(1)
    theorem_1()
    theorem_2()
