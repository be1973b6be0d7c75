"""Softmax policies over flat weights, and MAML's inner step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_vt.algorithms.maml.episodes import Experience
from pyro_vt.core.actions import NO_ACTION
from pyro_vt.core.spaces import Array
from pyro_vt.models import MLP, Features


@dataclass(frozen=True)
class Policy:
    """A network whose outputs are the logits of actions. Weights have shape ``(tasks, size)``.

    Attributes:
        network: The architecture.
        lr: The size of the inner step.
    """

    network: MLP
    lr: float

    @cached_property
    def _after_features(self) -> MLP:
        return MLP(Features(self.network.features.size), self.network.hidden, self.network.actions)

    def sample(self, weights: Tensor, obs: Array, uniform: Array) -> Array:
        """Draw actions ``(tasks, n)`` for encoded `obs` ``(tasks, n, inputs)``, given as many uniforms."""
        logits = self.network(weights, torch.as_tensor(obs, device=weights.device))
        cumulative = logits.softmax(-1).cpu().numpy().cumsum(-1)
        chosen = np.sum(cumulative[..., :-1] <= uniform[..., None], axis=-1)
        return np.where(np.isfinite(cumulative[..., -1]), chosen, NO_ACTION)

    def log_probs(self, weights: Tensor, features: Tensor) -> Tensor:
        """Give every action's log probability, shape ``(tasks, actions, n)``."""
        return self._after_features(weights, features).mT.log_softmax(-2)

    def adapted(self, weights: Tensor, experience: Experience) -> Tensor:
        """Take one step of policy gradient in each task, differentiably if `weights` need a gradient."""
        with torch.enable_grad():
            start = weights if weights.requires_grad else weights.detach().requires_grad_()
            taken = of_actions(self.log_probs(start, experience.features), experience.action)
            objective = (experience.weight * experience.advantage * taken).sum()
            (gradient,) = torch.autograd.grad(objective, start, create_graph=weights.requires_grad)
        return weights + self.lr * gradient


def of_actions(log_probs: Tensor, action: Tensor) -> Tensor:
    """Pick from ``(tasks, actions, n)`` the entries ``(tasks, n)`` of the actions taken."""
    return log_probs.gather(-2, action.unsqueeze(-2)).squeeze(-2)
