"""Policy gradient in many tasks at once, and TRPO (Schulman et al., 2015) through one such step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import signal
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from pyro_vt.core.actions import NO_ACTION
from pyro_vt.core.spaces import Array
from pyro_vt.models import MLP, Features
from pyro_vt.models.bellman import value_of

CG_ROUNDS = 10
DAMPING = 1e-3
FISHER_STRIDE = 7
"""The Fisher matrix is estimated on one transition in so many."""
BACKTRACKS, SHRINK = 12, 0.7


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
    def empty(cls, shape: tuple[int, int, int], inputs: int) -> Episodes:
        """Make episodes that are all padding."""
        obs = np.zeros((*shape, inputs), np.float32)
        return cls(obs, np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape, bool))


class Samples(NamedTuple):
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
    ) -> Samples:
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


@dataclass(frozen=True)
class Policy:
    """A network whose outputs are the logits of actions. Weights have shape ``(tasks, size)``.

    Attributes:
        network: The architecture.
        lr: The size of the inner step.
    """

    network: MLP
    lr: float

    def sample(self, weights: Tensor, obs: Array, uniform: Array) -> Array:
        """Draw actions ``(tasks, n)`` for encoded `obs` ``(tasks, n, inputs)``, given as many uniforms."""
        logits = self.network(weights, torch.as_tensor(obs, device=weights.device))
        cumulative = logits.softmax(-1).cpu().numpy().cumsum(-1)
        chosen = np.sum(cumulative[..., :-1] <= uniform[..., None], axis=-1)
        return np.where(np.isfinite(cumulative[..., -1]), chosen, NO_ACTION)

    def log_probs(self, weights: Tensor, features: Tensor) -> Tensor:
        """Give every action's log probability, shape ``(tasks, actions, n)``."""
        layers = replace(self.network, features=Features(features.shape[-1]))
        return layers(weights, features).mT.log_softmax(-2)

    def adapted(self, weights: Tensor, samples: Samples) -> Tensor:
        """Take one step of policy gradient in each task, differentiably if `weights` need a gradient."""
        with torch.enable_grad():
            start = weights if weights.requires_grad else weights.detach().requires_grad_()
            taken = value_of(self.log_probs(start, samples.features).mT, samples.action)
            objective = (samples.weight * samples.advantage * taken).sum()
            (gradient,) = torch.autograd.grad(objective, start, create_graph=weights.requires_grad)
        return weights + self.lr * gradient


class MetaObjective:
    """How well policies do after adapting, as a function of the weights that they all start from.

    Args:
        policy: The policy.
        weights: The shared weights, shape ``(size,)``, that gathered `before`.
        before: What each task adapts on.
        after: What the adapted policies gathered.
    """

    def __init__(self, policy: Policy, weights: Tensor, before: Samples, after: Samples) -> None:
        self.policy, self.before, self.after = policy, before, after
        self.adapted = self._adapt(weights.detach())
        self.old = policy.log_probs(self.adapted, after.features)

    def _adapt(self, weights: Tensor) -> Tensor:
        return self.policy.adapted(weights.expand(len(self.before.action), -1), self.before)

    def __call__(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the importance-weighted advantage and the KL divergence from the adapted policies."""
        after = self.after
        new = self.policy.log_probs(self._adapt(weights), after.features)
        ratio = value_of((new - self.old).mT, after.action).exp()
        gain = (after.weight * after.advantage * ratio).sum(-1).mean()
        return gain, _divergence(self.old, new, after.weight)

    def fisher(self) -> Callable[[Tensor], Tensor]:
        """Return the product with the adapted policies' mean Fisher matrix, damped.

        It leaves out the inner step's curvature. That bends the search direction a little, and
        nothing else: the gradient and the constraint go through the inner step in full.
        """
        features, weight = (x[:, ::FISHER_STRIDE] for x in (self.after.features, self.after.weight))
        shift = torch.zeros_like(self.adapted[0], requires_grad=True)
        new = self.policy.log_probs(self.adapted + shift, features.contiguous())
        divergence = _divergence(new.detach(), new, weight / weight.sum(-1, keepdim=True))
        (slope,) = torch.autograd.grad(divergence, shift, create_graph=True)
        return lambda x: torch.autograd.grad(slope, shift, x, retain_graph=True)[0] + DAMPING * x


@torch.enable_grad()
def trust_region_step(objective: MetaObjective, weights: Tensor, max_kl: float) -> Tensor:
    """Return weights that raise the objective within `max_kl`, or the same ones if none are found."""
    start = weights.detach().requires_grad_()
    gain, _ = objective(start)
    (gradient,) = torch.autograd.grad(gain, start)
    fisher = objective.fisher()
    product = LinearOperator(
        2 * weights.shape, lambda x: fisher(weights.new_tensor(x)).numpy(force=True), dtype=float
    )
    solution, _ = cg(product, gradient.double().numpy(force=True), maxiter=CG_ROUNDS, atol=0)
    direction = weights.new_tensor(solution)
    step = direction * (2 * max_kl / direction.dot(fisher(direction))).sqrt()
    for backtrack in range(BACKTRACKS):
        candidate = weights + SHRINK**backtrack * step
        new_gain, divergence = objective(candidate)
        if new_gain > gain and divergence <= max_kl:
            return candidate
    return weights


def _divergence(old: Tensor, new: Tensor, weight: Tensor) -> Tensor:
    return (weight * (old.exp() * (old - new)).sum(-2)).sum(-1).mean()
