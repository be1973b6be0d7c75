"""What all learners of Q-functions share: a replay, greedy choice, and their beliefs about values."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pyro_vt.core.learner import NO_ACTION, BatchLearner, Setup
from pyro_vt.core.settings import Settings, whole
from pyro_vt.core.spaces import Array
from pyro_vt.core.threads import one_thread
from pyro_vt.learners.device import require_device
from pyro_vt.learners.replay import Replay
from pyro_vt.models import QFunction
from pyro_vt.sources.sources import Sources

ROWS_AT_ONCE = 2048
"""Observations evaluated together, which bounds the memory of a large query."""
MOST_FIT_UPDATES = 2_000
"""A log earns one update for each transition, up to this many."""
WORTH_THREADS = 50_000
"""Networks with fewer weights run on one thread. Waking others costs more than their small operations."""


def sources_of(setup: Setup, run: int) -> Sources:
    """Return a run's sources, which must be there."""
    if setup.sources[run] is None:
        raise ValueError('This method transfers from sources. Pass some, or use method="ddqn".')
    return setup.sources[run]


class QSettings(Settings):
    """Settings of every method that learns a Q-function.

    Attributes:
        replay_size: Transitions kept.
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


class QLearner(BatchLearner):
    """Base of the learners that hold a Q-function."""

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        require_device(setup.device)
        for sources in setup.sources:
            if sources is not None:
                setup.spaces.require_match(sources.spaces, "the sources")
        self.replay = Replay(setup, settings.replay_size)

    @abstractmethod
    def values(self, obs: Tensor) -> Tensor:
        """Give the values ``(runs, n, actions)`` that greedy actions follow, for encoded `obs`."""

    @abstractmethod
    def point_estimate(self, run: int) -> tuple[QFunction, Tensor]:
        """Return an architecture and weights that compute one run's `values`."""

    @cached_property
    def network_size(self) -> int:
        """The number of weights of the largest network that a step evaluates."""
        return max((source.q.size for sources in self.setup.sources for source in sources or ()), default=0)

    def threads(self) -> AbstractContextManager[None]:
        return one_thread() if self.network_size < WORTH_THREADS else nullcontext()

    def value_sampler(self, count: int) -> Callable[[Tensor], Tensor]:
        """Fix `count` draws of the Q-function, as a map from observations to ``(draws, runs, n, actions)``.

        The learner's own random streams are left as they were.
        """
        return lambda obs: self.values(obs).unsqueeze(0)

    def encode(self, obs: Array) -> Tensor:
        """Turn packed observations into a network's inputs."""
        return torch.as_tensor(self.setup.spaces.encode(obs), device=self.setup.device)

    @staticmethod
    def best(values: Tensor, allowed: Array | None) -> Array:
        """Return the position of the largest allowed value along the last axis, or `NO_ACTION`."""
        scores = values.cpu().numpy()
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        return np.where(np.isfinite(scores.max(-1)), scores.argmax(-1), NO_ACTION)

    @torch.no_grad()
    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        inputs = self.encode(obs)
        with self.threads():
            if obs.shape[1] <= ROWS_AT_ONCE:
                return self.best(self.values(inputs), allowed)
            return self.best(torch.cat([self.values(x) for x in inputs.split(ROWS_AT_ONCE, 1)], 1), allowed)

    @torch.no_grad()
    def q_values(self, obs: Array, draws: int) -> QValues:
        """Summarise `draws` draws of the values at packed `obs`; arrays are ``(runs, n, actions)``."""
        draws = whole(draws, "draws")
        sampler, summaries = self.value_sampler(draws), []
        for piece in self.encode(obs).split(max(16 * ROWS_AT_ONCE // draws, 1), dim=1):
            values = sampler(piece).double()  # Squares of large values overflow a float.
            best = (values == values.amax(-1, keepdim=True)).double()
            mean = values.mean(0)
            std = (values - mean).square().mean(0).sqrt()
            summaries.append(torch.stack([mean, std, (best / best.sum(-1, keepdim=True)).mean(0)]))
        return QValues(*torch.cat(summaries, dim=2).float().cpu().numpy())
