"""The Gibbs model of function-space transfer: the sources give the prior, and TD errors correct them."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from .bellman import Criterion, masked, mellowmax, value_of
from .corrected import LinearCorrection
from .priors import WeightMixture

TRUST_SCALE, CORRECTION_SCALE = 1e-3, 0.1
"""The prior standard deviations of a trust coefficient within a component, and of a correction weight."""
DEEPEST = 32
"""The most steps that a target sums before it relies on the last one's own value."""


class Segment(NamedTuple):
    """Transitions in the order that they happened, as a `LinearCorrection` stores them.

    Tensors start with ``(runs, n)``. The *options* of a state are the actions that its maximum is taken over.

    Attributes:
        features: Of the state and the action taken.
        bases: Likewise.
        next_features: Of the next state and its options.
        next_bases: Likewise, ``(runs, n, bases, options)``.
        next_allowed: ``(runs, n, options)``, or None for all.
        head: The correction that the action belongs to.
        reward: What it paid.
        duration: How long it took.
        continues: 0 after termination, otherwise 1.
        linked: 1 where the next row is the next transition of the episode.
        next_option: The action of that transition.
        rows: Numbers the transitions, ``(n,)`` on the CPU, so that an optimiser knows those it has seen.
        total: N, the number of transitions that these stand for.
        held: The weights that the targets are computed from, ``(runs, size)``, as by a target network.
    """

    features: Tensor
    bases: Tensor
    next_features: Tensor
    next_bases: Tensor
    next_allowed: Tensor | None
    head: Tensor
    reward: Tensor
    duration: Tensor
    continues: Tensor
    linked: Tensor
    next_option: Tensor
    rows: Tensor
    total: int
    held: Tensor


class Regression(NamedTuple):
    """What the factor ``"td"`` amounts to while its targets are held: a linear regression.

    Attributes:
        rows: As in the `Segment`.
        head: Likewise.
        bases: Multiply the trust coefficients, ``(runs, n, bases)``.
        features: Multiply the head's correction, ``(runs, n, width)``.
        targets: ``(runs, n)``.
        noise: Their standard deviation, ``(runs, 1)``.
    """

    rows: Tensor
    head: Tensor
    bases: Tensor
    features: Tensor
    targets: Tensor
    noise: Tensor


def trust_prior(trusts: Tensor, log_shares: Tensor, corrections: int) -> WeightMixture:
    """Build the mixture with one component for each way to trust the sources.

    Args:
        trusts: Each component's coefficients on the bases, ``(*runs, components, bases)``.
        log_shares: Their log probabilities, ``(*runs, components)``.
        corrections: The number of correction weights.
    """
    scale = trusts.new_full((trusts.shape[-1] + corrections,), CORRECTION_SCALE)
    scale[: trusts.shape[-1]] = TRUST_SCALE
    normal = dist.Normal(torch.nn.functional.pad(trusts, (0, corrections)), scale, validate_args=False)
    choice = dist.Categorical(logits=log_shares, validate_args=False)
    return WeightMixture(choice, dist.Independent(normal, 1, validate_args=False), validate_args=False)


def backward_sum(own: Tensor, carried: Tensor) -> Tensor:
    """Solve ``y[i] = own[i] + carried[i] * y[i + 1]`` along the last axis, `DEEPEST` steps deep.

    The last entry of `carried` must be zero.
    """
    reach = 1
    while reach < min(own.shape[-1], DEEPEST):
        own = torch.addcmul(own, carried, own.roll(-reach, -1))
        carried = carried * carried.roll(-reach, -1)
        reach *= 2
    return own


