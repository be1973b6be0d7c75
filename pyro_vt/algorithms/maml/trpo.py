"""MAML's outer step: trust-region policy optimisation (Schulman et al., 2015) through the inner step."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_vt.algorithms.maml.episodes import Experience
from pyro_vt.algorithms.maml.policy import Policy, of_actions

CG_ROUNDS = 10
DAMPING = 1e-3
FISHER_STRIDE = 7
"""The Fisher matrix is estimated on one transition in so many."""
BACKTRACKS, SHRINK = 12, 0.7


class MetaObjective:
    """How well policies do after adapting, as a function of the weights that they all start from.

    Args:
        policy: The policy.
        weights: The shared weights, shape ``(size,)``, that gathered `before`.
        before: What each task adapts on.
        after: What the adapted policies gathered.
    """

    def __init__(self, policy: Policy, weights: Tensor, before: Experience, after: Experience) -> None:
        self.policy, self.before, self.after = policy, before, after
        self.adapted = self._adapt(weights.detach())
        self.old = policy.log_probs(self.adapted, after.features)

    def _adapt(self, weights: Tensor) -> Tensor:
        return self.policy.adapted(weights.expand(len(self.before.action), -1), self.before)

    def __call__(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the importance-weighted advantage and the KL divergence from the adapted policies."""
        after = self.after
        new = self.policy.log_probs(self._adapt(weights), after.features)
        ratio = of_actions(new - self.old, after.action).exp()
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
    direction = conjugate_gradient(fisher, gradient)
    step = direction * (2 * max_kl / direction.dot(fisher(direction))).sqrt()
    for backtrack in range(BACKTRACKS):
        candidate = weights + SHRINK**backtrack * step
        new_gain, divergence = objective(candidate)
        if new_gain > gain and divergence <= max_kl:
            return candidate
    return weights


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor) -> Tensor:
    """Solve ``product(x) = target`` approximately, for a positive definite `product`."""
    x, residual, direction = torch.zeros_like(target), target, target
    for _ in range(CG_ROUNDS):
        norm = residual.dot(residual)
        if norm <= 1e-12 * target.dot(target):
            break
        image = product(direction)
        length = norm / direction.dot(image)
        x, residual = x + length * direction, residual - length * image
        direction = residual + residual.dot(residual) / norm * direction
    return x


def _divergence(old: Tensor, new: Tensor, weight: Tensor) -> Tensor:
    return (weight * (old.exp() * (old - new)).sum(-2)).sum(-1).mean()
