"""Variational families over a model's ``"weights"`` site, and their KL divergence from its prior.

Each Gaussian family becomes an equally weighted mixture with ``components=C``.
"""

from .base import SITE, Generators, Guide
from .divergence import GaussianParts, Moments, centre_and_spread, mixture_kl_bound
from .gaussian import CholeskyGuide, DiagonalGuide, GaussianGuide, LowRankGuide
from .regression import RegressionGuide
from .triangle import Triangle, bounded

GUIDES: dict[str, type[GaussianGuide]] = {
    "cholesky": CholeskyGuide,
    "diagonal": DiagonalGuide,
    "low-rank": LowRankGuide,
}

__all__ = [
    "GUIDES",
    "SITE",
    "CholeskyGuide",
    "DiagonalGuide",
    "GaussianGuide",
    "GaussianParts",
    "Generators",
    "Guide",
    "LowRankGuide",
    "Moments",
    "RegressionGuide",
    "Triangle",
    "bounded",
    "centre_and_spread",
    "mixture_kl_bound",
]
