"""An experiment's description: read from TOML or Python, checked, and written back resolved."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from pyro_vt import presets
from pyro_vt.algorithms.methods import METHODS as FLAT
from pyro_vt.algorithms.methods import default_method
from pyro_vt.core import families
from pyro_vt.core.method import Method, require_posterior
from pyro_vt.core.settings import Settings, require_known
from pyro_vt.core.storage import FORMAT_VERSION, PathLike, require_version
from pyro_vt.experiments.describing import plain, unimportable
from pyro_vt.experiments.family import Family, family_table
from pyro_vt.experiments.reading import known_keys, read_assignment, read_toml, recased, table
from pyro_vt.hierarchy.agent import METHODS as HIERARCHICAL

Methods = str | type | Sequence[Any] | Mapping[str, Any]

SOURCES_FILE = "sources.safetensors"
"""Where an output folder keeps sources that the experiment trained, or was given as an object."""
MOST_METHODS = 1_000
MOST_EVALUATIONS = 10_000

METHODS = {**FLAT, **HIERARCHICAL}


class Plan(Settings):
    """How much to run.

    Attributes:
        runs: Independent runs of each method, each with its own target and sources.
        steps: Steps in each run. By default the family's.
        seed: Fixes everything.
        chunk_runs: Runs that advance together and are saved together.
        device: Where tensors live.
        eval_every: Steps between evaluations of the greedy policy, each on a separate environment.
        eval_episodes: Episodes in each evaluation.
    """

    runs: int = Field(20, ge=1, le=100_000)
    steps: int = Field(ge=1, le=1_000_000_000)
    seed: int = Field(0, ge=0)
    chunk_runs: int = Field(10, ge=1, le=10_000)
    device: str = "cpu"
    eval_every: int | None = Field(None, ge=1)
    eval_episodes: int = Field(10, ge=1, le=10_000)


_KEYS = ("format_version", "family", "methods", "settings", "figure", *Plan.model_fields)


@dataclass(frozen=True)
class Entrant:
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
    entrants: Sequence[Entrant]
    plan: Plan

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Experiment":
        """Check a configuration with the keys ``family``, ``methods``, ``settings`` and those of `Plan`."""
        config = known_keys(config, _KEYS, "experiment")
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
            return cls(family, _entrants(family, methods, shared), plan)
        chosen = default_methods(shared) if family.trains or family.pool is not None else ["ddqn"]
        # Learning from scratch is a fair rival only if its exploration ends well before the run does.
        exploration = {"explore_steps": max(plan.steps * 3 // 10, 1)} if plan.steps < 10_000 else {}
        return cls(family, _entrants(family, chosen, shared, {"ddqn": exploration}), plan)

    def describe(self) -> dict[str, Any]:
        """Return a configuration, in TOML's types, that reruns this experiment from its output folder."""
        family = {entry.name: getattr(self.family, entry.name) for entry in dataclasses.fields(Family)}
        del family["settings"], family["methods"]  # They are resolved into the methods.
        family["gamma"] = self.family.discount
        files = [SOURCES_FILE] if self.family.in_memory else self.family.source_files
        family["sources"] = files[0] if len(files) == 1 else files or None
        methods = {x.label: {"method": x.own or x.method.name, **dict(x.settings)} for x in self.entrants}
        plan = self.plan.model_dump(exclude=None if self.plan.eval_every else {"eval_episodes"})
        return plain({"format_version": FORMAT_VERSION, **plan, "family": family, "methods": methods})


def read_config(target: PathLike) -> dict[str, Any]:
    """Read a TOML file or a preset, or return the configuration for a built-in family's name."""
    path = Path(presets.located(str(target)))
    if path.suffix.lower() != ".toml" and (str(target).lower() in families.names() or not path.is_file()):
        return {"family": str(target)}
    config = recased(read_toml(path), _KEYS, str(path))
    if isinstance(config.get("family"), dict):
        config["family"] = family = recased(config["family"], ["sources"], "The family")
        if "sources" in family:  # Files are named relative to the configuration.
            family["sources"] = _beside(path.parent, family["sources"])
    return config


def _beside(folder: Path, files: Any) -> Any:
    if isinstance(files, list):
        return [_beside(folder, file) for file in files]
    if not isinstance(files, str) or files in families.names():
        return files
    return str((folder / Path(files).expanduser()).resolve())


def override(config: dict[str, Any], *assignments: str) -> None:
    """Apply ``key=value``. A dotted key names a place in the configuration; any other a shared setting."""
    for assignment in assignments:
        _assign(config, *read_assignment(assignment))


def _assign(config: dict[str, Any], keys: list[str], value: Any) -> None:
    if keys[0].lower() not in _KEYS:
        keys.insert(0, "settings")
    keys[0] = keys[0].lower()
    *parents, name = keys
    if parents[:1] == ["family"]:
        config["family"] = family_table(config.get("family", {}))
    elif parents[:1] == ["methods"]:
        shared = table(config.get("settings", {}), "settings")
        listed = config.get("methods") or family_table(config.get("family", {})).get("methods")
        config["methods"] = labelled(listed or default_methods(shared))
        if len(parents) > 1:
            require_known(parents[1], config["methods"], "label")
    for parent in parents:
        config[parent] = table(config.get(parent, {}), parent)
        config = config[parent]
    config[name] = value


def default_methods(settings: Mapping[str, Any]) -> list[str]:
    """Name the methods that answer whether transfer helps: ours, the obvious way, and none."""
    return [default_method(settings), "ft-greedy", "ddqn"]


def labelled(methods: Methods) -> dict[str, dict[str, Any]]:
    """Bring a name, a list of names or a table by label to the form ``{label: {"method": ..., ...}}``."""
    if not isinstance(methods, Mapping):
        listed = list(methods) if isinstance(methods, list | tuple) else [methods]
        labels: list[Any] = [getattr(method, "__name__", method) for method in listed]
        if not all(isinstance(label, str) for label in labels):
            raise ValueError(f"methods must be names, classes or a table by label, got {methods!r:.200}.")
        methods = dict(zip(labels, listed, strict=True))
        if any(methods[label] != method for label, method in zip(labels, listed, strict=True)):
            raise ValueError(f"Two of the methods {labels} have one name. Give them labels.")
    if len(methods) > MOST_METHODS:
        raise ValueError(f"There are more methods than the limit of {MOST_METHODS:,}.")
    for label in table(methods, "methods"):
        if not (label.strip() and label.isprintable() and len(label) <= 200):
            raise ValueError(f"A label is one line of 1 to 200 characters, got {label!r:.220}.")
    return {
        label: {"method": label}
        | (recased(entry, ["method"], label) if isinstance(entry, Mapping) else {"method": entry})
        for label, entry in methods.items()
    }


def as_family(family: Any) -> Family:
    """Accept a family, a built-in name or a TOML table."""
    return family if isinstance(family, Family) else Family.parse(family)


def _entrants(
    family: Family,
    methods: Methods,
    shared: Mapping[str, Any],
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Entrant]:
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
    entrants = []
    for label, method in chosen.items():
        method = dataclasses.replace(method, defaults={**method.defaults, **(defaults or {}).get(label, {})})
        names = method.setting_names
        given = recased(families.settings_for(family.settings, method.key), names, "family.settings")
        given |= {key: value for key, value in shared.items() if key in names}
        given |= recased(entries[label], names, label)
        entrants.append(Entrant(label, method, method.settings(given, family.pool)))
    return entrants
