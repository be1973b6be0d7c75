"""Q-functions, Bellman errors, priors and the Gibbs model. Torch and Pyro only."""

from .bellman import Batch, double_td_error, less_gain, masked, mellow_td_error, mellowmax, value_of
from .features import Features, RadialGrid, Standardised
from .gibbs import GibbsModel
from .priors import WeightMixture, gaussian_prior, mixture_prior
from .qfunctions import ACTIVATIONS, MLP, Linear, QFunction

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "Batch",
    "Features",
    "GibbsModel",
    "Linear",
    "QFunction",
    "RadialGrid",
    "Standardised",
    "WeightMixture",
    "double_td_error",
    "gaussian_prior",
    "less_gain",
    "masked",
    "mellow_td_error",
    "mellowmax",
    "mixture_prior",
    "value_of",
]
