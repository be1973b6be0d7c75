"""Variational families over a model's ``"weights"`` site, and their KL divergence from its prior.

Each Gaussian family becomes an equally weighted mixture with ``components=C``.
"""

from .base import SITE, Generators, Guide
from .bound import mixture_kl_bound
from .cholesky import CholeskyGuide
from .diagonal import DiagonalGuide
from .gaussian import GaussianGuide, Moments
from .low_rank import LowRankGuide
from .prior import GaussianParts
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
    "TrustGuide",
    "mixture_kl_bound",
]
