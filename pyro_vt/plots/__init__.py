"""Pictures. Each function draws on the axes that it is given, or on new ones, and returns them."""

from pyro_vt.plots.curves import learning_curve
from pyro_vt.plots.maps import policy_map, uncertainty_map, value_map
from pyro_vt.plots.projections import projection
from pyro_vt.plots.rollouts import rollout
from pyro_vt.plots.traces import elbo, trust

__all__ = [
    "elbo",
    "learning_curve",
    "policy_map",
    "projection",
    "rollout",
    "trust",
    "uncertainty_map",
    "value_map",
]
