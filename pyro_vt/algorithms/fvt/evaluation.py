"""Value iteration on the stored transitions, for the optimal values and for those of a given policy.

Learning uses a soft maximum, which lowers the values of visited states and so explores. Its targets also
ignore the doubt in the next state's value. What is reported to the user has neither fault.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from pyro_vt.algorithms.fvt.natural import STEP_SIZE, fitted_to
from pyro_vt.core.spaces import Array
from pyro_vt.models import FunctionSpaceModel, Segment, masked

HARD = 1e4
"""A sharpness at which the mellowmax is the maximum."""
ITERATIONS = 40
COVERED = 3.0
"""Transitions cover a policy if its actions' values are at most this many times as uncertain as their own."""


class ValueIteration:
    """Moves a fitted correction as its regression would move, were its targets another policy's.

    Args:
        model: The model.
        batch: The transitions, holding the weights that were fitted to them.
        root: Each head's covariance's square root, ``(runs, heads, width, width)``.
        targets: Those that the weights stand on, ``(runs, n)``.
    """

    def __init__(self, model: FunctionSpaceModel, batch: Segment, root: Tensor, targets: Tensor) -> None:
        self.model, self.q, self.batch = replace(model, kappa=HARD), model.q, batch
        self.mean, self.root, self.targets = batch.held.unsqueeze(0), root, targets
        self.regression = model.regression(batch)

    def _change(self, model: FunctionSpaceModel, start: Tensor, batch: Segment, targets: Tensor) -> Tensor:
        """Iterate from weights ``(draws, runs, size)`` that stand on `targets`, and return their change."""
        change = torch.zeros_like(start)
        for _ in range(ITERATIONS):
            excess = (model.targets(start + change, batch) - targets).transpose(0, 1)
            fits = fitted_to(excess, self.regression, self.root).flatten(2).transpose(0, 1)
            change[..., self.q.bases :].lerp_(fits.nan_to_num(0, 0, 0), STEP_SIZE)
        return change

    @cached_property
    def shift(self) -> Tensor:
        """What the true maximum adds to the mean weights, ``(1, runs, size)``."""
        return self._change(self.model, self.mean, self.batch, self.targets)

    def _next_values(self, weights: Tensor) -> Tensor:
        return self.q.combine(weights, self.batch.next_bases, self.batch.next_features).squeeze(0)

    def _greedy(self, weights: Tensor) -> Segment:
        """Allow only the actions that `weights` ``(draws, runs, size)`` like best, by draw if several."""
        values = masked(self._next_values(weights), self.batch.next_allowed)
        return self.batch._replace(next_allowed=values == values.amax(-1, keepdim=True))

    def carried(self, draws: Tensor) -> Tensor:
        """Give what each of some draws' errors in later states adds to its error in earlier ones.

        Targets are of one step: longer ones share their noise, which the regression counts as independent.
        Each draw follows its own best actions, since a value also depends on those that were never tried. It
        chooses them once. Choosing at every iteration would chain lucky ones, and widen intervals tenfold.
        """
        model, optimal = replace(self.model, trace_decay=0.0), self.mean + self.shift
        start = draws - draws.mean(0) + optimal
        return self._change(model, start, self._greedy(start), model.targets(optimal, self._greedy(optimal)))

    def value(self, weights: Tensor) -> Array:
        """Evaluate the policy that is greedy under `weights`, averaged over the visited states, by run."""
        return self.value_within(self._greedy(weights).next_allowed)

    def value_within(self, chosen: Tensor | None) -> Array:
        """Evaluate the policy that takes the best of the actions `chosen` in each next state, likewise."""
        batch = self.batch._replace(next_allowed=chosen)
        values = self._next_values(self.mean + self._change(self.model, self.mean, batch, self.targets))
        return masked(values, chosen).amax(-1).mean(-1).cpu().numpy()

    def covers(self, weights: Tensor) -> Array:
        """Say, by run, whether the transitions show what that policy's actions, a head each, do."""
        batch, chosen = self.batch, self._greedy(weights).next_allowed
        assert chosen is not None
        doubt = batch.reward.new_zeros(2, len(self.root))
        for head, root in enumerate(self.root.unbind(1)):
            doubt[0] += ((batch.next_features @ root).square().sum(-1) * chosen[..., head]).mean(-1)
            doubt[1] += ((batch.features @ root).square().sum(-1) * (batch.head == head)).mean(-1)
        return (doubt[0] <= COVERED * doubt[1]).cpu().numpy()
