"""An experiment's output folder, which never mixes two experiments or overwrites anything else."""

import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import tomli_w

from pyro_vt.core.seeds import Seed
from pyro_vt.core.storage import State, atomic, require_version
from pyro_vt.experiments.chunks import CHECKPOINT, Chunk, chunks_of, load_chunk
from pyro_vt.experiments.config import SOURCES_FILE, plain, read_toml, unimportable
from pyro_vt.experiments.describing import fingerprint
from pyro_vt.experiments.experiment import Experiment

CONFIG_FILE = "config.toml"
OURS = (
    *(CONFIG_FILE, SOURCES_FILE, "chunks", "tensorboard", "summary.json", "curves.png"),
    *("episodes.csv", "evaluations.csv", "trust.csv", "unfinished.csv"),
)


def stored_config(folder: Path) -> dict[str, Any]:
    """Read the resolved configuration that an experiment left in its folder."""
    path = folder / CONFIG_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no experiment: it has no {CONFIG_FILE}.")
    config = read_toml(path)
    kinds = {"format_version": int, "runs": int, "steps": int, "family": dict, "methods": dict}
    if isinstance(config.get("format_version"), int):
        try:
            require_version(config["format_version"])
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: {error}.") from None
    if not all(isinstance(config.get(key), kind) for key, kind in kinds.items()):
        raise ValueError(f"{path} was not written by an experiment, so {folder} is not one's output folder.")
    return config


def saved_chunks(folder: Path, experiment: Experiment) -> dict[Chunk, State]:
    """Return the chunks that are in `folder`, which must hold this experiment or none of our files."""
    if (folder / CONFIG_FILE).exists():
        if differing := _differences(_comparable(stored_config(folder)), _comparable(experiment.describe())):
            _refuse(folder, f"another experiment (differing in {', '.join(differing[:5])})")
    elif taken := [
        name for name in OURS if (folder / name).exists() and not _is_given(folder, name, experiment)
    ]:
        _refuse(folder, f"{taken[0]}, which this experiment did not write")
    paths = {chunk: chunk.path(folder) for chunk in chunks_of(experiment)}
    return {chunk: load_chunk(path) for chunk, path in paths.items() if path.exists()}


def _is_given(folder: Path, name: str, experiment: Experiment) -> bool:
    """Say whether a file is among the experiment's own sources, which are only read."""
    return str(folder / name) in experiment.family.source_files


def require_same_work(folder: Path, saved: Mapping[Chunk, State], experiment: Experiment) -> None:
    """Raise if a chunk, saved or in progress, was made on other tasks or with other sources."""
    family, paths = (
        experiment.family,
        (x for chunk in chunks_of(experiment) for x in chunk.checkpoints(folder)),
    )
    sources = fingerprint(family.pool)
    for state in chain(saved.values(), (load_chunk(path, CHECKPOINT) for path in paths if path.exists())):
        if state["sources"] != sources:
            _refuse(folder, "runs that were made with other sources")
        for run in state["runs"]:
            if _text(run["task"]) != _text(family.target(Seed(experiment.plan.seed, run["run"]))):
                _refuse(folder, f"runs on other tasks (run {run['run']} had {run['task']})")


def claim(folder: Path, experiment: Experiment) -> None:
    """Write what reruns the experiment: its configuration, and sources that are in no file."""
    config = experiment.describe()
    if config["family"].get("sources") == str(folder / SOURCES_FILE):
        config["family"]["sources"] = SOURCES_FILE  # So that the folder can be moved.
    note = "# Only the script that wrote this file can rerun it: some of its code has no import path.\n"
    with atomic(folder / CONFIG_FILE) as temporary:
        temporary.write_text((note if unimportable(config) else "") + tomli_w.dumps(config), encoding="utf-8")
    if experiment.family.in_memory and experiment.family.pool is not None:
        experiment.family.pool.save(folder / SOURCES_FILE)


def tidy(folder: Path) -> None:
    """Remove what killed processes left half written."""
    for path in [*folder.glob(".????????.partial.*"), *folder.glob("chunks/.????????.partial.*")]:
        path.unlink(missing_ok=True)


def _refuse(folder: Path, held: str) -> None:
    raise ValueError(f"{folder} holds {held}. Choose another folder.")


def _comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Sources are known by their weights, so their files may move. Labels' order names the chunks."""
    config = {**config, "format_version": None}
    family = config["family"] | {"sources": bool(config["family"].get("sources"))}
    return {**config, "family": family, "the list of methods": list(config["methods"])}


def _differences(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    keys = []
    for key in {**found, **wanted}:
        old, new = found.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            keys += [f"{key}.{inner}" for inner in _differences(old, new)]
        elif _text(old) != _text(new) and old != new:
            keys.append(key)
    return keys


def _text(value: Any) -> str:
    return json.dumps(plain(value), sort_keys=True, default=str)
