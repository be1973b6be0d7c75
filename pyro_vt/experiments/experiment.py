"""An experiment: a family, the methods to compare on it, and a plan, with every setting resolved."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pyro_vt.algorithms.methods import METHODS as FLAT
from pyro_vt.algorithms.q_learner import new_network
from pyro_vt.core import families
from pyro_vt.core.learner import BatchLearner, Setup
from pyro_vt.core.method import CustomMethod, Method, require_posterior
from pyro_vt.core.runtime import require_device
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings, known_keys, recased, require_known, table
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Spaces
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
from pyro_vt.experiments.solve import Training
from pyro_vt.hierarchy.agent import METHODS as HIERARCHICAL
from pyro_vt.sources.sets import Sources

METHODS = {**FLAT, **HIERARCHICAL}
MOST_EVALUATIONS = 10_000
TARGETS_TRIED = 100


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

    def create(self, setup: Setup) -> BatchLearner:
        """Make the learner."""
        return self.method.create(setup, self.settings)


@dataclass(frozen=True)
class Experiment:
    """A family, the methods to compare on it, and a plan."""

    family: Family
    methods: Sequence[MethodConfig]
    plan: Plan

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Experiment:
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
        chosen = default_methods(family, shared)
        # Learning from scratch is a fair baseline only if its exploration ends well before the run does.
        exploration = {"explore_steps": max(plan.steps * 3 // 10, 1)} if plan.steps < 10_000 else {}
        return cls(family, _configured(family, chosen, shared, {"ddqn": exploration}), plan)

    @property
    def finishes_episodes(self) -> bool:
        """Whether a run's last episode goes on beyond its steps. Reward per step needs no such thing."""
        return self.plan.finish_episodes and self.plan.measure != "reward_per_step" and not self.family.window

    def describe(self, folder: Path | None = None) -> dict[str, Any]:
        """Return a configuration, in TOML's types, that reruns this experiment from its output `folder`."""
        family = {entry.name: getattr(self.family, entry.name) for entry in dataclasses.fields(Family)}
        del family["settings"], family["methods"]  # They are resolved into the methods.
        family["gamma"] = self.family.discount
        own = folder and str(folder / SOURCES_FILE)  # Named relative to the folder, which can then be moved.
        sources = [SOURCES_FILE if x == own else x for x in self.family.named_sources]
        if self.family.in_memory:
            sources = [SOURCES_FILE, *(f"{name}={plain(x)}" for name, x in self.family.functions.items())]
        family["sources"] = sources[0] if len(sources) == 1 else sources or None
        methods = {x.label: {"method": x.own or x.method.name, **dict(x.settings)} for x in self.methods}
        plan = self.plan.model_dump(exclude=None if self.plan.eval_every else {"eval_episodes"})
        return plain({"format_version": FORMAT_VERSION, **plan, "family": family, "methods": methods})

    def rehearse(self) -> None:
        """Find mistakes before any step, by building the first targets, and each method for one run."""
        family, plan = self.family, self.plan
        seeds = [Seed(plan.seed, run) for run in range(min(plan.runs, TARGETS_TRIED))]
        spaces = family.spaces_of([family.target(seed) for seed in seeds])
        require_device(plan.device)
        if family.trains:
            family = dataclasses.replace(family, sources=_stand_ins(family, spaces))
        if family.pool is not None:
            spaces.require_match(family.pool.spaces, "the sources")
            if family.pool.gamma not in (None, family.discount):
                warnings.warn(
                    f"The sources were trained with gamma = {family.pool.gamma}, but the family has "
                    f"{family.gamma}. Their values will be off; give the family the same gamma.",
                    stacklevel=4,
                )
        for seed in seeds:
            family.draw_sources(seed, family.target(seed))
        setup = family.setup(seeds[:1], plan.device)
        with closing(setup.envs[0]):
            for config in self.methods:
                method = config.method
                if (
                    plan.eval_every
                    and isinstance(method, CustomMethod)
                    and not hasattr(method.own, "predict")
                ):
                    raise ValueError(f"{config.label} needs a method predict(obs) to be evaluated.")
                try:
                    config.create(setup)
                except ValueError as error:
                    raise ValueError(f"{config.label}: {error}") from error


def _stand_ins(family: Family, spaces: Spaces) -> Sources:
    """Make random networks in place of the sources that are still to be trained."""
    training = Training.of(family)
    spaces.require_match(training.spaces(), "the source tasks")
    q, generator = new_network(spaces, (2,)), torch.Generator()
    members = [Source(name, q, q.initial(generator), task) for name, task in training.tasks.items()]
    return Sources(members, spaces)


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
