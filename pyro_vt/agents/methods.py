"""The table of method names. A method is a learner class with some settings filled in."""

import inspect
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyro_vt.core.learner import BatchLearner, Setup
from pyro_vt.core.settings import Settings, import_object, require_known
from pyro_vt.families import preset_settings
from pyro_vt.learners.own import OwnLearner, OwnSettings, keywords_of

DEFAULT_METHOD = "fvt"

_VARIATIONAL = "pyro_vt.learners.variational:VariationalLearner"
_TD = "pyro_vt.learners.td:TDLearner"

METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "fvt": ("pyro_vt.learners.fvt:FVTLearner", {}),
    "gvt": (_VARIATIONAL, {"prior": "gaussian"}),
    "mgvt": (_VARIATIONAL, {"prior": "mixture"}),
    "maml": ("pyro_vt.learners.maml:MAMLLearner", {}),
    "maml-batch": ("pyro_vt.learners.maml:MAMLLearner", {"meta_tasks": "sources"}),
    "nt": (_TD, {}),
    "ddqn": (_TD, {"target": "double"}),
    "ft": (_TD, {"start": "source"}),
    "ft-greedy": (_TD, {"start": "source", "epsilon_start": 0.02}),
    "gpi": ("pyro_vt.learners.rivals:GPILearner", {}),
    "mean": ("pyro_vt.learners.rivals:MeanLearner", {}),
    "har": ("pyro_vt.hierarchy.learner:HARLearner", {}),
    "rar": ("pyro_vt.hierarchy.learner:RARLearner", {"gain_window": 20_000}),
    "hdr": ("pyro_vt.hierarchy.learner:HDRLearner", {}),
    "maxq": ("pyro_vt.hierarchy.learner:MAXQLearner", {}),
    "rvi": ("pyro_vt.hierarchy.learner:RVILearner", {}),
    "fcfs": ("pyro_vt.hierarchy.dispatch:FirstComeFirstServed", {}),
    "fcfs-nearby": ("pyro_vt.hierarchy.dispatch:NearbyFirst", {}),
    "bandit": ("pyro_vt.learners.bandit:BanditLearner", {}),
}

WEIGHT_SPACE_ONLY = ("guide", "prior")


def require_weight_space(settings: Mapping[str, Any], used: Collection[str]) -> None:
    """Refuse a guide or a prior that is not among the `used` settings, naming the methods that take one."""
    for name in WEIGHT_SPACE_ONLY:
        if name in settings and name not in used:
            raise ValueError(f"Only gvt and C-mgvt take a {name}. Choose the method 1-mgvt, or name none.")


def default_method(settings: Mapping[str, Any]) -> str:
    """Name the method for a user who gave only settings. A guide or a prior asks for weight space."""
    if not (asked := [name for name in WEIGHT_SPACE_ONLY if name in settings]):
        return DEFAULT_METHOD
    logging.getLogger(__name__).warning("Using the method 1-mgvt, since a %s was given.", asked[0])
    return "1-mgvt"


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
    def named(cls, name: str | type) -> "Method":
        """Look up a name from the table, ``C-mgvt`` for any positive C, a class, or its ``module:name``."""
        if isinstance(name, type):
            return cls._of_class(f"{name.__module__}:{name.__qualname__}", name)
        if not isinstance(name, str):
            raise ValueError(f"A method is a name or a class (not an instance of one), got {name!r}.")
        if ":" in name:
            return cls._of_class(name, import_object(name))
        name = name.lower()
        if mixture := re.fullmatch(r"([1-9]\d*)-mgvt", name):
            key, implied = "mgvt", {"components": int(mixture[1])}
        else:
            require_known(name, [*METHODS, "1-mgvt", "3-mgvt"], "method")
            key, implied = name, {}
        path, defaults = METHODS[key]
        return cls(name, key, import_object(path), defaults | implied)

    @staticmethod
    def _of_class(path: str, learner: Any) -> "Method":
        if not isinstance(learner, type):
            raise ValueError(f"The method {path!r} must be a class, got {learner!r}.")
        if issubclass(learner, BatchLearner):
            return Method(path, learner.__name__, learner)
        return OwnMethod(path, learner.__name__, OwnLearner, own=learner)

    @property
    def setting_names(self) -> list[str]:
        """The settings that the learner has."""
        return list(self.learner.settings_type.model_fields)

    def uses(self, setting: str) -> bool:
        """Say whether the learner has such a setting."""
        return setting in self.setting_names

    def settings(self, given: Mapping[str, Any], sources: Any = None) -> Settings:
        """Resolve settings: those `given`, then those of the sources' family, then the method's own."""
        require_weight_space(given, self.setting_names)
        presets = preset_settings(getattr(sources, "family", None), self.key)
        return self.learner.settings_type.parse({**self.defaults, **presets, **given}, f"{self.name} setting")

    def build(self, setup: Setup, given: Mapping[str, Any]) -> BatchLearner:
        """Make the learner."""
        return self.create(setup, self.settings(given, setup.sources[0]))

    def create(self, setup: Setup, settings: Settings) -> BatchLearner:
        """Make the learner from resolved settings."""
        return self.learner.build(setup, settings)


@dataclass(frozen=True, kw_only=True)
class OwnMethod(Method):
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
        return OwnSettings(**plain | dict(given))

    def create(self, setup: Setup, settings: Settings) -> BatchLearner:
        return OwnLearner.of(self.own, setup, settings)
