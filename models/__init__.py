"""Q-functions, Bellman errors, priors and the Gibbs model. Torch and Pyro only."""

from .bellman import Batch, double_td_error, less_gain, masked, mellow_td_error, mellowmax, value_of
from .convolutional import ConvNet, Image
from .ensemble import Ensemble
from .features import Features, RadialGrid, Standardised
from .gibbs import GibbsModel
from .kinds import rebuild
from .layout import Layout
from .modules import MissingModuleError, ModuleQ
from .priors import WeightMixture, gaussian_prior, mixture_prior
from .qfunctions import ACTIVATIONS, MLP, Linear, QFunction

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "Batch",
    "ConvNet",
    "Ensemble",
    "Features",
    "GibbsModel",
    "Image",
    "Layout",
    "Linear",
    "MissingModuleError",
    "ModuleQ",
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
    "rebuild",
    "value_of",
]
