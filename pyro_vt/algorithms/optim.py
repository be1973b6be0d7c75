"""Optimisers: Adam for one tensor, and the two that `pyro.infer.SVI` is given."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_vt.core.storage import State
from pyro_vt.guides import GaussianGuide, Triangle, bounded

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
LARGEST_WEIGHT = 1e9
"""Keeps the outputs of a diverging network finite."""
LARGEST_RATE = 0.25
"""In the prior's units the KL term has curvature 2, so a step of this size never overshoots it."""
WIDEST, CHECK_EVERY = 10.0, 8
"""Data do not widen a belief, so a guide this many times wider than it began is diverging."""


class Adam:
    """Adam (Kingma & Ba, 2015) for one tensor, without the start-up and per-step cost of `torch.optim`.

    A gradient that is not finite counts as zero.
    """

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


class ScaledAdam(PyroOptim):
    """Adam on a fixed list of unconstrained parameters, whose state is kept by position rather than by name.

    Attributes:
        loss_scale: Steps follow the loss times this. At lambda / N, as in the paper's equation 2, the
            gradients stay level while the data grow.
    """

    def __init__(self, parameters: Iterable[Tensor], *, lr: float) -> None:
        super().__init__(Adam, {"lr": lr})
        self.adams = {parameter: Adam(parameter, lr) for parameter in parameters}
        self.loss_scale = 1.0

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        for parameter in params:
            if parameter.grad is None:
                continue
            if parameter not in self.adams:
                raise ValueError("A guide, prior or model must create all its parameters on its first call.")
            self.adams[parameter].step(parameter.grad.mul_(self.loss_scale))
            parameter.grad = None

    def get_state(self) -> State:
        return {"each": [adam.state_dict() for adam in self.adams.values()]}

    def set_state(self, state_dict: State) -> None:
        for adam, state in zip(self.adams.values(), state_dict["each"], strict=True):
            adam.load_state_dict(state)


class AdamSGD(ScaledAdam):
    """The paper's optimiser: Adam on a Gaussian guide's means, and plain steps on its covariance's factor.

    A Cholesky factor is stepped in place, its gradient never formed. Where the factor's steps are too
    large for the data and it diverges, it is scaled back to its first width, and its step size falls tenfold.

    Args:
        guide: The guide, already set up.
        lr: Adam's step size.
        factor_lr: The step size on the factor, in the weights' own units.
        min_scale: Floor of the factor's diagonal, in the same units.
    """

    def __init__(self, guide: GaussianGuide, *, lr: float, factor_lr: float, min_scale: float) -> None:
        super().__init__([guide.loc], lr=lr)
        self.guide, self.adam = guide, self.adams[guide.loc]
        self._rate = factor_lr / guide.unit.square()
        self._floor = (min_scale / guide.unit).clamp(max=1)
        self._first_width = self._width()

    def _width(self) -> Tensor:
        return torch.linalg.vector_norm(self.guide.marginals()[2], dim=-1).view(-1, 1)

    @torch.inference_mode()
    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        guide, scale = self.guide, self.loss_scale
        if set(map(id, params)) != set(map(id, guide.own_parameters.values())):
            raise ValueError(
                "AdamSGD updates its own guide and nothing else. Use an optimiser from pyro.optim."
            )
        super().__call__([guide.loc])
        factors = [parameter for parameter in guide.own_parameters.values() if parameter is not guide.loc]
        rate = (self._rate * scale).clamp_(max=LARGEST_RATE)
        for factor in factors:
            _descend(factor, rate)
        if self.adam.steps % CHECK_EVERY == 0:
            growth = self._width() / self._first_width
            for factor in factors:
                _rescale(factor, torch.where(growth > WIDEST, 1 / growth, 1.0))
            self._rate.mul_(torch.where(growth > WIDEST, 0.1, 1.0))
        guide.diagonal.clamp_(min=self._floor)

    def get_state(self) -> State:
        return self.adam.state_dict() | {"rate": self._rate}

    def set_state(self, state_dict: State) -> None:
        self.adam.load_state_dict(state_dict)
        self._rate.copy_(torch.as_tensor(state_dict["rate"]))


def _descend(factor: Tensor, rate: Tensor) -> None:
    """Step against the gradient, and clear it. `rate` broadcasts with ``(gaussians, size)``."""
    if isinstance(factor, Triangle):
        factor.descend(rate)
    elif factor.grad is not None:
        factor.sub_(bounded(factor.grad * (rate if factor.dim() == 2 else rate.unsqueeze(1))))
        factor.grad = None


def _rescale(factor: Tensor, by: Tensor) -> None:
    """Multiply each Gaussian's share of `factor` by its entry of `by`, ``(gaussians, 1)``."""
    if isinstance(factor, Triangle):
        factor.rescale(by)
    else:
        factor.view(len(by), -1).mul_(by)
