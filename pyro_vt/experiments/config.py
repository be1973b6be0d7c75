"""An experiment's description: read from TOML or Python, checked, and written back resolved."""

import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from pyro_vt import families, presets
from pyro_vt.agents.methods import Method, default_method
from pyro_vt.core.settings import Settings, require_known
from pyro_vt.core.storage import FORMAT_VERSION, PathLike, require_version
from pyro_vt.experiments.family import Family

Methods = str | Sequence[Any] | Mapping[str, Any]


class Plan(Settings):
    """How much to run.

    Attributes:
        runs: Independent runs of each method, each with its own target and sources.
        steps: Steps in each run. By default the family's.
        seed: Fixes everything.
        chunk_runs: Runs that advance together and are saved together.
        device: Where tensors live.
    """

    runs: int = Field(20, ge=1, le=100_000)
    steps: int = Field(ge=1, le=1_000_000_000)
    seed: int = Field(0, ge=0)
    chunk_runs: int = Field(10, ge=1)
    device: str = "cpu"


@dataclass(frozen=True)
class Entrant:
    """One labelled method of an experiment, with every setting resolved."""

    label: str
    method: Method
    settings: Settings


@dataclass(frozen=True)
class Experiment:
    """A family, the methods to compare on it, and a plan."""

    family: Family
    entrants: Sequence[Entrant]
    plan: Plan

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Experiment":
        """Check a configuration with the keys ``family``, ``methods``, ``settings`` and those of `Plan`."""
        config = dict(config)
        config.pop("figure", None)  # Only `reproduce` reads it.
        require_version(config.pop("format_version", FORMAT_VERSION))
        for key in config:
            require_known(key, ["family", "methods", "settings", *Plan.model_fields], "experiment key")
        if "family" not in config:
            raise ValueError(f'An experiment needs a family, such as family = "{families.names()[0]}".')
        family = as_family(config.pop("family"))
        shared = config.pop("settings", {})
        entrants = _entrants(family, config.pop("methods", None) or default_method(shared), shared)
        return cls(family, entrants, Plan.parse({"steps": family.steps, **config}, "experiment key"))

    def describe(self) -> dict[str, Any]:
        """Return a configuration, in TOML's types, that reruns this experiment."""
        family = {entry.name: getattr(self.family, entry.name) for entry in dataclasses.fields(Family)}
        del family["settings"]  # They are resolved into the methods.
        methods = {x.label: {"method": x.method.name, **dict(x.settings)} for x in self.entrants}
        return _plain(
            {"format_version": FORMAT_VERSION, **dict(self.plan), "family": family, "methods": methods}
        )


def read_config(target: PathLike) -> dict[str, Any]:
    """Read a TOML file or a preset, or return the configuration for a built-in family's name."""
    path = Path(presets.located(str(target)))
    if path.suffix.lower() != ".toml":
        return {"family": str(target)}
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    family = config.get("family")
    if isinstance(family, dict) and "sources" in family:  # Files are named relative to the configuration.
        family["sources"] = _beside(path.parent, family["sources"])
    return config


def _beside(folder: Path, files: Any) -> Any:
    if isinstance(files, list):
        return [_beside(folder, file) for file in files]
    return files if files in families.names() else str((folder / files).resolve())


def override(config: dict[str, Any], assignment: str) -> None:
    """Apply ``key=value``. A dotted key names a place in the configuration; any other a shared setting."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise ValueError(f"--set takes key=value, got {assignment!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    *parents, name = key.split(".")
    if parents[:1] == ["family"] and isinstance(config.get("family"), str):
        config["family"] = {"extends": config["family"], "name": config["family"]}
    if parents[:1] == ["family"]:
        config["family"] = families.extended(config.get("family", {}))
    elif parents[:1] == ["methods"] and len(parents) > 1:
        config["methods"] = labelled(config.get("methods") or default_method(config.get("settings", {})))
        require_known(parents[1], config["methods"], "label")
    elif parents[:1] != ["settings"] and (parents or name not in Plan.model_fields):
        parents.insert(0, "settings")
    for parent in parents:
        config = config.setdefault(parent, {})
    config[name] = value


def labelled(methods: Methods) -> dict[str, dict[str, Any]]:
    """Bring a name, a list of names or a table by label to the form ``{label: {"method": ..., ...}}``."""
    if isinstance(methods, str | type):
        methods = [methods]
    if not isinstance(methods, Mapping):
        methods = {getattr(method, "__name__", method): method for method in methods}
    return {
        label: {"method": label, **entry} if isinstance(entry, Mapping) else {"method": entry}
        for label, entry in methods.items()
    }


def as_family(family: Any) -> Family:
    """Accept a family, a built-in name or a TOML table."""
    if isinstance(family, str):
        return Family.builtin(family)
    return family if isinstance(family, Family) else Family.parse(family)


def _entrants(family: Family, methods: Methods, shared: Mapping[str, Any]) -> list[Entrant]:
    entries = labelled(methods)
    chosen = {label: Method.named(entry.pop("method")) for label, entry in entries.items()}
    used = {name for method in chosen.values() for name in method.learner.settings_type.model_fields}
    for key in shared:
        try:
            require_known(key, used, "setting")
        except ValueError as error:
            raise ValueError(f"None of the methods {', '.join(chosen)} uses {key!r}. {error}") from None
    entrants = []
    for label, method in chosen.items():
        given = families.settings_for(family.settings, method.key)
        given |= {key: value for key, value in shared.items() if method.uses(key)} | entries[label]
        entrants.append(Entrant(label, method, method.settings(given, family.pool)))
    return entrants


def _plain(value: Any) -> Any:
    """Convert to TOML's types: None is left out, and code goes by its import path."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Path):
        return str(value.resolve())
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
