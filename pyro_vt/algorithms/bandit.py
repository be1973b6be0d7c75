"""``bandit``: choose a source by its returns. If all have Q-values, the one in use is also fine-tuned."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pyro_vt.algorithms.q_learner import QLearner, sources_of
from pyro_vt.algorithms.td import FineTuningSettings, TDLearner
from pyro_vt.core.learner import BatchLearner, Follower, Setup, Steps
from pyro_vt.core.memory import Memories, follower
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import QFunction

LONGEST_WINDOW = 1_000
RECENCY = 0.25
"""The least weight of the latest trial in a source's mean return, since fine-tuning changes the source."""


class BanditSettings(FineTuningSettings):
    """Settings of ``bandit``.

    Attributes:
        window: Steps after which a trial ends even if its episode does not. By default twice the
            discount's horizon, ``2 / (1 - gamma)``, and at most 1,000.
        optimism: The bonus of a source tried once, in standard deviations of all trials' returns.
        keep: Pass over untried sources while the one in use earns what its values predict, less
            this share. By default every source is tried.
        commit: Steps after which the best source so far is kept for good. By default never.
    """

    window: int | None = Field(None, ge=1)
    optimism: float = Field(0.5, ge=0)
    keep: float | None = Field(None, ge=0)
    commit: int | None = Field(None, ge=0)


class UpperConfidence:
    """Tries each source for an episode or a window, then picks the highest upper bound on the return.

    Attributes:
        arm: The position of each run's source in use.
        settled: Whether the run has committed to it.
        trials: Finished trials, shape ``(runs, sources)``.
        returns: Their mean discounted return, likewise.
        current: Steps, discounted return and predicted value of the trial in progress, ``(3, runs)``.
        moments: Count, mean and summed squared deviation of all trials' returns, ``(3, runs)``.
    """

    parts = ("arm", "settled", "trials", "returns", "current", "moments")

    def __init__(self, setup: Setup, settings: BanditSettings, recency: float) -> None:
        self.settings, self.gamma, self.recency = settings, setup.gamma, recency
        self.order = np.stack([_order(setup, run) for run in range(setup.runs)])
        self.arm, self.settled = self.order[:, 0].copy(), np.zeros(setup.runs, bool)
        self.trials, self.returns = np.zeros((2, *self.order.shape))
        self.current, self.moments = np.zeros((2, 3, setup.runs))
        self.window = settings.window or round(2 / max(1 - setup.gamma, 2 / LONGEST_WINDOW))

    @property
    def wants_prediction(self) -> Array:
        """Whether each run's next step begins a trial that will be held to its source's value."""
        return (self.current[0] == 0) & (self.settings.keep is not None)

    def observe(self, steps: Steps, lived: int) -> None:
        """Count a step of each run, and choose again where it ends a trial."""
        length, earned, predicted = self.current
        earned += self.gamma**length * steps.reward
        length += 1
        for run in np.flatnonzero(steps.terminated | steps.truncated | (length >= self.window)).tolist():
            self._credit(run, earned[run])
            self.arm[run] = self._choose(run, predicted[run], lived)
            self.current[:, run] = 0

    def _credit(self, run: int, earned: float) -> None:
        place = run, self.arm[run]
        self.trials[place] += 1
        self.returns[place] += (earned - self.returns[place]) * max(1 / self.trials[place], self.recency)
        count, mean, _ = self.moments[:, run]
        self.moments[:, run] += 1, (earned - mean) / (count + 1), (earned - mean) ** 2 * count / (count + 1)

    def _choose(self, run: int, predicted: float, lived: int) -> int:
        settings, arm, order = self.settings, self.arm[run], self.order[run]
        trials, returns = self.trials[run], self.returns[run]
        if settings.commit is not None and lived >= settings.commit:
            best, self.settled[run] = self.best(run), True
            return best
        if not trials.all():
            shortfall = predicted - returns[arm]
            satisfied = settings.keep is not None and shortfall <= settings.keep * abs(predicted)
            return arm if satisfied else order[trials[order].argmin()]
        count, _, squares = self.moments[:, run]
        bounds = returns + settings.optimism * np.sqrt(squares / count / trials)
        # Where nothing has paid yet, the sources take turns.
        return order[np.lexsort((trials[order], -bounds[order]))[0]]

    def best(self, run: int) -> int:
        """Return the source to deploy: the best tried, whichever one is on trial."""
        tried = self.trials[run] > 0
        if self.settled[run] or not tried.any():
            return int(self.arm[run])
        return int(np.where(tried, self.returns[run], -np.inf).argmax())

    def trust(self) -> Array:
        """Put all of each run's trust in its best source, shape ``(runs, sources)``."""
        runs, sources = self.order.shape
        return np.equal.outer([self.best(run) for run in range(runs)], np.arange(sources)).astype(float)

    def state_dict(self) -> State:
        """Return the trials."""
        return {name: getattr(self, name) for name in self.parts}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        for name in self.parts:
            getattr(self, name)[...] = state[name]


