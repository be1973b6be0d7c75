"""``fvt``: variational transfer in function space, the default method."""

from pyro_vt.learners.fvt.learner import FVTLearner
from pyro_vt.learners.fvt.settings import FVTSettings

__all__ = ["FVTLearner", "FVTSettings"]
