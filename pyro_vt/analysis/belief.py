"""Draws and densities of a variational learner, taken without changing it."""

import copy
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_vt.algorithms.foreign import ForeignGuide
from pyro_vt.algorithms.particles import Draws, Particles, drawing_from
from pyro_vt.algorithms.posterior import PosteriorLearner
from pyro_vt.algorithms.user_prior import prior_program
from pyro_vt.core.runtime import TorchStreams
from pyro_vt.guides import SITE, GaussianParts
from pyro_vt.models import Batch

PAIRS_AT_ONCE = 32_768
"""Pairs of a weight draw and a row that are evaluated together, which bounds the memory."""
MOST_AT_ONCE = 256


class Belief:
    """A learner's prior and posterior. Equal calls give equal draws.

    Attributes:
        model: A copy of the learner's model with psi = 1, so that gradients are those of its density.
        parts: The prior as Gaussians, or None if it is of another kind.
    """

    def __init__(self, learner: PosteriorLearner) -> None:
        self.learner = learner
        self.model = copy.copy(learner.model)
        self.model.psi, self.model.split_batch = 1.0, False
        prior = self.model.prior
        self.parts = GaussianParts.of(prior) if isinstance(prior, Distribution) else None

    def generators(self, purpose: str) -> list[torch.Generator]:
        """Return each run's generator, at the start of the stream for `purpose`."""
        return TorchStreams(self.learner.setup.seeds, purpose, self.learner.setup.device).generators

    def batch(self, most: int | None = None) -> Batch:
        """Return the replay, or `most` transitions that stand for it, as the model takes them."""
        return self.learner.shaped(self.learner.replay.everything(most))

    @cached_property
    def particles(self) -> Particles:
        """The sites of a single run's model."""
        if isinstance(self.learner.guide, ForeignGuide):
            return self.learner.guide.particles
        with drawing_from(self.generators("tracing")[0]):
            return Particles(partial(self.model, self.learner.shaped(self.learner.replay.example())))

    @torch.no_grad()
    def posterior(self, count: int, *, scored: bool = False) -> Draws:
        """Draw a single run's sites from the guide; the result is the weights."""
        guide = self.learner.guide
        if isinstance(guide, ForeignGuide):
            return guide.draws(count, self.generators("inspection")[0], scored=scored)
        weights = self.learner.sample_weights(count)[:, 0]
        return Draws({SITE: weights}, guide.get_posterior().log_prob(weights) if scored else None, weights)

    def components(self, weights: Tensor) -> Tensor:
        """Assign a single run's draws ``(count, size)`` to the guide's components that likely gave them."""
        shares, locs, scales = (x[0] for x in self.learner.guide.marginals())
        scores = [
            share.log() - scale.log().sum() - ((weights - loc) / scale).square().sum(-1) / 2
            for share, loc, scale in zip(shares, locs, scales.clamp_min(1e-20), strict=True)
        ]
        return torch.stack(scores).argmax(0)

    def prior(self, count: int) -> Draws:
        """Draw a single run's sites from the prior; the result is the weights."""
        if self.parts is None:
            return self.completed({}, count)
        weights = self.prior_weights(count)[:, 0]
        return Draws({SITE: weights}, None, weights)

    @torch.no_grad()
    def completed(self, given: dict[str, Tensor], count: int) -> Draws:
        """Run the prior with some latent sites `given`, for the other sites and the weights."""
        with drawing_from(self.generators("prior")[0]):
            return self.particles.run(partial(prior_program, self.model.prior), count, given)

    @torch.no_grad()
    def prior_weights(self, count: int) -> Tensor:
        """Draw weights from every run's prior, shape ``(count, runs, size)``."""
        if (parts := self.parts) is None:
            return weights_of(self.prior(count)).unsqueeze(1)
        # Torch would draw from every component of a mixture, and keep one.
        runs = []
        for run, generator in enumerate(self.generators("prior")):
            chosen = parts.log_weights[run].exp().multinomial(count, replacement=True, generator=generator)
            weights = parts.locs.new_empty(count, parts.locs.shape[-1]).normal_(generator=generator)
            scales = parts.variance[run].sqrt().expand_as(parts.locs[run])
            weights.mul_(scales[chosen]).add_(parts.locs[run, chosen])
            for part, factor in enumerate(() if parts.factor is None else parts.factor[run]):
                rows = chosen == part
                weights[rows] += (
                    factor.new_empty(int(rows.sum()), len(factor)).normal_(generator=generator) @ factor
                )
            runs.append(weights)
        return torch.stack(runs, dim=1)

    @torch.no_grad()
    def values(self, weights: Tensor, obs: Tensor) -> Tensor:
        """Evaluate ``(draws, runs, size)`` at ``(runs, n, inputs)``, giving ``(draws, runs, n, actions)``."""
        return torch.cat([self.model.q(some, obs) for some in weights.split(_at_once(obs[..., 0]))])

    @torch.no_grad()
    def residuals(self, weights: Tensor, batch: Batch) -> Tensor:
        """Compute TD errors ``(draws, runs, n)``, for weights and a batch that both have a ``runs`` axis."""
        return torch.cat([self.model.td_error(some, batch) for some in weights.split(_at_once(batch.reward))])

    def log_joint(self, sites: dict[str, Tensor], batch: Batch) -> Tensor:
        """Compute a single run's unnormalised log posterior density at draws of its sites, ``(count,)``."""
        pieces = zip(*(values.split(_at_once(batch.reward)) for values in sites.values()), strict=True)
        densities = []
        with drawing_from(self.generators("tracing")[0]):
            for piece in pieces:
                given = dict(zip(sites, piece, strict=True))
                scored = self.particles.run(partial(self.model, batch), len(piece[0]), given, scored=True)
                assert scored.log_prob is not None
                densities.append(scored.log_prob)
        return torch.cat(densities)


def weights_of(draws: Draws) -> Tensor:
    """Return the weights in draws from a prior or a posterior, shape ``(count, size)``."""
    assert draws.result is not None
    return draws.result


def _at_once(rows: Tensor) -> int:
    return min(max(PAIRS_AT_ONCE // rows.numel(), 1), MOST_AT_ONCE)
