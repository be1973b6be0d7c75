"""The Gibbs model of function-space transfer: returns say whom to trust, and TD errors correct them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .bellman import Batch, masked, mellowmax, value_of
from .corrected import CorrectedQ
from .gibbs import GibbsModel
from .priors import WeightMixture

PINNED = 1e-5
"""The standard deviation of a trust coefficient within a component: enough to have a density."""
LOOKAHEAD = 32
"""The most steps that a target sums before it relies on the last one's own value."""


class Stretch(NamedTuple):
    """Consecutive transitions with their `CorrectedQ.inputs` computed. Tensors start with ``(runs, n)``.

    Attributes:
        features: Of the state, ``(runs, n, width)``.
        bases: Of the state and the action taken, ``(runs, n, bases)``.
        next_features: Like `features`.
        next_bases: For every action, ``(runs, n, bases, actions)``.
        next_allowed: ``(runs, n, actions)``, or None for all.
        action: The action taken.
        reward: What it paid.
        duration: How long it took.
        continues: 0 after termination, otherwise 1.
        linked: 1 where the episode went on and its next transition is known.
        next_action: The action of that transition.
        next_target: Its latest target, which is used only where the next row is another transition.
        adjacent: 1 where the next row is that transition, ``(n,)``.
        total: N, the number of transitions that these stand for.
    """

    features: Tensor
    bases: Tensor
    next_features: Tensor
    next_bases: Tensor
    next_allowed: Tensor | None
    action: Tensor
    reward: Tensor
    duration: Tensor
    continues: Tensor
    linked: Tensor
    next_action: Tensor
    next_target: Tensor
    adjacent: Tensor
    total: int


def trust_prior(trusts: Tensor, log_shares: Tensor, spread: Tensor, corrections: int) -> WeightMixture:
    """Build the mixture with one component for each way to trust the sources.

    Args:
        trusts: Each component's coefficients on the bases, ``(*runs, components, bases)``. The last
            is 1 where the correction is free, and 0 where the sources are taken as they are.
        log_shares: Prior log probabilities, ``(*runs, components)``.
        spread: The prior standard deviation of a free correction weight, shape ``runs``.
        corrections: The number of correction weights.
    """
    free = trusts[..., -1:].clamp_min(PINNED) * spread[..., None, None]
    scale = torch.cat([torch.full_like(trusts, PINNED), free.expand(*free.shape[:-1], corrections)], dim=-1)
    normal = dist.Normal(torch.nn.functional.pad(trusts, (0, corrections)), scale, validate_args=False)
    choice = dist.Categorical(logits=log_shares, validate_args=False)
    return WeightMixture(choice, dist.Independent(normal, 1, validate_args=False), validate_args=False)


def backward_sum(own: Tensor, carried: Tensor) -> Tensor:
    """Solve ``y[i] = own[i] + carried[i] * y[i + 1]`` along the last axis, `LOOKAHEAD` steps deep.

    The last entry of `carried` must be zero.
    """
    reach = 1
    while reach < min(own.shape[-1], LOOKAHEAD):
        own = torch.addcmul(own, carried, own.roll(-reach, -1))
        carried = carried * carried.roll(-reach, -1)
        reach *= 2
    return own


