"""Configurations as people write them: TOML files, ``--set`` on the command line, and Python values."""

import datetime
import functools
import os
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pyro_vt import presets
from pyro_vt.core import families
from pyro_vt.core.settings import Settings, known_keys, recased, require_known, table
from pyro_vt.core.storage import PathLike
from pyro_vt.experiments.family import NO_PATH, Family, family_table, located

Methods = str | type | Sequence[Any] | Mapping[str, Any]
Measure = Literal["discounted_return", "return", "reward_per_step"]

SOURCES_FILE = "sources.safetensors"
"""Where an output folder keeps sources that the experiment trained, or was given as an object."""
MOST_METHODS = 1_000
MOST_BYTES = 2**20
DEEPEST = 20
"""Levels of tables and lists."""

# Parsing a dotted key takes memory in the square of its parts, so a long one must be found first.
_PART = r"""(?<![\w\\-])(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:{_PART}[ \t]*+\.[ \t]*+){{{DEEPEST}}}")
_HINTS = {
    "\N{NO-BREAK SPACE}": "Replace the no-break space by a plain one.",
    r"=.*\d,\d": "Write decimals with a point.",
    r'".*\\': "Write a path with / or in single quotes.",
    "[\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}]": "Use straight quotes.",
    r"=\s*(True|False|TRUE|FALSE)": "Write true and false in lower case.",
    r"=\s*[A-Za-z]": "Put text in quotes.",
}


class Plan(Settings):
    """How much to run: the top-level keys of a configuration.

    A configuration may have 1 MiB, nested 20 deep. It may ask for 100,000 runs of a billion steps,
    1,000 methods, 10,000 evaluations in a run, and 10,000 sources to train.

    Attributes:
        runs: Independent runs of each method, each with its own target and sources.
        steps: Steps in each run. By default the family's.
        seed: Fixes everything.
        chunk_runs: Runs that advance together and are saved together.
        device: Where tensors live.
        eval_every: Steps between evaluations of the greedy policy, each on a separate environment.
        eval_episodes: Episodes in each evaluation.
        measure: What scores and curves average. By default an episode's discounted return, or the reward
            per step in a task that never ends.
        finish_episodes: Go beyond `steps` until the episode in progress ends, so that it can be scored.
    """

    runs: int = Field(20, ge=1, le=100_000)
    steps: int = Field(ge=1, le=1_000_000_000)
    seed: int = Field(0, ge=0)
    chunk_runs: int = Field(10, ge=1, le=10_000)
    device: str = "cpu"
    eval_every: int | None = Field(None, ge=1)
    eval_episodes: int = Field(10, ge=1, le=10_000)
    measure: Measure | None = None
    finish_episodes: bool = True


KEYS = ("format_version", "family", "methods", "settings", "figure", *Plan.model_fields)


def read_config(target: PathLike) -> dict[str, Any]:
    """Read a TOML file or a preset, or return the configuration for a built-in family's name."""
    path = Path(presets.located(str(target)))
    if path.suffix.lower() != ".toml" and (str(target).lower() in families.names() or not path.is_file()):
        return {"family": str(target)}
    config = recased(read_toml(path), KEYS, str(path))
    if "figure" not in config:  # A figure's script may take keys of its own.
        known_keys(config, KEYS, "experiment")
    if isinstance(config.get("family"), dict):
        config["family"] = family = recased(config["family"], ["sources"], "The family")
        family_table(family)  # A mistyped key is found before the seconds that Torch takes to load.
        if "sources" in family:  # Files are named relative to the configuration.
            family["sources"] = _beside(path.parent, family["sources"])
    return config


def _beside(folder: Path, files: Any) -> Any:
    if isinstance(files, list):
        return [_beside(folder, file) for file in files]
    return located(files, folder) if isinstance(files, str) else files


