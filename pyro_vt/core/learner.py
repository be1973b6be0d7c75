"""What the loop asks of a learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State

DEFAULT_GAMMA = 0.99
"""The discount where neither the user nor the sources give one."""

Follower = Callable[[Array, Array | None, Array], Array]
"""Gives each run's action from its observation, what is allowed, and whether it begins an episode."""


class Learner(Protocol):
    """A method of one's own, for one run. It is built as ``cls(spaces, sources, seed, **settings)``.

    Observations and actions are the environment's own. A class that also has ``predict(obs)``
    can be evaluated on a separate environment.
    """

    def act(self, obs: Any, allowed: Array | None = None) -> Any:
        """Choose an action. `allowed` is passed only when the environment gives a mask."""
        ...

    def observe(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, truncated: bool
    ) -> None:
        """Learn from one transition."""
        ...


class Steps(NamedTuple):
    """Transitions along a leading axis: one per run in the loop, one per row in a log.

    Attributes:
        obs: Packed observations, shape ``(n, size)``.
        action: Packed actions. Discrete ones are positions that count from zero, shape ``(n,)``.
        reward: Shape ``(n,)``.
        next_obs: Shape ``(n, size)``.
        terminated: Nothing follows `next_obs`, so its value is zero.
        truncated: The chain of transitions ends here, but `next_obs` keeps its value.
        duration: Time that each action took, from ``info["duration"]``; 1 by default.
        next_allowed: Actions allowed in `next_obs`, such as a mask ``(n, actions)``; None for all.
        allowed: Likewise in `obs`.
    """

    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    truncated: Array
    duration: Array
    next_allowed: Array | None = None
    allowed: Array | None = None

    def take(self, rows: Any) -> Steps:
        """Select along the leading axis."""
        return Steps._make([None if field is None else field[rows] for field in self])


@dataclass(frozen=True)
class Setup:
    """What a learner is built from. Each sequence has one entry per run.

    Attributes:
        spaces: The target's spaces.
        seeds: Where each run's randomness comes from.
        sources: Each run's solved tasks, or None where there are none.
        gamma: The discount.
        envs: The targets, to read descriptions from and never to step; empty when there are none.
        device: Where tensors live.
    """

    spaces: Spaces
    seeds: Sequence[Seed]
    sources: Sequence[Any]
    gamma: float
    envs: Sequence[gym.Env[Any, Any]] = ()
    device: str = "cpu"

    def __post_init__(self) -> None:
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must lie between 0 and 1, got {self.gamma}.")

    @property
    def runs(self) -> int:
        """How many runs advance together."""
        return len(self.seeds)

    def only(self, run: int) -> Setup:
        """Return the setup of one run."""
        if self.runs == 1:  # An agent's list of environments must stay its own: it may change them.
            return self
        one = slice(run, run + 1)
        return replace(self, seeds=self.seeds[one], sources=self.sources[one], envs=self.envs[one])


