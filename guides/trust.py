"""A mixture with one component for each way to trust the sources, and a Gaussian correction in each."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, MixtureSameFamily

from .base import Generators, Guide


class TrustGuide(Guide):
    """A guide for weights that are trust coefficients followed by a linear correction for each action.

    It has the prior's components, with shares of its own. In a component that takes the sources as
    they are, it equals the prior. In the others the correction is a Bayesian linear regression of
    the targets' excess over the trusted bases. Regression is linear in what it fits, so one fit of the
    targets and one of each base serve every component, and all share one covariance.

    Args:
        model: A model whose prior comes from `pyro_vt.models.trust_prior`.
        *args: Arguments to trace it with.
        bases: The number of trust coefficients.
        actions: The number of actions.
        generators: One per run.

    Attributes:
        loc: The fit of the targets, ``(runs, actions, width)``.
        base_fits: The fit of each base, ``(runs, bases, actions, width)``.
        root: Each action's covariance's square root, in the prior's units, ``(runs, actions, width, width)``.
        log_det: The log determinant of all those covariances together, ``(runs,)``.
        trace: Likewise their trace.
        log_shares: The components' log probabilities, ``(runs, components)``.
        fitted: The corrected component whose values the targets follow, ``(runs,)``.
    """

    base_fits: Tensor
    root: Tensor
    log_det: Tensor
    trace: Tensor
    log_shares: Tensor
    fitted: Tensor

    def __init__(
        self, model: Any, *args: Any, bases: int, actions: int, generators: Generators = None
    ) -> None:
        self.bases, self.actions = bases, actions
        self._fitted_only = False
        self._fitted_draw: list[Tensor] = []
        super().__init__(model, *args, generators=generators)

    def _setup(self, prior: Distribution) -> None:
        runs, width = self.batch_shape.numel(), (self.size - self.bases) // self.actions
        self.follow(prior)
        self.loc = nn.Parameter(self.trusts.new_zeros(runs, self.actions, width))
        identity = torch.eye(width, device=self.loc.device)
        self.register_buffer("base_fits", self.loc.new_zeros(runs, self.bases, self.actions, width))
        self.register_buffer("root", identity.repeat(runs, self.actions, 1, 1))
        self.register_buffer("log_det", self.loc.new_zeros(runs))
        self.register_buffer("trace", self.loc.new_full((runs,), self.actions * width))
        self.register_buffer("log_shares", self.log_prior.clone())
        self.register_buffer("fitted", (self.log_prior.exp() * self.trusts[..., -1]).argmax(-1))

    def follow(self, prior: Distribution) -> None:
        """Take the components of a prior that has been rebuilt."""
        assert isinstance(prior, MixtureSameFamily)
        assert isinstance(prior.component_distribution, Independent)
        runs, normal = self.batch_shape.numel(), prior.component_distribution.base_dist
        self.prior_scales: Tensor = normal.scale.view(runs, -1, self.size)
        self.trusts: Tensor = normal.loc.view(runs, -1, self.size)[..., : self.bases].contiguous()
        self.log_prior: Tensor = prior.mixture_distribution.logits.view(runs, -1)
        self.spread: Tensor = self.prior_scales[..., -1].amax(-1)

    def means(self, components: Tensor | None = None) -> Tensor:
        """Return the means ``(runs, k, size)`` of the components numbered ``(runs, k)``, or of all."""
        trusts = self.trusts
        if components is not None:
            trusts = trusts.gather(1, components.unsqueeze(-1).expand(-1, -1, self.bases))
        fit = torch.baddbmm(self.loc.flatten(1).unsqueeze(1), trusts, self.base_fits.flatten(2), alpha=-1)
        return torch.cat([trusts, fit * trusts[..., -1:]], dim=-1)

    def offsets(self, noise: Tensor, runs: slice = slice(None)) -> Tensor:
        """Turn standard normals ``(runs, k, actions * width)`` into a free correction's deviations."""
        by_action = noise.unflatten(-1, (self.actions, -1)).transpose(1, 2)
        return (by_action @ self.root[runs].mT).transpose(1, 2).flatten(2) * self.spread[runs, None, None]

    def _draw(self, count: int, generators: Generators) -> Tensor:
        """Draw independently, differentiably in `loc`, shape ``(count, *runs, size)``."""
        noise = self._noise(self.loc, (count, self.size + 1), generators)
        cumulative = self.log_shares.exp().cumsum(-1)
        levels = torch.special.ndtr(noise[..., 0]) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, levels).clamp_max(cumulative.shape[-1] - 1)
        means = self.means(chosen)
        pinned = noise[..., 1:] * self.prior_scales.take_along_dim(chosen[..., None], 1)
        free = torch.cat([pinned[..., : self.bases], self.offsets(noise[..., 1 + self.bases :])], dim=-1)
        weights = means + torch.where(means[..., self.bases - 1, None] > 0, free, pinned)
        return weights.transpose(0, 1).view(count, *self.batch_shape, self.size)

    @torch.no_grad()
    def sample(self, count: int, generators: Generators = None) -> Tensor:
        return self._draw(count, generators or self.generators)

    @contextmanager
    def backward_only(self) -> Iterator[None]:
        self._fitted_only = True
        try:
            yield
        finally:
            self._fitted_only = False

    def draw(self, particles: int) -> tuple[Tensor, Tensor]:
        """Draw weights; for a closed-form step, only the `fitted` component's mean."""
        if self._fitted_only:
            weights = self.means(self.fitted.unsqueeze(-1)).view(1, *self.batch_shape, self.size)
            self._fitted_draw[:] = [] if weights.requires_grad else [weights]
        else:
            weights = self._draw(particles, self.generators)
        return weights, weights.new_full(weights.shape[:-1], 1 / len(weights))

    def is_fitted_draw(self, weights: Tensor) -> bool:
        """Say whether `weights` is the very tensor that the last such `draw` gave."""
        return any(draw is weights for draw in self._fitted_draw)

    def kl(self, prior: Distribution, *, tighten: int = 0) -> Tensor:
        """Pair each component with the prior's own; for a closed-form step, only the `fitted` one."""
        chosen = self.fitted.unsqueeze(-1) if self._fitted_only else None
        means = self.means(chosen)
        narrowing = (self.trace - (self.size - self.bases) - self.log_det).unsqueeze(-1)
        moved = (means[..., self.bases :] / self.spread.view(-1, 1, 1)).square().sum(-1)
        within, odds = (moved + narrowing * means[..., self.bases - 1]) / 2, self.log_shares - self.log_prior
        if chosen is not None:
            return (within + odds.gather(1, chosen)).view(self.batch_shape)
        return (self.log_shares.exp() * (within + odds)).sum(-1).view(self.batch_shape)

    @torch.no_grad()
    def marginals(self) -> tuple[Tensor, Tensor, Tensor]:
        narrowed = nn.functional.pad(self.root.norm(dim=-1).flatten(1), (self.bases, 0), value=1.0)
        scales = self.prior_scales * torch.where(self.trusts[..., -1:] > 0, narrowed.unsqueeze(1), 1.0)
        return self.log_shares.exp(), self.means(), scales

    def log_prob(self, weights: Tensor) -> Tensor:
        """Compute the log density of ``(..., *runs, size)``, taking the components not to overlap."""
        flat = weights.reshape(-1, len(self.loc), self.size).transpose(0, 1)
        nearest = torch.cdist(flat[..., : self.bases].detach(), self.trusts, p=1).argmin(-1)
        means, scales = self.means(nearest), self.prior_scales.take_along_dim(nearest[..., None], 1)
        trust, correction = ((flat - means) / scales).tensor_split([self.bases], -1)
        by_action = correction.unflatten(-1, (self.actions, -1)).permute(0, 2, 3, 1)
        whitened = torch.linalg.solve(self.root, by_action).square().sum((1, 2)) + self.log_det.unsqueeze(-1)
        squares = torch.where(means[..., self.bases - 1] > 0, whitened, correction.square().sum(-1))
        normal = (
            squares + trust.square().sum(-1) + self.size * math.log(2 * math.pi)
        ) / -2 - scales.log().sum(-1)
        return (self.log_shares.gather(1, nearest) + normal).T.reshape(weights.shape[:-1])

    def get_posterior(self, *args: Any, **kwargs: Any) -> Distribution:
        return _Posterior(self)


class _Posterior(dist.TorchDistribution):
    """A `TrustGuide` as a distribution, which never forms a component's whole covariance."""

    has_rsample = True
    support = constraints.real_vector

    def __init__(self, guide: TrustGuide) -> None:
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