class BanditLearner(QLearner):
    """Follows frozen sources of any kind, in any action space."""

    settings_type = BanditSettings
    parts = ("replay", "rule", "memories")
    any_actions = True

    def __init__(self, setup: Setup, settings: BanditSettings) -> None:
        super().__init__(setup, settings)
        self.rule = UpperConfidence(setup, settings, recency=0.0)
        self.memories = Memories(setup.sources, setup.spaces)

    @classmethod
    def build(cls, setup: Setup, settings: Any) -> BatchLearner:
        sources = [source for run in range(setup.runs) for source in sources_of(setup, run)]
        if all(source.q is not None and source.policy is None for source in sources):
            return FineTuningBandit.build(setup, settings)
        for source in sources if settings.keep is not None else ():
            source.state_values(setup.spaces.example[None], setup.spaces)  # Names one that has none.
        return super().build(setup, settings)

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        return len(set(map(len, setup.sources))) == 1

    def act(self, obs: Array, allowed: Array | None) -> Array:
        self.memories.see(obs)
        outputs = [self.memories.outputs(run, arm, obs[run, None]) for run, arm in enumerate(self.rule.arm)]
        return self.setup.spaces.action_codec.choose(np.concatenate(outputs), allowed)

    def observe(self, steps: Steps) -> None:
        for run in np.flatnonzero(self.rule.wants_prediction).tolist():
            source = self.setup.sources[run][self.rule.arm[run]]
            self.rule.current[2, run] = source.state_values(steps.obs[run, None], self.setup.spaces)[0]
        self.memories.observe(steps)
        self.replay.add(steps)
        self.rule.observe(steps, self.replay.lived)

    def fit(self, log: Steps) -> None:
        self.replay.extend(log)

    def reset(self, run: int) -> None:
        self.rule.current[:, run] = 0  # A trial that was cut short says nothing about its source.
        self.memories.reset(run)

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        outputs = [self.memories.outputs(run, self.rule.best(run), own) for run, own in enumerate(obs)]
        return self.setup.spaces.action_codec.choose(np.stack(outputs), allowed)

    def policy(self) -> Follower:
        return follower(
            [own[self.rule.best(run)] for run, own in enumerate(self.memories.sources)], self.setup.spaces
        )

    def deployed(self, run: int) -> Source:
        return self.setup.sources[run][self.rule.best(run)]

    def values(self, obs: Tensor) -> Tensor:
        return torch.stack([self.deployed(run).q_network(own) for run, own in enumerate(obs)])

    def trust(self) -> Array:
        return self.rule.trust()

    def metrics(self) -> dict[str, Array]:
        return {"source": self.rule.arm.astype(float)}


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


class FineTuningBandit(TDLearner):
    """Fine-tunes the source in use, on the transitions of all of them.

    Attributes:
        bank: The other sources' weights as they were left, shape ``(runs, sources, size)``.
    """

    settings_type = BanditSettings
    parts = (*TDLearner.parts, "rule", "bank")

    def __init__(self, setup: Setup, settings: BanditSettings) -> None:
        super().__init__(setup, settings)
        self.rule = UpperConfidence(setup, settings, RECENCY)
        self.bank = torch.stack(
            [torch.stack([_padded(x.weights, self.q.size) for x in sources]) for sources in setup.sources]
        ).to(setup.device)

    @staticmethod
    def starting_point(setup: Setup, settings: Any, run: int) -> tuple[QFunction, Tensor]:
        sources = sources_of(setup, run)
        first, size = sources[_order(setup, run)[0]], max(source.q.size for source in sources)
        return _Padded(first.q, size), _padded(first.weights, size)

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        return len({(source.q, len(sources)) for sources in setup.sources for source in sources}) == 1

    def observe(self, steps: Steps) -> None:
        if (wanted := self.rule.wants_prediction).any():
            np.copyto(self.rule.current[2], self.acting_values(steps.obs).max(-1), where=wanted)
        super().observe(steps)
        before = self.rule.arm.copy()
        self.rule.observe(steps, self.replay.lived)
        for run in np.flatnonzero(before != self.rule.arm).tolist():
            self.bank[run, before[run]] = self.weights.data[run]
            self.weights.data[run] = self.frozen[run] = self.bank[run, self.rule.arm[run]]
            # Adam's moments describe other weights. Their mean is a safe floor for the next steps' divisor.
            self.adam.mean[run] = 0
            self.adam.mean_square[run].clamp_(min=self.adam.mean_square[run].mean())
            self._follow_arm()

    def reset(self, run: int) -> None:
        self.rule.current[:, run] = 0

    def _follow_arm(self) -> None:
        """Take the architecture of the source in use. Runs share a learner only if theirs never changes."""
        self.q = _Padded(self.setup.sources[0][self.rule.arm[0]].q, self.q.size)

    def _best_weights(self, run: int) -> tuple[Source, Tensor]:
        best = self.rule.best(run)
        source = self.setup.sources[run][best]
        weights = self.weights.detach()[run] if best == self.rule.arm[run] else self.bank[run, best]
        return source, weights[: source.q.size]

    def deployed(self, run: int) -> Source:
        source, weights = self._best_weights(run)
        return replace(source, weights=weights.cpu().clone())

    def values(self, obs: Tensor) -> Tensor:
        sources, weights = zip(*map(self._best_weights, range(self.setup.runs)), strict=True)
        return sources[0].q(torch.stack(weights), obs)

    def trust(self) -> Array:
        return self.rule.trust()

    def metrics(self) -> dict[str, Array]:
        return super().metrics() | {"source": self.rule.arm.astype(float)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._follow_arm()


def _order(setup: Setup, run: int) -> Array:
    """Return the order in which a run first tries its sources."""
    return setup.seeds[run].rng("start").permutation(len(sources_of(setup, run)))


def _padded(weights: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(weights, (0, size - len(weights)))
