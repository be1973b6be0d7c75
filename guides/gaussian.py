"""Equally weighted Gaussians over the weights, with a full, a low-rank or a diagonal covariance."""

import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor, nn
from torch.distributions import Distribution

from .base import Generators, Guide
from .divergence import GaussianParts, Moments, centre_and_spread, mixture_kl_bound, pairwise_kl, pooled
from .triangle import Triangle

MOST_BYTES = 8 * 2**30
"""The most memory that one guide's factors may take."""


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
        scale = self._moments(None).variance.sqrt() * self.unit
        return loc.new_full(loc.shape[:2], 1 / self.components), loc, scale.view_as(loc)

    def _weights(self, count: int, generators: Generators) -> Tensor:
        """Draw from every component, shape ``(gaussians, count, size)``."""
        noise = self._noise(self.loc, (self.components, count, self._noise_size), generators)
        offsets = self._spread(noise.flatten(0, 1))
        return torch.addcmul(self.loc.unsqueeze(1), offsets, self.unit.unsqueeze(1))

    @torch.no_grad()
    def sample(self, count: int, generators: Generators = None) -> Tensor:
        generators = generators or self.generators
        weights = self._weights(count, generators)
        if self.components > 1:
            chosen = self._noise(self.loc, (self.components, count, 1), generators).argmax(1, keepdim=True)
            each = weights.unflatten(0, (-1, self.components))
            weights = each.gather(1, chosen.expand(-1, -1, -1, self.size)).squeeze(1)
        return weights.transpose(0, 1).view(count, *self.batch_shape, self.size)

    def draw(self, particles: int) -> tuple[Tensor, Tensor]:
        weights = self._weights(particles, self.generators).view(*self.batch_shape, -1, self.size)
        weights = weights.movedim(-2, 0) if self.batch_shape else weights
        return weights, weights.new_full(weights.shape[:-1], 1 / weights.shape[0])

    def kl(self, prior: Distribution, *, tighten: int = 0) -> Tensor:
        parts = self._seen[1] if prior is self._seen[0] else GaussianParts.of(prior)
        if parts is None:
            raise ValueError(f"There is no closed-form bound on the KL divergence to {prior}.")
        if parts is self._seen[1] and parts.directions is None and not tighten:  # No pairs are needed.
            variance, log_det, _ = self._moments(None)
            offset = (self.loc - self.centre) / self.unit
            twice = torch.addcmul(variance, offset, offset).sum(-1) - log_det + self.constant
            return twice.view(*self.batch_shape, self.components).sum(-1) / (2 * self.components)
        log_a = self.loc.new_full((self.components,), -math.log(self.components))
        pairwise = pairwise_kl(self.loc, self.unit, self._moments, parts)
        return mixture_kl_bound(pairwise, log_a, parts.log_weights, tighten=tighten).view(self.batch_shape)

    @property
    def _noise_size(self) -> int:
        return self.size

    @abstractmethod
    def _setup_covariance(self, factor: Tensor | None) -> None:
        """Start near ``I + factor.mT @ factor``, where `factor` is ``(gaussians, rank, size)``."""

    @abstractmethod
    def _spread(self, noise: Tensor) -> Tensor:
        """Turn standard normals ``(gaussians, draws, noise size)`` into offsets from the means."""

    @abstractmethod
    def _moments(self, directions: Tensor | None) -> Moments:
        """Summarise the covariances, given `directions` of shape ``(gaussians, directions, size)``."""

    @abstractmethod
    def _gaussians(self, batch_shape: torch.Size) -> Distribution:
        """Return the components as one distribution."""


class CholeskyGuide(GaussianGuide):
    """A full covariance, as in Tirinzoni et al. (2018). Time and memory are quadratic in the weights."""

    def _setup_covariance(self, factor: Tensor | None) -> None:
        count = len(self.loc)
        needed = count * Triangle.entries(self.size) * self.loc.element_size()
        if needed > MOST_BYTES:
            raise ValueError(
                f"The Cholesky guide needs {needed / 2**30:,.1f} GiB for {count} x {self.size:,} "
                f'weights, and its limit is {MOST_BYTES / 2**30:.0f} GiB. Use guide="low-rank" or "diagonal".'
            )
        self.lower = Triangle.zeros(count, self.size, self.loc)
        for index, own in enumerate(() if factor is None else factor.double()):
            covariance = own.mT @ own
            covariance.diagonal().add_(1)
            root = torch.linalg.cholesky(covariance)
            self.diagonal.data[index] = root.diagonal()
            self.lower.assign(index, root)

    def backward_only(self) -> AbstractContextManager[None]:
        return self.lower.deferring()

    def _spread(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.lower.spread(noise), noise, self.diagonal.abs().unsqueeze(1))

    def _moments(self, directions: Tensor | None) -> Moments:
        squares, product = self.lower.summarise(directions)
        along = None
        if directions is not None and product is not None:
            along = torch.addcmul(product, directions, self.diagonal.abs().unsqueeze(1)).square().sum(-1)
        own = self.diagonal.square()
        return Moments(own + squares, own.log().sum(-1), along)

    def _gaussians(self, batch_shape: torch.Size) -> dist.MultivariateNormal:
        root = (self.lower.dense() + torch.diag_embed(self.diagonal.abs())) * self.unit.unsqueeze(-1)
        root = root.view(*batch_shape, self.size, self.size)
        return dist.MultivariateNormal(self.loc.view(*batch_shape, -1), scale_tril=root, validate_args=False)


