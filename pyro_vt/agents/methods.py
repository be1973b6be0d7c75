"""The table of method names. A method is a learner class with some settings filled in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyro_vt.core.learner import BatchLearner, Setup
from pyro_vt.core.settings import Settings, import_object, require_known
from pyro_vt.families import preset_settings

DEFAULT_METHOD = "1-mgvt"

_VARIATIONAL = "pyro_vt.learners.variational:VariationalLearner"
_TD = "pyro_vt.learners.td:TDLearner"

METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "gvt": (_VARIATIONAL, {"prior": "gaussian"}),
    "mgvt": (_VARIATIONAL, {"prior": "mixture"}),
    "nt": (_TD, {}),
    "ddqn": (_TD, {"target": "double"}),
    "ft": (_TD, {"start": "source"}),
    "ft-greedy": (_TD, {"start": "source", "epsilon_start": 0.02}),
}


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
    def named(cls, name: str) -> "Method":
        """Look up a name from the table, or ``C-mgvt`` for any positive C."""
        if mixture := re.fullmatch(r"([1-9]\d*)-mgvt", name):
            key, implied = "mgvt", {"components": int(mixture[1])}
        else:
            require_known(name, [*METHODS, "1-mgvt", "3-mgvt"], "method")
            key, implied = name, {}
        path, defaults = METHODS[key]
        return cls(name, key, import_object(path), defaults | implied)

    def uses(self, setting: str) -> bool:
        """Say whether the learner has such a setting."""
        return setting in self.learner.settings_type.model_fields

    def settings(self, given: Mapping[str, Any], sources: Any = None) -> Settings:
        """Resolve settings: those `given`, then those of the sources' family, then the method's own."""
        presets = preset_settings(getattr(sources, "family", None), self.key)
        return self.learner.settings_type.parse({**self.defaults, **presets, **given}, f"{self.name} setting")

    def build(self, setup: Setup, given: Mapping[str, Any]) -> BatchLearner:
        """Make the learner."""
        return self.learner.build(setup, self.settings(given, setup.sources[0]))
