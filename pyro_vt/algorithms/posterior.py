"""What the variational methods share: a Pyro model, a guide, and one `SVI.step` for each update."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyro.infer import SVI
from torch import Tensor

from pyro_vt.algorithms.elbo import KLBoundELBO
from pyro_vt.algorithms.q_learner import MOST_FIT_UPDATES, QLearner
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.runtime import Scope, TorchStreams
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import Batch, GibbsModel


class PosteriorLearner(QLearner):
    """Base of the learners whose every update is one `SVI.step` on a `GibbsModel`.

    With one run, the model, the guide and their batches have no ``runs`` axis.
    """

    model: GibbsModel
    guide: Any
    optim: Any
    elbo: KLBoundELBO

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        self.scope = Scope()
        self.noise = TorchStreams(setup.seeds, "weights", setup.device)

    def shaped(self, value: Any) -> Any:
        """Drop the ``runs`` axis from a tensor or a `Batch` if there is only one run."""
        if self.setup.runs > 1:
            return value
        if isinstance(value, Tensor):
            return value[0]
        return value.map(lambda x: x[0])

    def sample_batch(self) -> Batch:
        """Draw the argument of the next `SVI.step`."""
        return self.shaped(self.replay.sample(self.settings.batch_size))

    def update(self, batch: Batch) -> None:
        """Take one `SVI.step`."""
        with self.scope(), torch.enable_grad():
            loss = self.svi.step(batch)
        if not math.isfinite(loss):
            warnings.warn(
                "An update overflowed and was left out. Rescale the rewards, or raise lam.", stacklevel=2
            )

    def fit(self, log: Steps) -> None:
        self.replay.extend(log)
        for _ in range(min(len(log.reward), MOST_FIT_UPDATES)):
            self.update(self.sample_batch())

    def _start_svi(self) -> None:
        self.svi = SVI(self.model, self.guide, self.optim, self.elbo)

    def sample_weights(self, count: int) -> Tensor:
        """Draw from the posterior without moving the learner's streams, shape ``(count, runs, size)``."""
        generators = TorchStreams(self.setup.seeds, "inspection", self.setup.device).generators
        return self.guide.sample(count, generators).view(count, self.setup.runs, -1)

    @abstractmethod
    def mean_weights(self) -> Tensor:
        """Return the weights that greedy actions follow, shape ``(runs, size)``."""

    @abstractmethod
    def trust(self) -> Array: ...

    def value_sampler(self, count: int) -> Callable[[Tensor], Tensor]:
        weights = self.sample_weights(count)
        return lambda obs: self.model.q(weights, obs)

    def values(self, obs: Tensor) -> Tensor:
        return self.model.q(self.mean_weights(), obs)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if any(isinstance(x, np.ndarray) and np.isnan(x).any() for x in state["guide"].values()):
            raise ValueError("its guide is not finite")

    @np.errstate(over="ignore", invalid="ignore")  # Terms that overflowed show as they are.
    def metrics(self) -> dict[str, Array]:
        terms = {name: term.cpu().numpy().reshape(-1) for name, term in self.elbo.terms.items()}
        return terms and {"elbo": sum(terms.values()) - 2 * terms["kl"], **terms}  # The KL counts against.
