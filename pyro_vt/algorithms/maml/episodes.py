"""Batches of whole episodes, and their advantages."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import signal
from torch import Tensor

from pyro_vt.core.spaces import Array
from pyro_vt.models import Features


class Episodes(NamedTuple):
    """Episodes padded to one length. Each array starts with ``(tasks, episodes, time)``.

    Attributes:
        obs: Encoded observations.
        action: Positions in the action space.
        reward: Zero after an episode's end.
        alive: False after an episode's end.
    """

    obs: Array
    action: Array
    reward: Array
    alive: Array

    @classmethod
    def empty(cls, shape: tuple[int, int, int], inputs: int) -> "Episodes":
        """Make episodes that are all padding."""
        obs = np.zeros((*shape, inputs), np.float32)
        return cls(obs, np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape, bool))


class Experience(NamedTuple):
    """What a policy gradient needs of episodes. Each tensor starts with ``(tasks, n)``.

    Attributes:
        features: The policy's inputs.
        action: Positions in the action space.
        advantage: Standardised within each task.
        weight: Sums to one within each task, and is zero on padding.
    """

    features: Tensor
    action: Tensor
    advantage: Tensor
    weight: Tensor

    @classmethod
    def of(
        cls, episodes: Episodes, features: Features, *, gamma: float, trace: float, device: str = "cpu"
    ) -> "Experience":
        """Estimate advantages, and join each task's episodes with as little padding as they allow."""
        tasks = len(episodes.alive)
        alive = episodes.alive.reshape(tasks, -1)
        counts = alive.sum(-1, keepdims=True)
        rows = np.arange(tasks)[:, None], np.argsort(~alive, axis=-1, kind="stable")[:, : counts.max()]
        weight = alive[rows] / counts
        advantage = advantages(episodes.reward, baseline(episodes, gamma), gamma=gamma, trace=trace)
        advantage = advantage.reshape(tasks, -1)[rows]
        advantage -= (weight * advantage).sum(-1, keepdims=True)
        advantage /= np.sqrt((weight * advantage**2).sum(-1, keepdims=True)) + 1e-8
        obs = torch.as_tensor(episodes.obs.reshape(*alive.shape, -1)[rows], device=device)
        action = torch.as_tensor(episodes.action.reshape(tasks, -1)[rows], device=device)
        return cls(features(obs), action, obs.new_tensor(advantage), obs.new_tensor(weight))


def advantages(reward: Array, value: Array, *, gamma: float, trace: float) -> Array:
    """Compute generalised advantage estimates (Schulman et al., 2016) along the last axis.

    Args:
        reward: Zero after an episode's end.
        value: The baseline's estimates, likewise.
        gamma: The discount.
        trace: Their lambda: 0 gives one-step errors, 1 the return less the baseline.
    """
    errors = reward - value
    errors[..., :-1] += gamma * value[..., 1:]
    return _discounted_sums(errors, gamma * trace)


def baseline(episodes: Episodes, gamma: float) -> Array:
    """Fit each task's returns by ridge regression on observations, their squares and a cubic in time."""
    returns, values = _discounted_sums(episodes.reward, gamma), np.zeros(episodes.reward.shape)
    for task in np.flatnonzero(episodes.reward.any((1, 2))):
        alive = episodes.alive[task]
        obs, time = episodes.obs[task][alive].astype(float), alive.nonzero()[1][:, None] / 100
        design = np.hstack([obs, obs**2, time ** np.arange(4)])
        gram = design.T @ design
        ridge = np.diag(1e-8 * gram.diagonal() + 1e-5)
        values[task][alive] = design @ np.linalg.solve(gram + ridge, returns[task][alive] @ design)
    return values


def _discounted_sums(x: Array, discount: float) -> Array:
    return signal.lfilter([1.0], [1.0, -discount], x[..., ::-1])[..., ::-1]
