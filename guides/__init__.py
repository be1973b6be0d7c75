"""Variational families over a model's ``"weights"`` site, and their KL divergence from its prior.

Each Gaussian family becomes an equally weighted mixture with ``components=C``.
"""

from .base import SITE, Generators, Guide
from .divergence import GaussianParts, Moments, centre_and_spread, mixture_kl_bound
from .gaussian import CholeskyGuide, DiagonalGuide, GaussianGuide, LowRankGuide
from .triangle import Triangle, bounded
from .trust import TrustGuide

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
    "Triangle",
    "TrustGuide",
    "bounded",
    "centre_and_spread",
    "mixture_kl_bound",
]
