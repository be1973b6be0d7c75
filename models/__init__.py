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
from .corrected import CorrectedQ, JointQ, LinearCorrection
from .dynamics import DynamicsModel, Kernel, Outcomes
from .features import Features, RadialGrid, Standardised
from .function_space import FunctionSpaceModel, Regression, Segment, trust_prior
from .gibbs import GibbsModel, first_order
from .kinds import rebuild
from .modules import Layout, MissingModuleError, ModuleQ
from .priors import WeightMixture, gaussian_prior, mixture_prior
from .qfunctions import ACTIVATIONS, MLP, Bounded, Ensemble, Layers, Linear, QFunction
from .returns import Evidence, ReturnsModel

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "Batch",
    "Bounded",
    "ConvNet",
    "CorrectedQ",
    "Criterion",
    "DynamicsModel",
    "Ensemble",
    "Evidence",
    "Features",
    "FunctionSpaceModel",
    "GibbsModel",
    "Image",
    "JointQ",
    "Kernel",
    "Layers",
    "Layout",
    "Linear",
    "LinearCorrection",
    "MissingModuleError",
    "ModuleQ",
    "Outcomes",
    "QFunction",
    "RadialGrid",
    "Regression",
    "ReturnsModel",
    "Segment",
    "Standardised",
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
    "trust_prior",
    "value_of",
]
