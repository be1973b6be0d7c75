"""A method is a learner class with some settings filled in: one from a table, or a class of the user's."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pydantic

from pyro_vt.core.families import preset_settings
from pyro_vt.core.learner import BatchLearner, Separately, Setup, Steps
from pyro_vt.core.settings import Settings, import_object, require_known
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

Table = Mapping[str, tuple[type[BatchLearner], Mapping[str, Any]]]
"""Each method's name, with its learner and the settings that the name implies."""


def require_posterior(settings: Mapping[str, Any], used: Collection[str]) -> None:
    """Refuse a guide or a prior that is not among the `used` settings, naming the methods that take one."""
    for name in ("guide", "prior"):
        if name in settings and name not in used:
            raise ValueError(f"Only gvt and C-mgvt take a {name}. Choose the method 1-mgvt, or name none.")


@dataclass(frozen=True)
class Method:
    """A learner class and the settings that its name implies.

    Attributes:
        name: The name as the user gave it.
        key: Its entry in the table, under which families keep their settings for it.
    """

    name: str
    key: str
    learner: type[BatchLearner]
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def named(cls, name: str | type, table: Table) -> Method:
        """Look up a name from a table, ``C-mgvt`` for any positive C, a class, or its ``module:name``."""
        if isinstance(name, type):
            return cls._of_class(f"{name.__module__}:{name.__qualname__}", name)
        if not isinstance(name, str):
            raise ValueError(f"A method is a name or a class (not an instance of one), got {name!r}.")
        if ":" in name:
            return cls._of_class(name, import_object(name))
        name = name.lower()
        if "mgvt" in table and (mixture := re.fullmatch(r"([1-9]\d*)-mgvt", name)):
            key, implied = "mgvt", {"components": int(mixture[1])}
        else:
            require_known(name, [*table, *["1-mgvt", "3-mgvt"] * ("mgvt" in table)], "method")
            key, implied = name, {}
        learner, defaults = table[key]
        return cls(name, key, learner, {**defaults, **implied})

    @staticmethod
    def _of_class(path: str, learner: Any) -> Method:
        if not isinstance(learner, type):
            raise ValueError(f"The method {path!r} must be a class, got {learner!r}.")
        if issubclass(learner, BatchLearner):
            return Method(path, learner.__name__, learner)
        return CustomMethod(path, learner.__name__, CustomLearner, own=learner)

    @property
    def setting_names(self) -> list[str]:
        """The settings that the learner has."""
        return list(self.learner.settings_type.model_fields)

    def uses(self, setting: str) -> bool:
        """Say whether the learner has such a setting."""
        return setting in self.setting_names

    def settings(self, given: Mapping[str, Any], sources: Any = None) -> Settings:
        """Resolve settings: those `given`, then those of the sources' family, then the method's own."""
        require_posterior(given, self.setting_names)
        presets = preset_settings(getattr(sources, "family", None), self.key)
        return self.learner.settings_type.parse({**self.defaults, **presets, **given}, f"{self.name} setting")

    def build(self, setup: Setup, given: Mapping[str, Any]) -> BatchLearner:
        """Make the learner."""
        return self.create(setup, self.settings(given, setup.sources[0]))

    def create(self, setup: Setup, settings: Settings) -> BatchLearner:
        """Make the learner from resolved settings."""
        if not setup.spaces.discrete and not self.learner.any_actions:
            raise ValueError(
                f"The method {self.name!r} needs Discrete actions, got {setup.spaces.action_space}. Use the "
                'default method or "bandit", or offer a few actions with a gymnasium.ActionWrapper.'
            )
        return self.learner.build(setup, settings)


@dataclass(frozen=True, kw_only=True)
class CustomMethod(Method):
    """A user's `Learner` class. Its settings are its constructor's keywords, but for ``gamma``."""

    own: type

    @property
    def setting_names(self) -> list[str]:
        return list(self._keywords())

    def _keywords(self) -> dict[str, inspect.Parameter]:
        variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        return {k: x for k, x in keywords_of(self.own).items() if k != "gamma" and x.kind not in variadic}

    def settings(self, given: Mapping[str, Any], sources: Any = None) -> Settings:
        keywords = self._keywords()
        if not any(x.kind is x.VAR_KEYWORD for x in keywords_of(self.own).values()):
            for key in given:
                require_known(key, keywords, f"{self.key} setting")
        for key, keyword in keywords.items():
            if keyword.default is keyword.empty and key not in given:
                raise ValueError(f"The {self.key} setting {key!r} is required.")
        plain = {k: x.default for k, x in keywords.items() if isinstance(x.default, int | float | str)}
        for key, value in given.items():
            if isinstance(plain.get(key), int | float) and re.fullmatch(r"'[-+.\d][-+.,\de]*'", repr(value)):
                raise ValueError(f"The {self.key} setting {key} = {value!r} is text. Write it as a number.")
        return CustomSettings(**plain | dict(given))

    def create(self, setup: Setup, settings: Settings) -> BatchLearner:
        return CustomLearner.of(self.own, setup, settings)


class CustomSettings(Settings):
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


class CustomLearner(BatchLearner):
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

    def _choose(self, choose: Callable[..., Any], packed: Array, allowed: Array | None) -> Array:
        spaces = self.setup.spaces
        obs = spaces.unpack(packed)
        action = choose(obs) if allowed is None else choose(obs, allowed.copy())
        codec = spaces.action_codec
        chosen = codec.pack(action)
        if allowed is not None and (codec.choose(codec.outputs_for(action, ()), allowed) != chosen).any():
            raise ValueError(f"{type(self.own).__name__} chose the action {action}, which the mask forbids.")
        return chosen

    def act(self, obs: Array, allowed: Array | None) -> Array:
        return np.array([self._choose(self.own.act, obs[0], None if allowed is None else allowed[0])])

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        predict = self._optional("predict", "to be evaluated")
        masks = [None] * obs.shape[1] if allowed is None else allowed[0]
        return np.array([[self._choose(predict, *row) for row in zip(obs[0], masks, strict=True)]])

    def _raw(self, steps: Steps, row: int) -> tuple[Any, Any, float, Any, bool, bool]:
        spaces = self.setup.spaces
        return (
            spaces.unpack(steps.obs[row]),
            spaces.action_codec.unpack(steps.action[row]),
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

    def state_dict(self) -> State:
        return {"own": self._optional("state_dict", "to be saved")()}

    def load_state_dict(self, state: State) -> None:
        self._optional("load_state_dict", "to be loaded")(state["own"])
