"""The paper's optimiser: Adam on a guide's means, plain gradient steps on its covariance's factor."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_vt.algorithms.adam import Adam
from pyro_vt.core.storage import State
from pyro_vt.guides import GaussianGuide, Triangle, bounded

LARGEST_RATE = 0.25
"""In the prior's units the KL term has curvature 2, so a step of this size never overshoots it."""
WIDEST, CHECK_EVERY = 10.0, 8
"""Data do not widen a belief, so a guide this many times wider than it began is diverging."""


class AdamSGD(PyroOptim):
    """Updates one Gaussian guide. A Cholesky factor is stepped in place, its gradient never formed.

    Where the factor's steps are too large for the data and it diverges, it is scaled back to its first
    width, and its step size falls tenfold.

    Args:
        guide: The guide, already set up.
        loss_scale: Returns lambda / N. Step sizes refer to the loss times this (the paper's equation 2).
        lr: Adam's step size.
        factor_lr: The step size on the factor, in the weights' own units.
        min_scale: Floor of the factor's diagonal, in the same units.
    """

    def __init__(
        self,
        guide: GaussianGuide,
        loss_scale: Callable[[], float],
        *,
        lr: float,
        factor_lr: float,
        min_scale: float,
    ) -> None:
        super().__init__(torch.optim.SGD, {})
        self.guide, self.loss_scale = guide, loss_scale
        self.adam = Adam(guide.loc, lr)
        self._rate = factor_lr / guide.unit.square()
        self._floor = (min_scale / guide.unit).clamp(max=1)
        self._first_width = self._width()

    def _width(self) -> Tensor:
        return torch.linalg.vector_norm(self.guide.marginals()[2], dim=-1).view(-1, 1)

    @torch.inference_mode()
    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        guide, scale = self.guide, self.loss_scale()
        if set(map(id, params)) != set(map(id, guide.own_parameters.values())):
            raise ValueError(
                "AdamSGD updates its own guide and nothing else. Use an optimiser from pyro.optim."
            )
        if guide.loc.grad is not None:
            self.adam.step(guide.loc.grad.mul_(scale))
            guide.loc.grad = None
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
