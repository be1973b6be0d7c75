"""A user's own `Learner` class behind the loop's interface."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pydantic

from pyro_vt.core.learner import BatchLearner, Separately, Setup, Steps
from pyro_vt.core.settings import Settings
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State


class OwnSettings(Settings):
    """The keywords of a user's constructor, which checks them itself."""

    model_config = pydantic.ConfigDict(extra="allow")


def keywords_of(own: type) -> dict[str, inspect.Parameter]:
    """Check that a class is a `Learner`, and return its constructor's parameters after the first three."""
    for verb in ("act", "observe"):
        if not callable(getattr(own, verb, None)):
            raise ValueError(f"{own!r} is not a vt.Learner: it has no method {verb}.")
    signature = inspect.signature(own)
    try:
        first = signature.bind_partial(None, None, None).arguments
    except TypeError:
        raise ValueError(
            f"{own.__name__} must be built as (spaces, sources, seed, **settings), not as {signature}."
        ) from None
    return {name: x for name, x in signature.parameters.items() if name not in first}


class OwnLearner(BatchLearner):
    """One run of a user's class, which sees the environment's own observations and actions."""

    def __init__(self, setup: Setup, settings: Settings, own: type) -> None:
        super().__init__(setup, settings)
        discount = {"gamma": setup.gamma} if "gamma" in keywords_of(own) else {}
        seed = setup.seeds[0].integer("learner")
        self.own = own(setup.spaces, setup.sources[0], seed, **discount, **dict(settings))

    @classmethod
    def of(cls, own: type, setup: Setup, settings: Settings) -> BatchLearner:
        """Make one instance of `own` for each run."""
        each = [cls(setup.only(run), settings, own) for run in range(setup.runs)]
        return each[0] if setup.runs == 1 else Separately(each, setup)

    def _optional(self, verb: str, purpose: str) -> Callable[..., Any]:
        if not hasattr(self.own, verb):
            raise ValueError(f"{type(self.own).__name__} needs a method {verb} {purpose}.")
        return getattr(self.own, verb)

    def _choose(self, choose: Callable[..., Any], packed: Array, allowed: Array | None) -> int:
        spaces = self.setup.spaces
        obs = spaces.unpack(packed)
        action = choose(obs) if allowed is None else choose(obs, allowed.copy())
        index = spaces.action_index(action)
        if allowed is not None and not allowed[index]:
            raise ValueError(f"{type(self.own).__name__} chose the action {action}, which the mask forbids.")
        return index

    def act(self, obs: Array, allowed: Array | None) -> Array:
        return np.array([self._choose(self.own.act, obs[0], None if allowed is None else allowed[0])])

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        predict = self._optional("predict", "to be evaluated")
        masks = [None] * obs.shape[1] if allowed is None else allowed[0]
        return np.array([[self._choose(predict, *row) for row in zip(obs[0], masks, strict=True)]], int)

    def _raw(self, steps: Steps, row: int) -> tuple[Any, int, float, Any, bool, bool]:
        spaces = self.setup.spaces
        return (
            spaces.unpack(steps.obs[row]),
            int(steps.action[row]) + spaces.first_action,
            float(steps.reward[row]),
            spaces.unpack(steps.next_obs[row]),
            bool(steps.terminated[row]),
            bool(steps.truncated[row]),
        )

    def observe(self, steps: Steps) -> None:
        self.own.observe(*self._raw(steps, 0))

    def fit(self, log: Steps) -> None:
        self._optional("fit", "to learn from a log")([self._raw(log, row) for row in range(len(log.reward))])

    def metrics(self) -> dict[str, Array]:
        named = self.own.metrics() if callable(getattr(self.own, "metrics", None)) else {}
        return {name: np.array([float(value)]) for name, value in named.items()}

    def q_values(self, obs: Array, draws: int) -> NoReturn:
        """Refuse, as a user's class need not have a Q-function."""
        raise ValueError(f"{type(self.own).__name__} is your own class; agent.learner.own is its instance.")

    def state_dict(self) -> State:
        return {"own": self._optional("state_dict", "to be saved")()}

    def load_state_dict(self, state: State) -> None:
        self._optional("load_state_dict", "to be loaded")(state["own"])
