"""``fvt``: variational transfer in function space, the default method."""

from pyro_vt.algorithms.fvt.learner import FVTLearner
from pyro_vt.algorithms.fvt.settings import FVTSettings

__all__ = ["FVTLearner", "FVTSettings"]
