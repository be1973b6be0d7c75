"""The exact posterior of a linear correction, under each component of a mixture prior."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, MixtureSameFamily

from .base import Generators, Guide


class RegressionGuide(Guide):
    """A guide for weights that are trust coefficients followed by a linear correction for each head.

    It keeps the prior's components, their shares and their trust coefficients: TD errors correct the sources,
    and never blend them. In each component the correction is a Bayesian linear regression of the targets'
    excess over the trusted bases. Regression is linear in what it fits, so one fit of the targets and one of
    each base serve every component, and all share one covariance.

    Args:
        model: A model whose prior comes from `pyro_vt.models.trust_prior`.
        *args: Arguments to trace it with.
        bases: The number of trust coefficients.
        heads: The number of separate corrections.
        generators: One per run.

    Attributes:
        loc: The fit of the targets, ``(runs, heads, width)``.
        base_fits: The fit of each base, ``(runs, bases, heads, width)``.
        root: The square root of each head's covariance, ``(runs, heads, width, width)``.
        log_det: The log determinant of all those covariances together, over the prior's, ``(runs,)``.
        trace: Their trace.
        fitted: The component whose values the targets follow, ``(runs,)``.
        scale: The prior standard deviation of a correction weight.
        scored: The sample sites of the trace that the ELBO last scored, until an optimiser takes them.
    """

    base_fits: Tensor
    root: Tensor
    log_det: Tensor
    trace: Tensor
    fitted: Tensor

    def __init__(self, model: Any, *args: Any, bases: int, heads: int, generators: Generators = None) -> None:
        self.bases, self.heads, self._fitted_only = bases, heads, False
        self.scored: Mapping[str, Any] | None = None
        super().__init__(model, *args, generators=generators)

    def _setup(self, prior: Distribution) -> None:
        runs, width = self.batch_shape.numel(), (self.size - self.bases) // self.heads
        self.follow(prior)
        scales = prior.component_distribution.base_dist.scale.reshape(-1, self.size)[0]  # type: ignore[attr-defined]
        self.trust_scale, self.scale = float(scales[0]), float(scales[-1])
        self.loc = nn.Parameter(self.trusts.new_zeros(runs, self.heads, width))
        identity = torch.eye(width, device=self.loc.device)
        self.register_buffer("base_fits", self.loc.new_zeros(runs, self.bases, self.heads, width))
        self.register_buffer("root", self.scale * identity.repeat(runs, self.heads, 1, 1))
        self.register_buffer("log_det", self.loc.new_zeros(runs))
        self.register_buffer("trace", self.loc.new_full((runs,), self.heads * width * self.scale**2))
        self.register_buffer("fitted", self.log_shares.argmax(-1))

    def follow(self, prior: Distribution) -> None:
        """Take the components of a prior that has changed."""
        assert isinstance(prior, MixtureSameFamily)
        assert isinstance(prior.component_distribution, Independent)
        runs, normal = self.batch_shape.numel(), prior.component_distribution.base_dist
        self.trusts: Tensor = normal.loc.view(runs, -1, self.size)[..., : self.bases].contiguous()
        self.log_shares: Tensor = prior.mixture_distribution.logits.view(runs, -1)

    def read(self, sites: Mapping[str, Any]) -> None:
        self.scored = sites

    def means(self, components: Tensor | None = None) -> Tensor:
        """Return the means ``(runs, k, size)`` of the components numbered ``(runs, k)``, or of all."""
        trusts = self.trusts
        if components is not None:
            trusts = trusts.gather(1, components.unsqueeze(-1).expand(-1, -1, self.bases))
        fit = torch.baddbmm(self.loc.flatten(1).unsqueeze(1), trusts, self.base_fits.flatten(2), alpha=-1)
        return torch.cat([trusts, fit], dim=-1)

    def deviations(self, noise: Tensor, runs: slice = slice(None)) -> Tensor:
        """Turn standard normals ``(runs, k, heads * width)`` into a correction's deviations from its mean."""
        by_head = noise.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return (by_head @ self.root[runs].mT).transpose(1, 2).flatten(2)

    def _draw(self, count: int, generators: Generators) -> Tensor:
        """Draw independently, differentiably in `loc`, shape ``(count, *runs, size)``."""
        level, trust, rest = self._noise(self.loc, (count, self.size + 1), generators).tensor_split(
            [1, 1 + self.bases], -1
        )
        cumulative = self.log_shares.exp().cumsum(-1)
        levels = torch.special.ndtr(level[..., 0]) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, levels).clamp_max(cumulative.shape[-1] - 1)
        weights = self.means(chosen) + torch.cat([trust * self.trust_scale, self.deviations(rest)], dim=-1)
        return weights.transpose(0, 1).reshape(count, *self.batch_shape, self.size)

    @torch.no_grad()
    def sample(self, count: int, generators: Generators = None) -> Tensor:
        return self._draw(count, generators or self.generators)

    @contextmanager
    def backward_only(self) -> Iterator[None]:
        """Have the ELBO taken at the `fitted` component's mean, all that a closed-form step needs."""
        self._fitted_only = True
        try:
            yield
        finally:
            self._fitted_only = False

    def draw(self, particles: int) -> tuple[Tensor, Tensor]:
        if self._fitted_only:
            weights = self.means(self.fitted.unsqueeze(-1)).view(1, *self.batch_shape, self.size)
        else:
            weights = self._draw(particles, self.generators)
        return weights, weights.new_full(weights.shape[:-1], 1 / len(weights))

    def kl(self, prior: Distribution, *, tighten: int = 0) -> Tensor:
        """Pair each component with the prior's own."""
        means = self.means(self.fitted.unsqueeze(-1) if self._fitted_only else None)
        moved = means[..., self.bases :].square().sum(-1)
        moved = moved[:, 0] if self._fitted_only else (self.log_shares.exp() * moved).sum(-1)
        kl = ((moved + self.trace) / self.scale**2 - (self.size - self.bases) - self.log_det) / 2
        return kl.view(self.batch_shape)

    @torch.no_grad()
    def marginals(self) -> tuple[Tensor, Tensor, Tensor]:
        scales = nn.functional.pad(self.root.norm(dim=-1).flatten(1), (self.bases, 0), value=self.trust_scale)
        means = self.means()
        return self.log_shares.exp(), means, scales.unsqueeze(1).expand_as(means)

    def log_prob(self, weights: Tensor) -> Tensor:
        """Compute the log density of ``(..., *runs, size)``, taking the components not to overlap."""
        flat = weights.reshape(-1, len(self.loc), self.size).transpose(0, 1)
        nearest = torch.cdist(flat[..., : self.bases].detach(), self.trusts, p=1).argmin(-1)
        trust, correction = (flat - self.means(nearest)).tensor_split([self.bases], -1)
        by_head = correction.unflatten(-1, (self.heads, -1)).permute(0, 2, 3, 1)
        squares = torch.linalg.solve(self.root, by_head).square().sum((1, 2)) + self.log_det.unsqueeze(-1)
        squares = squares + (trust / self.trust_scale).square().sum(-1) + self.size * math.log(2 * math.pi)
        scales = self.bases * math.log(self.trust_scale) + (self.size - self.bases) * math.log(self.scale)
        return (self.log_shares.gather(1, nearest) - squares / 2 - scales).T.reshape(weights.shape[:-1])

    def get_posterior(self, *args: Any, **kwargs: Any) -> Distribution:
        return _Posterior(self)


class _Posterior(dist.TorchDistribution):
    """A `RegressionGuide` as a distribution, which never forms a component's whole covariance."""

    has_rsample = True
    support = constraints.real_vector

    def __init__(self, guide: RegressionGuide) -> None:
        self.guide = guide
        super().__init__(guide.batch_shape, torch.Size([guide.size]), validate_args=False)

    @property
    def mean(self) -> Tensor:
        shares = self.guide.log_shares.exp().unsqueeze(1)
        return (shares @ self.guide.means()).view(self.shape())

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.guide._draw(math.prod(sample_shape), None).reshape(self.shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.guide.log_prob(value)