def read_toml(path: Path) -> dict[str, Any]:
    """Read a file, naming the line and the likely remedy if it is not TOML."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is larger than a configuration's limit of {MOST_BYTES:,} bytes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8 ({error}). Save it in that encoding.") from None
    try:
        return _loads(text)
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:200] if place else ""
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, line)), "")
        raise ValueError(f"{path} is not valid TOML: {error}. {line and repr(line)} {hint}".strip()) from None


def _loads(text: str) -> dict[str, Any]:
    too_deep = ValueError(f"it nests more than {DEEPEST} levels deep")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [table]
    for _ in range(DEEPEST):
        inside = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for items in inside for x in items if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return table


def override(config: dict[str, Any], *assignments: str) -> None:
    """Apply ``key=value``. A dotted key names a place in the configuration; any other a shared setting."""
    for assignment in assignments:
        _assign(config, *_read_assignment(assignment))


def _read_assignment(assignment: str) -> tuple[list[str], Any]:
    """Split ``a.b=value`` into its keys and its value, which is TOML or else plain text.

    A key that holds a dot or an equals sign goes in double quotes.
    """
    part = r'"[^"]*"|[^".=]+'
    found = re.fullmatch(rf"\s*((?:{part})(?:\.(?:{part})){{0,{DEEPEST}}})\s*=(.*)", assignment, re.DOTALL)
    if not found:
        raise ValueError(f"--set takes key=value, got {assignment!r}.")
    keys, text = [key.strip().strip('"') for key in re.findall(part, found[1])], found[2].strip()
    try:
        return keys, _loads(f"value = {text}")["value"]
    except ValueError:
        return keys, text


def _assign(config: dict[str, Any], keys: list[str], value: Any) -> None:
    if keys[0].lower() not in KEYS:
        keys.insert(0, "settings")
    keys[0] = keys[0].lower()
    *parents, name = keys
    if parents[:1] == ["family"]:
        config["family"] = family_table(config.get("family", {}))
    elif parents[:1] == ["methods"]:
        shared = table(config.get("settings", {}), "settings")
        family = as_family(config.get("family", {}))
        config["methods"] = labelled(
            config.get("methods") or family.methods or default_methods(family, shared)
        )
        if len(parents) > 1:
            require_known(parents[1], config["methods"], "label")
    for parent in parents:
        config[parent] = table(config.get(parent, {}), parent)
        config = config[parent]
    config[name] = value


def choose_methods(config: dict[str, Any], choices: Sequence[str]) -> None:
    """Replace the methods by `choices`: labels from the configuration, names, or ``label=name``."""
    known, chosen = labelled(config.get("methods", {})), {}
    for text in choices:
        label, _, name = ("", "", text) if text in known else text.rpartition("=")
        if label in chosen:
            raise ValueError(f"The label {label!r} is given twice.")
        chosen[label or name] = known.get(name, name)
    config["methods"] = chosen


def default_methods(family: Family, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Give the default method, and those of the simple alternatives that the family's sources allow."""
    from pyro_vt.algorithms.methods import default_method

    pool = family.pool
    if pool is None and not family.trains:
        return {"ddqn": {}}
    methods: dict[str, dict[str, Any]] = {default_method(settings): {}}
    if all(source.q is not None for source in pool or ()):
        methods["ft-greedy"] = {}
    if pool is None or pool.spaces.discrete:
        methods["ddqn"] = {}
    return methods | {"bandit": {"updates": 0, "epsilon_start": 0.0, "epsilon_end": 0.0}}  # Frozen sources.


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


def plain(value: Any) -> Any:
    """Convert to TOML's types: None is left out of tables, and code goes by its import path."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, str | bool | int | float | datetime.date | datetime.time):
        return value
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, functools.partial):
        return f"{NO_PATH}{plain(value.func)} with {plain(value.args)} and {plain(value.keywords)}"
    named = value if hasattr(value, "__qualname__") else type(value)
    module, name = named.__module__, named.__qualname__
    found = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))
    return f"{module}:{name}" if found is value and module != "__main__" else f"{NO_PATH}{module}:{name}"


def unimportable(value: Any) -> list[str]:
    """List the code that `plain` found no import path for: lambdas, objects, and a script's own."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return list(dict.fromkeys(name for item in items for name in unimportable(item)))
    return [value.replace(NO_PATH, "")] if isinstance(value, str) and NO_PATH in value else []
