"""The Gibbs posterior over a Q-function's weights, as an ordinary Pyro model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution

from .backprop import has_closed_form, mellow_td_gradient
from .bellman import Batch, Criterion, mellow_td_error
from .qfunctions import QFunction

_FIRST_ORDER = ContextVar("first_order", default=False)


@contextmanager
def first_order() -> Iterator[None]:
    """Let a `GibbsModel` called here use closed-form gradients, which cannot be differentiated again."""
    token = _FIRST_ORDER.set(True)
    try:
        yield
    finally:
        _FIRST_ORDER.reset(token)


@dataclass(eq=False)
class GibbsModel:
    """``weights ~ prior``, tilted by ``exp(-(N / lam) * mean squared mellow TD error)``.

    This is equation 1 of Tirinzoni et al. (2018). A batch with a ``runs`` axis puts the sites
    ``"weights"`` and ``"td"`` in a plate of that name. Under `pyro.infer.Predictive` there is also ``"q"``,
    the values of every action at the batch's observations.

    Attributes:
        q: The architecture.
        prior: A distribution over weights, or Pyro code that takes nothing and returns weights.
        gamma: The discount.
        lam: Lambda. Smaller trusts the data more.
        kappa: Sharpness of the mellowmax.
        psi: Share of the gradient that flows through the TD target.
        criterion: ``"average"`` replaces discounting by the average-reward TD error.
        split_batch: Give each weight draw its own share of the batch. The expectation is the same,
            and the cost falls by the number of draws.
    """

    q: QFunction
    prior: Distribution | Callable[[], Tensor]
    gamma: float
    lam: float
    kappa: float = 100.0
    psi: float = 0.5
    criterion: Criterion = "discounted"
    split_batch: bool = False

    def __call__(self, batch: Batch) -> Tensor:
        """Sample and score weights, shape ``(*draws, *runs, size)``."""
        runs = self.runs_of(batch)
        with pyro.plate("runs", runs[0], dim=-1) if runs else nullcontext():
            weights = (
                pyro.sample("weights", self.prior) if isinstance(self.prior, Distribution) else self.prior()
            )
            self.score(weights, batch)
        return weights

    def runs_of(self, batch: Batch) -> torch.Size:
        """Return ``(runs,)``, or ``()`` where there is no plate of runs."""
        return batch.reward.shape[:-1]

    def score(self, weights: Tensor, batch: Batch) -> None:
        """Add the factors that the data contribute."""
        if pyro.poutine.get_mask() is False:  # As under `Predictive`. Training would only pay for it.
            pyro.deterministic("q", self.q(weights, batch.obs), event_dim=2)
        draws = weights.shape[: weights.dim() - batch.reward.dim()]
        if self.split_batch and 1 < math.prod(draws) <= batch.reward.shape[-1] // 2:
            batch = batch.shared_among(draws)
        scale = -batch.total / self.lam / batch.reward.shape[-1]
        if _FIRST_ORDER.get() and self._has_closed_form(weights, batch):
            pyro.factor("td", _SumOfSquares.apply(weights, self, batch, scale))
        else:
            pyro.factor("td", self.td_error(weights, batch).square().sum(-1) * scale)

    def _has_closed_form(self, weights: Tensor, batch: Batch) -> bool:
        """Say whether the error is the plain one, and only the weights need its gradient."""
        others = (*batch, self.gamma, self.lam, self.kappa)
        return (
            has_closed_form(self.q)
            and getattr(self.td_error, "__func__", None) is GibbsModel.td_error
            and weights.requires_grad
            and weights.shape[:-1][weights.dim() - batch.reward.dim() :] == batch.reward.shape[:-1]
            and not any(getattr(x, "requires_grad", False) for x in others)
        )

    def td_error(self, weights: Tensor, batch: Batch) -> Tensor:
        """Compute each transition's error under each draw, shape ``(*draws, *runs, n)``."""
        return mellow_td_error(
            self.q, weights, batch, gamma=self.gamma, kappa=self.kappa, psi=self.psi, criterion=self.criterion
        )


class _SumOfSquares(torch.autograd.Function):
    """`scale` times the summed squared TD errors. The gradient is taken at once, while all is in cache."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, model: GibbsModel, batch: Batch, scale: float) -> Tensor:
        assert has_closed_form(model.q)
        axes, groups = batch.reward.dim() - 1, math.prod(batch.reward.shape[:-1])
        with torch.inference_mode():
            if axes != 1:
                batch = batch.map(lambda x: x.reshape(groups, *x.shape[axes:]))
            error, gradient = mellow_td_gradient(
                model.q,
                weights.reshape(-1, groups, model.q.size).transpose(0, 1),
                batch,
                gamma=model.gamma,
                kappa=model.kappa,
                psi=model.psi,
                criterion=model.criterion,
            )
            ctx.gradient, ctx.scale = gradient.transpose(0, 1).view(weights.shape), 2 * scale
            squares = error.square_().sum(-1).T.reshape(weights.shape[:-1])
        return squares * scale

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.gradient * (slopes[0] * ctx.scale).unsqueeze(-1), None, None, None
