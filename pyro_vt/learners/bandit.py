"""``bandit``: choose a source by its returns, and fine-tune the one in use."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.learners.base import sources_of
from pyro_vt.learners.rivals import RivalSettings
from pyro_vt.learners.td import TDLearner
from pyro_vt.models import QFunction

LONGEST_WINDOW = 1_000
RECENCY = 0.25
"""The least weight of the latest trial in a source's mean return, since fine-tuning changes the source."""


class BanditSettings(RivalSettings):
    """Settings of ``bandit``.

    Attributes:
        window: Steps after which a trial ends even if its episode does not. By default twice the
            discount's horizon, ``2 / (1 - gamma)``, and at most 1,000.
        optimism: The bonus of a source tried once, in standard deviations of all trials' returns.
        keep: Pass over untried sources while the one in use earns what it predicts for itself, less
            this share. By default every source is tried.
        commit: Steps after which the best source so far is kept for good. By default never.
    """

    window: int | None = Field(None, ge=1)
    optimism: float = Field(0.5, ge=0)
    keep: float | None = Field(None, ge=0)
    commit: int | None = Field(None, ge=0)


@dataclass(frozen=True)
class _Padded(QFunction):
    """An architecture that ignores the end of a longer weight vector."""

    inner: QFunction
    length: int

    @property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        return {"weights": (self.length,)}

    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        return self.inner(weights[..., : self.inner.size], obs)


class BanditLearner(TDLearner):
    """Tries the sources for an episode or a window each, then follows their upper confidence bounds.

    Only the source in use is fine-tuned, on the transitions of all of them.

    Attributes:
        arm: The position of each run's source in use.
        settled: Whether the run has committed to it.
        bank: The other sources' weights as they were left, shape ``(runs, sources, size)``.
        trials: Finished trials, shape ``(runs, sources)``.
        returns: Their mean discounted return, likewise.
        current: Steps, discounted return and predicted value of the trial in progress, ``(3, runs)``.
        moments: Count, mean and summed squared deviation of all trials' returns, ``(3, runs)``.
    """

    settings_type = BanditSettings
    parts = (*TDLearner.parts, "arm", "settled", "bank", "trials", "returns", "current", "moments")
    settings: BanditSettings

    def __init__(self, setup: Setup, settings: BanditSettings) -> None:
        super().__init__(setup, settings)
        self.order = np.stack([_order(setup, run) for run in range(setup.runs)])
        self.arm = self.order[:, 0].copy()
        self.settled = np.zeros(setup.runs, bool)
        self.bank = torch.stack(
            [torch.stack([_padded(x.weights, self.q.size) for x in sources]) for sources in setup.sources]
        ).to(setup.device)
        self.trials, self.returns = np.zeros((2, *self.order.shape))
        self.current, self.moments = np.zeros((2, 3, setup.runs))
        self.window = settings.window or round(2 / max(1 - setup.gamma, 2 / LONGEST_WINDOW))

    @staticmethod
    def starting_point(setup: Setup, settings: Any, run: int) -> tuple[QFunction, Tensor]:
        sources = sources_of(setup, run)
        first, size = sources[_order(setup, run)[0]], max(source.q.size for source in sources)
        return _Padded(first.q, size), _padded(first.weights, size)

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        each = [sources_of(setup, run) for run in range(setup.runs)]
        return len({(source.q, len(sources)) for sources in each for source in sources}) == 1

    def observe(self, steps: Steps) -> None:
        length, earned, predicted = self.current
        if self.settings.keep is not None and not length.all():
            values = self.acting_values(steps.obs).max(-1)
            np.copyto(predicted, values, where=length == 0)
        earned += self.setup.gamma**length * steps.reward
        length += 1
        super().observe(steps)
        for run in np.flatnonzero(steps.terminated | steps.truncated | (length >= self.window)).tolist():
            self._credit(run, earned[run])
            self._switch(run, self._choose(run, predicted[run]))
            self.current[:, run] = 0

    def interrupt(self, run: int) -> None:
        self.current[:, run] = 0  # A trial that was cut short says nothing about its source.

    def _credit(self, run: int, earned: float) -> None:
        place = run, self.arm[run]
        self.trials[place] += 1
        self.returns[place] += (earned - self.returns[place]) * max(1 / self.trials[place], RECENCY)
        count, mean, _ = self.moments[:, run]
        self.moments[:, run] += 1, (earned - mean) / (count + 1), (earned - mean) ** 2 * count / (count + 1)

    def _choose(self, run: int, predicted: float) -> int:
        settings, arm, order = self.settings, self.arm[run], self.order[run]
        trials, returns = self.trials[run], self.returns[run]
        if settings.commit is not None and self.replay.total - self.logged >= settings.commit:
            best, self.settled[run] = self._best(run), True
            return best
        if not trials.all():
            shortfall = predicted - returns[arm]
            satisfied = settings.keep is not None and shortfall <= settings.keep * abs(predicted)
            return arm if satisfied else order[trials[order].argmin()]
        count, _, squares = self.moments[:, run]
        bounds = returns + settings.optimism * np.sqrt(squares / count / trials)
        # Where nothing has paid yet, the sources take turns.
        return order[np.lexsort((trials[order], -bounds[order]))[0]]

    def _switch(self, run: int, arm: int) -> None:
        if arm == self.arm[run]:
            return
        self.bank[run, self.arm[run]] = self.weights.data[run]
        self.arm[run] = arm
        self.weights.data[run] = self.frozen[run] = self.bank[run, arm]
        # Adam's moments describe other weights. Their mean is a safe floor for the next steps' divisor.
        self.adam.mean[run] = 0
        self.adam.mean_square[run].clamp_(min=self.adam.mean_square[run].mean())
        self._follow_arm()

    def _follow_arm(self) -> None:
        """Take the architecture of the source in use. Runs share a learner only if theirs never changes."""
        self.q = _Padded(self.setup.sources[0][self.arm[0]].q, self.q.size)

    def _best(self, run: int) -> int:
        """Return the source to act greedily by: the best tried, whichever one is on trial."""
        tried = self.trials[run] > 0
        if self.settled[run] or not tried.any():
            return self.arm[run]
        return int(np.where(tried, self.returns[run], -np.inf).argmax())

    def point_estimate(self, run: int) -> tuple[QFunction, Tensor]:
        best = self._best(run)
        q = self.setup.sources[run][best].q
        weights = self.weights.detach()[run] if best == self.arm[run] else self.bank[run, best]
        return q, weights[: q.size].clone()

    def values(self, obs: Tensor) -> Tensor:
        estimates = [self.point_estimate(run) for run in range(self.setup.runs)]
        return estimates[0][0](torch.stack([weights for _, weights in estimates]), obs)

    def metrics(self) -> dict[str, Array]:
        return super().metrics() | {"source": self.arm.astype(float)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._follow_arm()


def _order(setup: Setup, run: int) -> Array:
    """Return the order in which a run first tries its sources."""
    return setup.seeds[run].rng("start").permutation(len(setup.sources[run]))


def _padded(weights: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(weights, (0, size - len(weights)))
