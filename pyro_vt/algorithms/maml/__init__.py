"""Model-agnostic meta-learning (Finn et al., 2017): policy gradient inside, TRPO outside."""

from pyro_vt.algorithms.maml.learner import MAMLLearner, MAMLSettings

__all__ = ["MAMLLearner", "MAMLSettings"]
