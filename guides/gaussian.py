"""Equally weighted Gaussians over the weights, whatever the form of their covariance."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .base import Generators, Guide
from .bound import mixture_kl_bound
from .divergence import Moments, pairwise_kl, pooled
from .mixture import EqualMixture
from .prior import GaussianParts, centre_and_spread


class GaussianGuide(Guide):
    """Base of the Gaussian families. Subclasses say what the covariance holds beyond its diagonal.

    Parameters have a leading axis of ``runs * components`` Gaussians. Covariances are kept in units
    of the prior's scale, so that a stock optimiser's step cannot wreck them under a narrow prior.

    Args:
        model: A Pyro model with a ``"weights"`` site.
        *args: Arguments to trace it with; optional.
        components: How many Gaussians to mix.
        start: Whether components start at the prior's mean, or each at one of its components.
        generators: One per run.

    Attributes:
        loc: The means, shape ``(gaussians, size)``.
        diagonal: The diagonal of the covariance's factor, likewise; its sign is ignored.
        unit: The prior's scale, which broadcasts with `loc`.
    """

    unit: Tensor
    centre: Tensor
    constant: Tensor

    def __init__(
        self,
        model: Callable[..., object],
        *args: Any,
        components: int = 1,
        start: Literal["mean", "components"] = "mean",
        generators: Generators = None,
    ) -> None:
        if components < 1:
            raise ValueError(f"components must be at least 1, got {components}.")
        self.components, self.start = components, start
        super().__init__(model, *args, generators=generators)

    def _setup(self, prior: Distribution) -> None:
        parts = GaussianParts.of(prior)
        self.has_bound = parts is not None
        if parts is None:
            parts = GaussianParts.of(dist.Normal(*centre_and_spread(prior.sample((255,)))).to_event(1))
        assert parts is not None
        self._seen = (prior, parts)
        if self.start == "mean":
            share = parts.log_weights.exp().unsqueeze(-1)
            loc = (share * parts.locs).sum(1, keepdim=True).expand(-1, self.components, -1)
        else:
            loc = parts.locs[:, torch.arange(self.components) % parts.locs.shape[1]]
        self.loc = nn.Parameter(loc.flatten(0, 1).clone())
        self.diagonal = nn.Parameter(torch.ones_like(self.loc))
        for name, value in zip(("centre", "unit", "constant"), pooled(parts), strict=True):
            self.register_buffer(name, value.repeat_interleave(self.components, 0), persistent=False)
        factor = None
        if parts.factor is not None and parts.locs.shape[1] == 1:
            factor = parts.factor[:, 0].repeat_interleave(self.components, 0) / self.unit.unsqueeze(1)
        self._setup_covariance(factor)

    def get_posterior(self, *args: Any, **kwargs: Any) -> Distribution:
        self.prepare(*args, **kwargs)
        if self.components == 1:
            return self._gaussians(self.batch_shape)
        return EqualMixture(self._gaussians(torch.Size([*self.batch_shape, self.components])))

    @torch.no_grad()
    def marginals(self) -> tuple[Tensor, Tensor, Tensor]:
        loc = self.loc.detach().view(-1, self.components, self.size)
        scale = self._moments(None, fused=True).variance.sqrt() * self.unit
        return loc.new_full(loc.shape[:2], 1 / self.components), loc, scale.view_as(loc)

    def _weights(self, count: int, generators: Generators, fused: bool) -> Tensor:
        """Draw from every component, shape ``(gaussians, count, size)``."""
        noise = self._noise(self.loc, (self.components, count, self._noise_size), generators)
        offsets = self._spread(noise.flatten(0, 1), fused)
        return torch.addcmul(self.loc.unsqueeze(1), offsets, self.unit.unsqueeze(1))

    @torch.no_grad()
    def sample(self, count: int, generators: Generators = None) -> Tensor:
        generators = generators or self.generators
        weights = self._weights(count, generators, fused=True)
        if self.components > 1:
            chosen = self._noise(self.loc, (self.components, count, 1), generators).argmax(1, keepdim=True)
            each = weights.unflatten(0, (-1, self.components))
            weights = each.gather(1, chosen.expand(-1, -1, -1, self.size)).squeeze(1)
        return weights.transpose(0, 1).view(count, *self.batch_shape, self.size)

    def draw(self, particles: int, *, fused: bool = False) -> tuple[Tensor, Tensor]:
        weights = self._weights(particles, self.generators, fused).view(*self.batch_shape, -1, self.size)
        weights = weights.movedim(-2, 0) if self.batch_shape else weights
        return weights, weights.new_full(weights.shape[:-1], 1 / weights.shape[0])

    def kl(self, prior: Distribution, *, tighten: int = 0, fused: bool = False) -> Tensor:
        parts = self._seen[1] if prior is self._seen[0] else GaussianParts.of(prior)
        if parts is None:
            raise ValueError(f"There is no closed-form bound on the KL divergence to {prior}.")
        if parts is self._seen[1] and parts.directions is None and not tighten:  # No pairs are needed.
            variance, log_det, _ = self._moments(None, fused)
            offset = (self.loc - self.centre) / self.unit
            twice = torch.addcmul(variance, offset, offset).sum(-1) - log_det + self.constant
            return twice.view(*self.batch_shape, self.components).sum(-1) / (2 * self.components)
        log_a = self.loc.new_full((self.components,), -math.log(self.components))
        pairwise = pairwise_kl(self.loc, self.unit, partial(self._moments, fused=fused), parts)
        return mixture_kl_bound(pairwise, log_a, parts.log_weights, tighten=tighten).view(self.batch_shape)

    @property
    def _noise_size(self) -> int:
        return self.size

    @abstractmethod
    def _setup_covariance(self, factor: Tensor | None) -> None:
        """Start near ``I + factor.mT @ factor``, where `factor` is ``(gaussians, rank, size)``."""

    @abstractmethod
    def _spread(self, noise: Tensor, fused: bool) -> Tensor:
        """Turn standard normals ``(gaussians, draws, noise size)`` into offsets from the means."""

    @abstractmethod
    def _moments(self, directions: Tensor | None, fused: bool) -> Moments:
        """Summarise the covariances, given `directions` of shape ``(gaussians, directions, size)``."""

    @abstractmethod
    def _gaussians(self, batch_shape: torch.Size) -> Distribution:
        """Return the components as one distribution."""
