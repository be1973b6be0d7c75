"""The theorems of Tirinzoni et al. (2018) as functions, and experiments that check them."""

from pyro_vt.theory.distance import gaussian_distance, softmin_distance
from pyro_vt.theory.finite_sample import finite_sample_study
from pyro_vt.theory.mdp import FiniteMDP
from pyro_vt.theory.mellow import (
    contraction_ratio,
    entropy_bound,
    fixed_point_bound,
    fixed_point_study,
    inverse_temperature,
)
from pyro_vt.theory.plots import plot_finite_sample

__all__ = [
    "FiniteMDP",
    "contraction_ratio",
    "entropy_bound",
    "finite_sample_study",
    "fixed_point_bound",
    "fixed_point_study",
    "gaussian_distance",
    "inverse_temperature",
    "plot_finite_sample",
    "softmin_distance",
]
