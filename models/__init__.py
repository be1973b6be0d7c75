"""Q-functions, Bellman errors, priors and the Gibbs model. Torch and Pyro only."""

from .backprop import double_td_gradient, has_closed_form, mellow_td_gradient
from .bellman import (
    Batch,
    Criterion,
    double_td_error,
    masked,
    mellow_td_error,
    mellowmax,
    value_of,
)
from .convolutional import ConvNet, Image
from .corrected import CorrectedQ
from .features import Features, RadialGrid, Standardised
from .function_space import FunctionSpaceModel, Stretch, stretch_of, trust_prior
from .gibbs import GibbsModel, first_order
from .kinds import rebuild
from .modules import Layout, MissingModuleError, ModuleQ
from .priors import WeightMixture, gaussian_prior, mixture_prior
from .qfunctions import ACTIVATIONS, MLP, Bounded, Ensemble, Layers, Linear, QFunction

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "Batch",
    "Bounded",
    "ConvNet",
    "CorrectedQ",
    "Criterion",
    "Ensemble",
    "Features",
    "FunctionSpaceModel",
    "GibbsModel",
    "Image",
    "Layers",
    "Layout",
    "Linear",
    "MissingModuleError",
    "ModuleQ",
    "QFunction",
    "RadialGrid",
    "Standardised",
    "Stretch",
    "WeightMixture",
    "double_td_error",
    "double_td_gradient",
    "first_order",
    "gaussian_prior",
    "has_closed_form",
    "masked",
    "mellow_td_error",
    "mellow_td_gradient",
    "mellowmax",
    "mixture_prior",
    "rebuild",
    "stretch_of",
    "trust_prior",
    "value_of",
]
