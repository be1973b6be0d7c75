"""The Gibbs posterior over a Q-function's weights, as an ordinary Pyro model."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution

from .bellman import Batch, less_gain, mellow_td_error
from .qfunctions import QFunction


@dataclass(eq=False)
class GibbsModel:
    """``weights ~ prior``, tilted by ``exp(-(N / lam) * mean squared mellow TD error)``.

    This is equation 1 of Tirinzoni et al. (2018). A batch with a ``runs`` axis puts the sites
    ``"weights"`` and ``"td"`` in a plate of that name.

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
    criterion: Literal["discounted", "average"] = "discounted"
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
        draws = weights.shape[: weights.dim() - batch.reward.dim()]
        if self.split_batch and 1 < math.prod(draws) <= batch.reward.shape[-1] // 2:
            batch = batch.shared_among(draws)
        error = self.td_error(weights, batch)
        pyro.factor("td", error.square().sum(-1) * (-batch.total / self.lam / error.shape[-1]))

    def td_error(self, weights: Tensor, batch: Batch) -> Tensor:
        """Compute each transition's error under each draw, shape ``(*draws, *runs, n)``."""
        gamma = 1.0 if self.criterion == "average" else self.gamma
        error = mellow_td_error(self.q, weights, batch, gamma=gamma, kappa=self.kappa, psi=self.psi)
        return less_gain(error, batch.duration) if self.criterion == "average" else error