@dataclass(eq=False, kw_only=True)
class FunctionSpaceModel(GibbsModel):
    """A `GibbsModel` over a `CorrectedQ`, with multi-step targets and a second factor, ``"returns"``.

    `lam` and `kappa` are in units of each run's action gap, so they suit any scale of rewards.

    Attributes:
        gap: How far the sources' best action stands above their mean one, shape ``(runs,)``.
        evidence: What experience says for each component of the prior, in nats, ``(runs, components)``.
        trace_decay: The share of each later step's error that a target takes in.
        latest: The last `Stretch` scored, with the weights and their targets, for an optimiser to reuse.
    """

    q: CorrectedQ
    gap: Tensor
    evidence: Tensor
    trace_decay: float
    latest: tuple[Stretch, Tensor, Tensor] | None = field(default=None, repr=False)

    def runs_of(self, batch: Any) -> torch.Size:
        return self.gap.shape if len(self.gap) > 1 else torch.Size()

    def score(self, weights: Tensor, batch: Any) -> None:
        error = self.td_error(weights, batch)
        precision = batch.total / (self.lam * error.shape[-1]) / self.gap.square().view(self.runs_of(batch))
        pyro.factor("td", -precision * error.square().sum(-1))
        evidence = self.evidence.gather(-1, self.component_of(weights))
        pyro.factor("returns", evidence.T.view(weights.shape[:-1]))

    def component_of(self, weights: Tensor) -> Tensor:
        """Find the prior's component that each draw belongs to, shape ``(runs, draws)``."""
        assert isinstance(self.prior, WeightMixture)
        runs, bases = len(self.gap), self.q.bases
        trusts = self.prior.component_distribution.mean[..., :bases].view(runs, 1, -1, bases)
        drawn = weights.detach()[..., :bases].reshape(-1, runs, 1, bases).transpose(0, 1)
        return (drawn - trusts).abs().sum(-1).argmin(-1)

    def td_error(self, weights: Tensor, batch: Any) -> Tensor:
        stretch = batch if isinstance(batch, Stretch) else self.unlinked(batch)
        flat = weights.reshape(-1, len(self.gap), self.q.size)
        targets = self.targets(flat.detach() if self.psi == 0 else flat, stretch)
        self.latest = stretch, weights, targets.detach()
        if 0 < self.psi < 1:
            targets = torch.lerp(targets.detach(), targets, self.psi)
        return (targets - self.taken(flat, stretch)).view(*weights.shape[:-1], -1)

    def taken(self, weights: Tensor, stretch: Stretch) -> Tensor:
        """Compute the values of the actions taken, ``(draws, runs, n)``."""
        trust, correction = weights.transpose(0, 1).tensor_split([self.q.bases], -1)
        corrections = torch.bmm(correction.reshape(len(trust), -1, self.q.width), stretch.features.mT)
        corrections = corrections.unflatten(1, (-1, self.q.actions)).transpose(0, 1).mT
        return torch.bmm(trust, stretch.bases.mT).transpose(0, 1) + value_of(corrections, stretch.action)

    def targets(self, weights: Tensor, stretch: Stretch) -> Tensor:
        """Compute multi-step mellow targets ``(draws, runs, n)`` for weights ``(draws, runs, size)``.

        As in Retrace (Munos et al., 2016), a target adds the later steps' TD errors, and stops doing
        so as the actions taken there fall short of the best.
        """
        gap = self.gap.unsqueeze(-1)
        q_next = self.q.combine(weights, stretch.next_bases, stretch.next_features)
        v_next = mellowmax(q_next / gap.unsqueeze(-1), kappa=self.kappa, allowed=stretch.next_allowed) * gap
        q_taken = value_of(q_next, stretch.next_action)
        shortfall = ((q_taken - masked(q_next, stretch.next_allowed).amax(-1)) / gap).clamp(-30, 0)
        discount, reward = stretch.continues * self.gamma, stretch.reward
        if self.criterion == "average":
            discount, reward = stretch.continues, reward - self.gain_of(v_next, stretch) * stretch.duration
        carried = shortfall.exp() * (stretch.linked * stretch.continues * (self.gamma * self.trace_decay))
        one_step = torch.addcmul(reward, discount, v_next)
        # Solving for the targets' excess over `q_taken` keeps a cut-off sum unbiased.
        following = torch.lerp(stretch.next_target, one_step.roll(-1, -1), stretch.adjacent)
        return one_step + backward_sum(carried * (following - q_taken), carried * stretch.adjacent)

    def gain_of(self, values: Tensor, stretch: Stretch) -> Tensor:
        """Read the gain off state values ``(draws, runs, n)``, as relative value iteration does.

        It is ``1 - gamma`` times their mean, per unit of time. That holds the values at the level of the
        discounted sources', so an action that was never tried keeps a fair chance.
        """
        return (
            max(1 - self.gamma, 1e-3) * values.sum(-1, keepdim=True) / stretch.duration.sum(-1, keepdim=True)
        )

    def unlinked(self, batch: Batch) -> Stretch:
        """Compute the inputs of separate transitions, whose targets then look one step ahead."""
        if batch.reward.dim() == 1:
            batch = batch.map(lambda x: x[None])
        return stretch_of(batch, self.q.inputs(batch.obs), self.q.inputs(batch.next_obs))


def stretch_of(batch: Batch, now: tuple[Tensor, Tensor], later: tuple[Tensor, Tensor]) -> Stretch:
    """Join transitions ``(runs, n)`` with the `CorrectedQ.inputs` of both their states, linking none."""
    zero = torch.zeros_like(batch.reward)
    return Stretch(
        features=now[1],
        bases=now[0].gather(-1, batch.action[..., None, None].expand(*now[0].shape[:-1], 1)).squeeze(-1),
        next_features=later[1],
        next_bases=later[0],
        next_allowed=batch.next_allowed,
        action=batch.action,
        reward=batch.reward,
        duration=zero + 1 if batch.duration is None else batch.duration,
        continues=batch.continues,
        linked=zero,
        next_action=batch.action,
        next_target=zero,
        adjacent=zero[0],
        total=batch.total,
    )
