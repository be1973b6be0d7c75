"""What all learners of Q-functions share: a replay, greedy choice, and their beliefs about values."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pyro_vt.core.learner import Setup
from pyro_vt.core.replay import Replay
from pyro_vt.core.runtime import TorchLearner, to_device
from pyro_vt.core.settings import Settings, whole
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.models import MLP, Features, RadialGrid, Standardised, value_of

ROWS_AT_ONCE = 2048
"""Observations evaluated together, which bounds the memory of a large query."""
MOST_FIT_UPDATES = 2_000
"""A log earns one update for each transition, up to this many."""


def sources_of(setup: Setup, run: int) -> Any:
    """Return a run's sources, which must be there."""
    if setup.sources[run] is None:
        raise ValueError('This method transfers from sources. Pass some, or use method="ddqn".')
    return setup.sources[run]


def new_network(
    spaces: Spaces, hidden: tuple[int, ...] | None, grid: int | None = None, *, scale_inputs: bool = True
) -> MLP:
    """Build an architecture with one output for each action.

    Args:
        spaces: The environment's spaces.
        hidden: Widths of the hidden layers: empty for a linear function, None for two of 64.
        grid: Put this many radial features along each axis of a bounded observation.
        scale_inputs: Otherwise, map bounded observations to [-1, 1].
    """
    bounded = (spaces.high > spaces.low) & (np.maximum(-spaces.low, spaces.high) < 1e6)
    low, high = np.where(bounded, spaces.low, -1.0), np.where(bounded, spaces.high, 1.0)
    features = Features(spaces.inputs)
    if grid is not None:
        if not bounded.all():
            raise ValueError(
                f"grid needs finite bounds on every observation, got {spaces.observation_space}."
            )
        features = RadialGrid(spaces.inputs, tuple(low.tolist()), tuple(high.tolist()), grid)
    elif scale_inputs and spaces.inputs == spaces.size:  # One-hot inputs are best left sparse.
        centre, scale = (high + low) / 2, (high - low) / 2
        features = Standardised(spaces.inputs, tuple(centre.tolist()), tuple(scale.tolist()))
    hidden = (64, 64) if hidden is None else hidden
    return MLP(features, hidden, spaces.actions, bias=bool(hidden) or grid is None)


class QSettings(Settings):
    """Settings of every method that learns a Q-function.

    Attributes:
        replay_size: The agent's own transitions that are kept. A log's are kept besides, all of them.
    """

    replay_size: int = Field(50_000, ge=1, le=100_000_000)


class QValues(NamedTuple):
    """What an agent believes about action values. Each array has shape ``(..., actions)``.

    Attributes:
        mean: The expected value.
        std: Its standard deviation; zero for a method that keeps no posterior.
        p_best: The probability that the action is the best one.
    """

    mean: Array
    std: Array
    p_best: Array


class QLearner(TorchLearner):
    """Base of the learners that keep a replay, and may hold a Q-function."""

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        for sources in setup.sources:
            if sources is not None:
                setup.spaces.require_match(sources.spaces, "the sources")
        self.replay = Replay(setup, settings.replay_size)

    @abstractmethod
    def values(self, obs: Tensor) -> Tensor:
        """Give the values ``(runs, n, actions)`` that greedy actions follow, for encoded `obs`."""

    @abstractmethod
    def deployed(self, run: int) -> Source:
        """Return a copy, on the CPU, of the policy that `greedy` follows in one run."""

    def value_sampler(self, count: int) -> Callable[[Array, Array | None], Tensor]:
        """Fix `count` draws of the Q-function, as a map from packed observations and actions.

        It gives ``(draws, runs, n)``, or with no actions a further axis of them all.
        The learner's own random streams are left as they were.
        """

        def values(obs: Array, actions: Array | None) -> Tensor:
            each = self.values(self.encode(obs)).unsqueeze(0)
            return each if actions is None else value_of(each, torch.as_tensor(actions, device=each.device))

        return values

    def encode(self, obs: Array) -> Tensor:
        """Turn packed observations into a network's inputs."""
        return to_device(self.setup.spaces.encode(obs), self.setup.device)

    def best(self, values: Tensor, allowed: Array | None) -> Array:
        """Return the allowed actions of highest value."""
        return self.setup.spaces.action_codec.choose(values.cpu().numpy(), allowed)

    @torch.no_grad()
    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        inputs = self.encode(obs)
        if obs.shape[1] <= ROWS_AT_ONCE:
            return self.best(self.values(inputs), allowed)
        return self.best(torch.cat([self.values(x) for x in inputs.split(ROWS_AT_ONCE, 1)], 1), allowed)

    @torch.no_grad()
    def q_values(self, obs: Array, draws: int, actions: Array | None = None) -> QValues:
        """Summarise draws of the values at packed `obs` ``(runs, n, size)``, as ``(runs, n, actions)``.

        Args:
            obs: The states.
            draws: How many.
            actions: Packed ones to compare in each state, ``(runs, n, actions, ...)``. By default all.
        """
        draws, count = whole(draws, "draws"), 1 if actions is None else actions.shape[2]
        sampler, summaries, rows = self.value_sampler(draws), [], max(16 * ROWS_AT_ONCE // draws // count, 1)
        for start in range(0, max(obs.shape[1], 1), rows):
            states = obs[:, start : start + rows]
            if actions is None:
                values = sampler(states, None)
            else:
                pairs = actions[:, start : start + rows].reshape(len(obs), -1, *actions.shape[3:])
                values = sampler(states.repeat(count, 1), pairs).unflatten(-1, (-1, count))
            values = values.double()  # Squares of large values overflow a float.
            best = (values == values.amax(-1, keepdim=True)).double()
            mean = values.mean(0)
            std = (values - mean).square().mean(0).sqrt()
            summaries.append(torch.stack([mean, std, (best / best.sum(-1, keepdim=True)).mean(0)]))
        return QValues(*torch.cat(summaries, dim=2).float().cpu().numpy())