class BatchLearner(ABC):
    """A method that advances several runs together. Arrays have a leading ``runs`` axis.

    Attributes:
        settings_type: The settings that the constructor takes.
        parts: Names of attributes that hold state: JSON values, NumPy arrays, Torch tensors, or
            objects with ``state_dict`` and ``load_state_dict``.
        any_actions: Whether it takes Box and MultiDiscrete actions as well as Discrete ones.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    parts: ClassVar[tuple[str, ...]] = ()
    any_actions: ClassVar[bool] = False

    def __init__(self, setup: Setup, settings: Any) -> None:
        self.setup = setup
        self.settings = settings

    @classmethod
    def build(cls, setup: Setup, settings: Settings) -> BatchLearner:
        """Make a learner, whose runs go one at a time if they cannot share tensors."""
        if setup.runs == 1 or cls.can_batch(setup, settings):
            return cls(setup, settings)
        return Separately([cls(setup.only(run), settings) for run in range(setup.runs)], setup)

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        """Say whether one instance can hold all these runs."""
        return True

    @abstractmethod
    def act(self, obs: Array, allowed: Array | None) -> Array:
        """Choose packed actions ``(runs, ...)`` for packed `obs` ``(runs, size)``."""

    @abstractmethod
    def observe(self, steps: Steps) -> None:
        """Learn from one transition of each run."""

    @abstractmethod
    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        """Give the best actions ``(runs, n, ...)`` for `obs` ``(runs, n, size)``, changing nothing."""

    def policy(self) -> Follower:
        """Return the greedy policy for one evaluation. Only a policy with a memory needs its own."""
        return lambda obs, allowed, starting: self.greedy(
            obs[:, None], None if allowed is None else allowed[:, None]
        )[:, 0]

    def fit(self, log: Steps) -> None:
        """Learn from transitions that another controller made, the same ones for every run."""
        raise ValueError(f"{type(self).__name__} cannot learn from a log.")

    def interrupt(self, run: int) -> None:  # noqa: B027
        """Note that a run's next transition will not follow from its last."""

    def reset(self, run: int) -> None:  # noqa: B027
        """Note that a run's episode was abandoned, and its environment is about to be reset."""

    def context(self) -> AbstractContextManager[None]:
        """Return the context in which to call this learner, such as Torch's default settings."""
        return nullcontext()

    def trust(self) -> Array | None:
        """Return the reliance on each source, ``(runs, sources)``, if the method has such a thing."""
        return None

    def metrics(self) -> dict[str, Array]:
        """Return named diagnostics of the latest step, each of shape ``(runs,)``."""
        return {}

    def state_dict(self) -> State:
        """Return everything that has changed since construction."""
        values = {name: getattr(self, name) for name in self.parts}
        return {name: x.state_dict() if hasattr(x, "state_dict") else x for name, x in values.items()}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict` into a learner that was built alike. Tensors arrive as arrays."""
        for name in self.parts:
            part = getattr(self, name)
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(state[name])
            elif hasattr(part, "copy_"):
                if part.shape != state[name].shape or not np.isfinite(state[name]).all():
                    raise ValueError(f"its {name} must be finite and of shape {tuple(part.shape)}")
                part.data.copy_(part.new_tensor(state[name]))
            else:
                setattr(self, name, state[name])


class Separately(BatchLearner):
    """One-run learners, stepped in turn."""

    def __init__(self, learners: Sequence[BatchLearner], setup: Setup) -> None:
        super().__init__(setup, learners[0].settings)
        self.learners = learners

    def act(self, obs: Array, allowed: Array | None) -> Array:
        return _by_run([learner.act for learner in self.learners], obs, allowed)

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        return _by_run([learner.greedy for learner in self.learners], obs, allowed)

    def policy(self) -> Follower:
        return partial(_by_run, [learner.policy() for learner in self.learners])

    def observe(self, steps: Steps) -> None:
        for run, learner in enumerate(self.learners):
            learner.observe(steps.take(slice(run, run + 1)))

    def fit(self, log: Steps) -> None:
        for learner in self.learners:
            learner.fit(log)

    def interrupt(self, run: int) -> None:
        self.learners[run].interrupt(0)

    def context(self) -> AbstractContextManager[None]:
        return self.learners[0].context()

    def reset(self, run: int) -> None:
        self.learners[run].reset(0)

    def trust(self) -> Array | None:
        each = [shares for learner in self.learners if (shares := learner.trust()) is not None]
        return np.concatenate(each) if each else None

    def metrics(self) -> dict[str, Array]:
        each = [learner.metrics() for learner in self.learners]
        names = dict.fromkeys(name for metrics in each for name in metrics)
        return {name: np.concatenate([metrics.get(name, [np.nan]) for metrics in each]) for name in names}

    def state_dict(self) -> State:
        return {"runs": [learner.state_dict() for learner in self.learners]}

    def load_state_dict(self, state: State) -> None:
        for learner, own in zip(self.learners, state["runs"], strict=True):
            learner.load_state_dict(own)


def _by_run(functions: Sequence[Callable[..., Array]], *arrays: Array | None) -> Array:
    """Call each run's function on that run's part of the arrays, and join the answers."""
    return np.concatenate(
        [f(*(None if x is None else x[run, None] for x in arrays)) for run, f in enumerate(functions)]
    )
