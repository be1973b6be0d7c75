"""Priors over weights, built from the weights of solved tasks."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor


class WeightMixture(dist.MixtureSameFamily):
    """A `MixtureSameFamily` over real vectors that Pyro's autoguides and NUTS can transform."""

    support = constraints.real_vector

    def expand(self, batch_shape: Any, _instance: Any = None) -> WeightMixture:
        if torch.Size(batch_shape) == self.batch_shape:
            return self
        return super().expand(batch_shape, _instance)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Make many draws from the chosen diagonal components alone. Torch draws from every one."""
        normal = getattr(self.component_distribution, "base_dist", None)
        shape = (*sample_shape, *self.batch_shape)
        if not shape or not isinstance(normal, torch.distributions.Normal):
            return super().sample(sample_shape)
        chosen = (
            self.mixture_distribution.expand(shape)
            .sample()[..., None, None]
            .expand(*shape, 1, *self.event_shape)
        )
        loc, scale = (
            x.detach().expand(*shape, -1, -1).gather(-2, chosen) for x in (normal.loc, normal.scale)
        )
        return torch.addcmul(loc, scale, torch.randn_like(loc)).squeeze(-2)


def gaussian_prior(sources: Tensor, *, jitter: float) -> dist.LowRankMultivariateNormal:
    """Fit one Gaussian to the sources by maximum likelihood, adding `jitter` to each variance.

    Args:
        sources: Their weights, shape ``(*runs, sources, size)``.
        jitter: Makes the covariance, whose rank is below the number of sources, invertible.
    """
    mean = sources.mean(-2)
    factor = (sources - mean.unsqueeze(-2)).mT / math.sqrt(sources.shape[-2])
    return _FittedGaussian(mean, factor, torch.full_like(mean, jitter))


class _FittedGaussian(dist.LowRankMultivariateNormal):
    """Factorises in float64, since float32 fails when the weights dwarf the jitter."""

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor) -> None:
        super().__init__(loc.double(), cov_factor.double(), cov_diag.double(), validate_args=False)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, value.to(loc.dtype))

    def expand(self, batch_shape: Any, _instance: Any = None) -> dist.LowRankMultivariateNormal:
        if torch.Size(batch_shape) == self.batch_shape:
            return self
        return super().expand(batch_shape, self.__new__(type(self)))


def mixture_prior(sources: Tensor, *, bandwidth: float) -> WeightMixture:
    """Put an equally weighted isotropic Gaussian of variance `bandwidth` on each source.

    Args:
        sources: Their weights, shape ``(*runs, sources, size)``.
        bandwidth: The variance of every weight about its source's value.
    """
    choice = dist.Categorical(logits=sources.new_zeros(sources.shape[:-1]), validate_args=False)
    scale = sources.new_tensor(math.sqrt(bandwidth))
    components = dist.Independent(dist.Normal(sources, scale, validate_args=False), 1, validate_args=False)
    return WeightMixture(choice, components, validate_args=False)