class DiagonalGuide(GaussianGuide):
    """A mean and a scale for each weight. Time and memory are linear in their number."""

    def _setup_covariance(self, factor: Tensor | None) -> None:
        if factor is not None:  # The nearest diagonal Gaussian matches the prior's precision.
            _, singular, directions = torch.linalg.svd(factor.double(), full_matrices=False)
            explained = (directions.square() / (1 + singular.unsqueeze(-1) ** -2)).sum(1)
            self.diagonal.data.copy_((1 - explained).rsqrt())

    def _spread(self, noise: Tensor) -> Tensor:
        return noise * self.diagonal.abs().unsqueeze(1)

    def _moments(self, directions: Tensor | None) -> Moments:
        variance = self.diagonal.square()
        along = None if directions is None else (directions.square() * variance.unsqueeze(1)).sum(-1)
        return Moments(variance, variance.log().sum(-1), along)

    def _gaussians(self, batch_shape: torch.Size) -> dist.Independent:
        scale = self.diagonal.abs() * self.unit
        return dist.Normal(self.loc.view(*batch_shape, -1), scale.view(*batch_shape, -1)).to_event(1)


class LowRankGuide(DiagonalGuide):
    """A diagonal guide with `rank` directions of shared variation.

    They start along the prior's widest directions, where it has any.

    Args:
        model: A Pyro model with a ``"weights"`` site.
        *args: Arguments to trace it with; optional.
        rank: How many directions.
        **options: As for `GaussianGuide`.
    """

    def __init__(self, model: Callable[..., object], *args: Any, rank: int = 8, **options: Any) -> None:
        if rank < 1:
            raise ValueError(f"rank must be at least 1, got {rank}.")
        self.rank = rank
        super().__init__(model, *args, **options)

    @property
    def _noise_size(self) -> int:
        return self.size + self.rank

    def _setup_covariance(self, factor: Tensor | None) -> None:
        self.factor = nn.Parameter(self.loc.new_zeros(len(self.loc), self.rank, self.size))
        if factor is not None:
            _, singular, directions = torch.linalg.svd(factor, full_matrices=False)
            widest = (singular.unsqueeze(-1) * directions)[:, : self.rank]
            self.factor.data[:, : widest.shape[1]] = widest

    def _spread(self, noise: Tensor) -> Tensor:
        own, shared = noise.split([self.size, self.rank], dim=-1)
        return torch.baddbmm(super()._spread(own), shared, self.factor)

    def _moments(self, directions: Tensor | None) -> Moments:
        variance, log_det, along = super()._moments(directions)
        scaled = (self.factor / self.diagonal.unsqueeze(1)).double()
        capacitance = scaled @ scaled.mT + torch.eye(self.rank, device=scaled.device)
        root = torch.linalg.cholesky_ex(capacitance).L
        log_det = log_det + 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1).to(log_det.dtype)
        if directions is not None and along is not None:
            along = along + (directions @ self.factor.mT).square().sum(-1)
        return Moments(variance + self.factor.square().sum(1), log_det, along)

    def _gaussians(self, batch_shape: torch.Size) -> dist.LowRankMultivariateNormal:
        factor = (self.factor * self.unit.unsqueeze(1)).mT.reshape(*batch_shape, self.size, self.rank)
        variance = (self.diagonal * self.unit).square().view(*batch_shape, -1)
        return dist.LowRankMultivariateNormal(self.loc.view(*batch_shape, -1), factor, variance)


class EqualMixture(dist.MixtureSameFamily):
    """An equally weighted mixture. The choice of component has no parameters, so `rsample` is exact."""

    has_rsample = True
    support = constraints.real_vector

    def __init__(self, components: Distribution) -> None:
        choice = dist.Categorical(logits=components.mean.new_zeros(components.batch_shape))
        super().__init__(choice, components, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> EqualMixture:
        components = self.component_distribution
        return EqualMixture(components.expand((*batch_shape, components.batch_shape[-1])))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.component_distribution.rsample(sample_shape)
        chosen = self.mixture_distribution.sample(sample_shape)
        return torch.take_along_dim(draws, chosen[..., None, None], dim=-2).squeeze(-2)