@dataclass(eq=False)
class FunctionSpaceModel:
    """``weights ~ prior``, tilted by ``exp(-sum of squared TD errors / (lam * spread ** 2))``.

    The targets are multi-step and mellow, and come from weights that the batch holds fixed.
    Several runs put the sites ``"weights"`` and ``"td"`` in a plate.

    Attributes:
        q: The Q-function.
        prior: A distribution over weights, or Pyro code that takes nothing and returns weights.
        gap: How far the sources' best action stands above their mean one, shape ``(runs,)``.
        spread: The prior standard deviation of the correction, in units of value, likewise.
        gamma: The discount.
        lam: Lambda. Smaller trusts the data more.
        kappa: Sharpness of the mellowmax, per action gap.
        trace_decay: The share of each later step's error that a target takes in.
        criterion: ``"average"`` replaces discounting by the average-reward TD error.
    """

    q: LinearCorrection
    prior: Any
    gap: Tensor
    spread: Tensor
    gamma: float
    lam: float
    kappa: float
    trace_decay: float
    criterion: Criterion = "discounted"

    def __call__(self, batch: Segment) -> Tensor:
        """Sample and score weights, shape ``(*draws, *runs, size)``."""
        runs = len(self.gap)
        with pyro.plate("runs", runs, dim=-1) if runs > 1 else nullcontext():
            weights = (
                pyro.sample("weights", self.prior) if isinstance(self.prior, Distribution) else self.prior()
            )
            regression = self.regression(batch)
            if poutine.get_mask() is False:  # As under `Predictive`. Training would only pay for it.
                taken = regression.targets - self._errors(weights, regression)
                pyro.deterministic("q", taken.view(*weights.shape[:-1], -1), event_dim=1)
            squares = (self._errors(weights, regression) / regression.noise).square().sum(-1)
            with poutine.infer_config(config_fn=lambda _: {"regression": regression}):
                pyro.factor("td", squares.view(weights.shape[:-1]) * (-batch.total / len(batch.rows) / 2))
        return weights

    @property
    def noise(self) -> Tensor:
        """The standard deviation that the factor gives a TD error, shape ``(runs, 1)``."""
        return self.spread.unsqueeze(-1) * math.sqrt(self.lam / 2)

    def td_error(self, weights: Tensor, batch: Segment) -> Tensor:
        """Compute each transition's error under each draw, shape ``(*draws, *runs, n)``."""
        return self._errors(weights, self.regression(batch)).view(*weights.shape[:-1], -1)

    def _errors(self, weights: Tensor, regression: Regression) -> Tensor:
        return regression.targets - self.q.taken(
            weights, regression.bases, regression.features, regression.head
        )

    def regression(self, batch: Segment) -> Regression:
        """Set the batch's inputs beside its targets."""
        targets = self.targets(batch.held.unsqueeze(0), batch)[0]
        return Regression(
            batch.rows, batch.head, *self.q.design(batch.bases, batch.features), targets, self.noise
        )

    def targets(self, weights: Tensor, batch: Segment) -> Tensor:
        """Compute multi-step mellow targets ``(draws, runs, n)`` for weights ``(draws, runs, size)``.

        As in Retrace (Munos et al., 2016), a target adds the later steps' TD errors, and stops doing
        so as the actions taken there fall short of the best.
        """
        gap = self.gap.unsqueeze(-1)
        q_next = self.q.combine(weights, batch.next_bases, batch.next_features)
        v_next = mellowmax(q_next / gap.unsqueeze(-1), kappa=self.kappa, allowed=batch.next_allowed) * gap
        q_taken = value_of(q_next, batch.next_option)
        shortfall = (-abs(q_taken - masked(q_next, batch.next_allowed).amax(-1)) / gap).clamp_min(-30)
        discount, reward = batch.continues * self.gamma, batch.reward
        if self.criterion == "average":
            discount, reward = batch.continues, reward - self.gain_of(v_next, batch) * batch.duration
        carried = shortfall.exp() * (batch.linked * (self.gamma * self.trace_decay))
        one_step = torch.addcmul(reward, discount, v_next)
        # Solving for the targets' excess over `q_taken` keeps a cut-off sum unbiased.
        return one_step + backward_sum(carried * (one_step.roll(-1, -1) - q_taken), carried)

    def gain_of(self, values: Tensor, batch: Segment) -> Tensor:
        """Read the gain off state values ``(draws, runs, n)``, as relative value iteration does.

        It is ``1 - gamma`` times their mean, per unit of time. That holds the values at the level of the
        discounted sources', so an action that was never tried keeps a fair chance.
        """
        return max(1 - self.gamma, 1e-3) * values.sum(-1, keepdim=True) / batch.duration.sum(-1, keepdim=True)
