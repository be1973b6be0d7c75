"""Adam for one tensor, without the start-up and per-step overhead of `torch.optim`."""

import torch
from torch import Tensor

from pyro_vt.core.storage import State

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
LARGEST_WEIGHT = 1e9
"""Keeps the outputs of a diverging network finite."""


class Adam:
    """Adam (Kingma & Ba, 2015) with Torch's defaults. A gradient that is not finite counts as zero."""

    def __init__(self, parameter: Tensor, lr: float) -> None:
        self.parameter, self.lr = parameter, lr
        self.steps = 0
        self.mean, self.mean_square = torch.zeros_like(parameter), torch.zeros_like(parameter)

    def step(self, gradient: Tensor) -> None:
        """Move the parameter against `gradient`, which is overwritten."""
        self.steps += 1
        gradient = gradient.detach().nan_to_num_(0.0, 0.0, 0.0).clamp_(-1e18, 1e18)
        self.mean.lerp_(gradient, 1 - BETA1)
        self.mean_square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        root = (1 - BETA2**self.steps) ** 0.5
        # Torch's own square root is several times slower on a CPU, above all at zero.
        denominator = self.mean_square.rsqrt().reciprocal_().add_(EPSILON * root)
        self.parameter.detach().addcdiv_(
            self.mean, denominator, value=-self.lr * root / (1 - BETA1**self.steps)
        )
        if self.lr > 1:  # Smaller steps never get that far.
            self.parameter.detach().clamp_(-LARGEST_WEIGHT, LARGEST_WEIGHT)

    def state_dict(self) -> State:
        """Return the moments and the count of steps."""
        return {"steps": self.steps, "mean": self.mean, "mean_square": self.mean_square}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.steps = state["steps"]
        self.mean.copy_(torch.as_tensor(state["mean"]))
        self.mean_square.copy_(torch.as_tensor(state["mean_square"]))
