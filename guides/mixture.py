"""The distribution of a guide with several components."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Distribution


class EqualMixture(dist.MixtureSameFamily):
    """An equally weighted mixture. The choice of component has no parameters, so `rsample` is exact."""

    has_rsample = True
    support = constraints.real_vector

    def __init__(self, components: Distribution) -> None:
        choice = dist.Categorical(logits=components.mean.new_zeros(components.batch_shape))
        super().__init__(choice, components, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "EqualMixture":
        components = self.component_distribution
        return EqualMixture(components.expand((*batch_shape, components.batch_shape[-1])))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.component_distribution.rsample(sample_shape)
        chosen = self.mixture_distribution.sample(sample_shape)
        return torch.take_along_dim(draws, chosen[..., None, None], dim=-2).squeeze(-2)
