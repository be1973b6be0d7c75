"""Finite MDPs, on which Bellman operators and their fixed points can be computed exactly."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pyro_vt.models import mellowmax

Array = NDArray[np.float64]


def state_values(q: ArrayLike, kappa: float = math.inf) -> Array:
    """Reduce ``(..., actions)`` to ``(...)`` by the mellowmax, or by the maximum at infinite `kappa`."""
    values = np.array(q, dtype=np.float64)
    return values.max(-1) if kappa == math.inf else mellowmax(torch.from_numpy(values), kappa=kappa).numpy()


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """A discounted Markov decision process given by its tables.

    Attributes:
        transitions: The next state's probabilities, shape ``(states, actions, states)``.
        rewards: Shape ``(states, actions)``.
        gamma: The discount, in ``[0, 1)``.
    """

    transitions: Array
    rewards: Array
    gamma: float

    def __post_init__(self) -> None:
        for name in ("transitions", "rewards"):
            object.__setattr__(self, name, np.array(getattr(self, name), dtype=np.float64))
        shape = self.rewards.shape
        if len(shape) != 2 or 0 in shape or self.transitions.shape != (*shape, shape[0]):
            raise ValueError(
                "transitions must have shape (states, actions, states) and rewards (states, actions), "
                f"got {self.transitions.shape} and {shape}"
            )
        if (self.transitions < 0).any() or not np.allclose(self.transitions.sum(-1), 1, rtol=0, atol=1e-6):
            raise ValueError("transitions must be probabilities that sum to 1 over the last axis")
        if not np.isfinite(self.rewards).all():
            raise ValueError("rewards must be finite")
        if not 0 <= self.gamma < 1:
            raise ValueError(f"gamma must be at least 0 and below 1, got {self.gamma}")

    @classmethod
    def random(
        cls, states: int, actions: int, *, gamma: float, branching: int, rng: np.random.Generator
    ) -> "FiniteMDP":
        """Draw an MDP with rewards uniform in ``(-1, 1)``, where each action has `branching` outcomes."""
        if not 1 <= branching <= states:
            raise ValueError(f"branching must be from 1 to the number of states, {states}, got {branching}")
        transitions = np.zeros((states, actions, states))
        transitions[..., :branching] = rng.dirichlet(np.ones(branching), (states, actions))
        return cls(rng.permuted(transitions, axis=-1), rng.uniform(-1, 1, (states, actions)), gamma)

    def backup(self, q: ArrayLike, kappa: float = math.inf) -> Array:
        """Apply the mellow Bellman operator, or the optimal one, to ``(..., states, actions)``."""
        return self.rewards + self.gamma * np.inner(state_values(q, kappa), self.transitions)

    def fixed_point(self, kappa: float = math.inf) -> Array:
        """Find the operator's fixed point by value iteration, shape ``(states, actions)``.

        The error is below ``1e-13`` times the bound on values, ``max|reward| / (1 - gamma)``.
        """
        q = self.rewards.copy()
        for _ in range(math.ceil(math.log(1e-13, self.gamma)) if self.gamma else 0):
            q = self.backup(q, kappa)
        return q
