"""An experiment: a family, the methods to compare on it, and a plan, with every setting resolved."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyro_vt.algorithms.methods import METHODS as FLAT
from pyro_vt.core import families
from pyro_vt.core.method import Method, require_posterior
from pyro_vt.core.settings import Settings, known_keys, recased, require_known, table
from pyro_vt.core.storage import FORMAT_VERSION, require_version
from pyro_vt.experiments.config import (
    KEYS,
    SOURCES_FILE,
    Methods,
    Plan,
    as_family,
    default_methods,
    labelled,
    plain,
    unimportable,
)
from pyro_vt.experiments.family import Family
from pyro_vt.hierarchy.agent import METHODS as HIERARCHICAL

METHODS = {**FLAT, **HIERARCHICAL}
MOST_EVALUATIONS = 10_000


@dataclass(frozen=True)
class MethodConfig:
    """One labelled method of an experiment, with every setting resolved."""

    label: str
    method: Method
    settings: Settings

    @property
    def own(self) -> type | None:
        """The class, if the method is a user's."""
        return getattr(self.method, "own", self.method.learner) if ":" in self.method.name else None

    @property
    def storable(self) -> bool:
        """Whether the learner can be checkpointed. A state that a user's class inherits may not be all."""
        return self.own is None or bool({"state_dict", "parts"} & vars(self.own).keys())


@dataclass(frozen=True)
class Experiment:
    """A family, the methods to compare on it, and a plan."""

    family: Family
    methods: Sequence[MethodConfig]
    plan: Plan

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Experiment":
        """Check a configuration with the keys ``family``, ``methods``, ``settings`` and those of `Plan`."""
        config = known_keys(config, KEYS, "experiment")
        config.pop("figure", None)  # Only `reproduce` reads it.
        if lost := unimportable(config):
            raise ValueError(
                f"The configuration comes from a script, and cannot name its code {', '.join(lost)}. "
                "Run that script again, or move the code to the top level of a module that it imports."
            )
        version = config.pop("format_version", FORMAT_VERSION)
        try:
            require_version(version)
        except (ValueError, TypeError) as error:
            raise ValueError(f"Cannot read a configuration of format_version {version!r}: {error}.") from None
        if "family" not in config:
            raise ValueError('An experiment needs a family, such as family = "rooms".')
        family = as_family(config.pop("family"))
        methods = config.pop("methods", None) or family.methods
        shared = table(config.pop("settings", {}), "settings")
        plan = Plan.parse({"steps": family.steps, **config}, "experiment key")
        if plan.eval_every and plan.steps > MOST_EVALUATIONS * plan.eval_every:
            raise ValueError(f"eval_every asks for more than the limit of {MOST_EVALUATIONS:,} evaluations.")
        if methods:
            return cls(family, _configured(family, methods, shared), plan)
        chosen = default_methods(shared) if family.trains or family.pool is not None else ["ddqn"]
        # Learning from scratch is a fair rival only if its exploration ends well before the run does.
        exploration = {"explore_steps": max(plan.steps * 3 // 10, 1)} if plan.steps < 10_000 else {}
        return cls(family, _configured(family, chosen, shared, {"ddqn": exploration}), plan)

    def describe(self) -> dict[str, Any]:
        """Return a configuration, in TOML's types, that reruns this experiment from its output folder."""
        family = {entry.name: getattr(self.family, entry.name) for entry in dataclasses.fields(Family)}
        del family["settings"], family["methods"]  # They are resolved into the methods.
        family["gamma"] = self.family.discount
        files = [SOURCES_FILE] if self.family.in_memory else self.family.source_files
        family["sources"] = files[0] if len(files) == 1 else files or None
        methods = {x.label: {"method": x.own or x.method.name, **dict(x.settings)} for x in self.methods}
        plan = self.plan.model_dump(exclude=None if self.plan.eval_every else {"eval_episodes"})
        return plain({"format_version": FORMAT_VERSION, **plan, "family": family, "methods": methods})


def _configured(
    family: Family,
    methods: Methods,
    shared: Mapping[str, Any],
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[MethodConfig]:
    entries = labelled(methods)
    chosen = {label: Method.named(entry.pop("method"), METHODS) for label, entry in entries.items()}
    used = {name for method in chosen.values() for name in method.setting_names}
    shared = recased(shared, used, "settings")
    require_posterior(shared, used)
    for key in shared:
        try:
            require_known(key, used, "setting")
        except ValueError as error:
            raise ValueError(f"None of the methods {', '.join(chosen)} uses {key!r}. {error}") from None
    for name in " ".join(family.settings).split():
        try:
            require_known(name, {*METHODS, *(method.key for method in chosen.values())}, "method")
        except ValueError as error:
            warnings.warn(f"The family's settings for {name!r} are not used. {error}", stacklevel=4)
    configured = []
    for label, method in chosen.items():
        method = dataclasses.replace(method, defaults={**method.defaults, **(defaults or {}).get(label, {})})
        names = method.setting_names
        given = recased(families.settings_for(family.settings, method.key), names, "family.settings")
        given |= {key: value for key, value in shared.items() if key in names}
        given |= recased(entries[label], names, label)
        configured.append(MethodConfig(label, method, method.settings(given, family.pool)))
    return configured
