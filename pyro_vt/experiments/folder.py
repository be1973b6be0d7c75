"""An experiment's output folder, which never mixes two experiments or overwrites anything else.

The unit of work is a chunk: one method on a range of runs, saved whole when it is done.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import pandas as pd
import tomli_w

from pyro_vt.core.seeds import Seed
from pyro_vt.core.storage import (
    FORMAT_VERSION,
    State,
    atomic,
    load_state,
    reading,
    require_version,
    save_state,
)
from pyro_vt.experiments.config import SOURCES_FILE, plain, read_toml, unimportable
from pyro_vt.experiments.family import recorded

if TYPE_CHECKING:
    from pyro_vt.experiments.experiment import Experiment

CONFIG_FILE = "config.toml"
OURS = (
    *(CONFIG_FILE, SOURCES_FILE, "chunks", "tensorboard", "summary.json", "curves.png"),
    *("episodes.csv", "evaluations.csv", "trust.csv", "unfinished.csv"),
)
TABLES = ("episodes", "cuts", "windows", "metrics", "evaluations", "trust", "diagnostics")
CHECKPOINT = "chunk checkpoint"


class Chunk(NamedTuple):
    """A method's position in the experiment, and its runs."""

    method: int
    runs: range

    def path(self, folder: Path) -> Path:
        """Return where the chunk is saved."""
        return folder / "chunks" / f"{self.method}-{self.runs.start}.safetensors"

    def checkpoints(self, folder: Path) -> tuple[Path, Path]:
        """Return where the chunk is kept while in progress: before any run has failed, and after.

        A failed run is tried again from the first.
        """
        return self.path(folder).with_suffix(".checkpoint"), self.path(folder).with_suffix(".checkpoint-rest")

    def journal(self, folder: Path) -> Path:
        """Return where its paid steps are kept while it is in progress."""
        return self.path(folder).with_suffix(".journal")


class Folder:
    """The folder of an experiment. It must hold none of our files, or fewer runs or methods of this one.

    Attributes:
        saved: The chunks that are done, apart from any failed runs.
    """

    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path, self.experiment = path, experiment
        if (path / CONFIG_FILE).exists():
            if differing := _differences(*_comparable(stored_config(path), experiment)):
                self._refuse(f"another experiment (differing in {', '.join(differing[:5])})")
        else:
            for name in OURS:  # The experiment's own sources are only read.
                if (path / name).exists() and str(path / name) not in experiment.family.named_sources:
                    self._refuse(f"{name}, which this experiment did not write")
        self.saved: dict[Chunk, State] = {}
        self._begun: dict[Chunk, State] = {}
        for file in [*path.glob("chunks/[0-9]*-[0-9]*.checkpoint*"), *chunk_files(path)]:
            done = file.suffix == ".safetensors"
            state = load_chunk(file, "chunk" if done else CHECKPOINT)
            method, first = _place(file)
            chunk = Chunk(method, range(first, first + len(state["runs"])))
            self._begun[chunk] = {key: state[key] for key in ("sources", "runs")}
            if done:
                self.saved[chunk] = state

    def remaining(self) -> dict[Chunk, list[int]]:
        """Give the runs that are still to be done, by chunk. A chunk that was begun keeps its size."""
        plan, begun = self.experiment.plan, {(x.method, x.runs.start): x for x in self._begun}
        remaining = {}
        for method in range(len(self.experiment.methods)):
            start = 0
            while start < plan.runs:
                stop = min(start - start % plan.chunk_runs + plan.chunk_runs, plan.runs)
                chunk = begun.get((method, start), Chunk(method, range(start, stop)))
                remaining[chunk] = _failed(self.saved[chunk]) if chunk in self.saved else list(chunk.runs)
                start = chunk.runs.stop
        return {chunk: runs for chunk, runs in remaining.items() if runs}

    def require_same_work(self, experiment: Experiment) -> None:
        """Raise if a chunk, saved or in progress, was made on other tasks or with other sources."""
        family = experiment.family
        for state in self._begun.values():
            if state["sources"] != family.sources_digest and state["sources"] != _digest_in_1(family.pool):
                self._refuse("runs that were made with other sources")
            for run in state["runs"]:
                target = family.target(Seed(experiment.plan.seed, run["run"]))
                if _text(run["task"]) != _text(recorded(target)):
                    self._refuse(f"runs on other tasks (run {run['run']} had {run['task']})")

    def claim(self) -> None:
        """Write what reruns the experiment: its configuration, and sources that are in no file."""
        config, family = self.experiment.describe(self.path), self.experiment.family
        note = "# Only the script that wrote this file can rerun it: some of its code has no import path.\n"
        with atomic(self.path / CONFIG_FILE) as temporary:
            temporary.write_text((note if unimportable(config) else "") + tomli_w.dumps(config), "utf-8")
        if family.in_memory and family.pool is not None:
            family.pool.save(self.path / SOURCES_FILE)

    def save(self, chunk: Chunk, state: State) -> None:
        """Store a chunk, or a second try at its failed runs, and remove the files that it no longer needs."""
        if earlier := self.saved.get(chunk):
            stopped = [entry for entry in earlier["unfinished"] if not entry["failed"]]
            state = state | {name: joined([earlier[name], state[name]]) for name in TABLES}
            state |= {
                "unfinished": stopped + state["unfinished"],
                "seconds": earlier["seconds"] + state["seconds"],
            }
        save_state(chunk.path(self.path), "chunk", state)
        before_failures, after = chunk.checkpoints(self.path)
        for path in [after] if _failed(state) else [after, chunk.journal(self.path), before_failures]:
            path.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove what killed processes left half written."""
        for path in [*self.path.glob(".????????.partial.*"), *self.path.glob("chunks/.????????.partial.*")]:
            path.unlink(missing_ok=True)

    def _refuse(self, held: str) -> NoReturn:
        raise ValueError(f"{self.path} holds {held}. Choose another folder.")


def stored_config(folder: Path) -> dict[str, Any]:
    """Read the resolved configuration that an experiment left in its folder."""
    path = folder / CONFIG_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no experiment: it has no {CONFIG_FILE}.")
    config = read_toml(path)
    kinds = {"format_version": int, "runs": int, "steps": int, "family": dict, "methods": dict}
    if isinstance(config.get("format_version"), int):
        with reading(path, "configuration"):
            require_version(config["format_version"])
    if not all(isinstance(config.get(key), kind) for key, kind in kinds.items()):
        raise ValueError(f"{path} was not written by an experiment, so {folder} is not one's output folder.")
    return config


def chunk_files(folder: Path) -> list[Path]:
    """List the saved chunks, by method and then by run."""
    return sorted(folder.glob("chunks/[0-9]*-[0-9]*.safetensors"), key=_place)


def _place(file: Path) -> tuple[int, int]:
    method, first = map(int, file.stem.split("-"))
    return method, first


def load_chunk(path: Path, kind: str = "chunk") -> State:
    """Read a saved chunk, or with the kind `CHECKPOINT` one in progress."""
    try:
        state = load_state(path, kind)
        with reading(path, kind):
            for name in (*TABLES, "runs", "unfinished"):
                pd.DataFrame(state[name])
            texts = {name: str(state[name]) for name in ("label", "sources")}
            return state | texts | {"seconds": float(state["seconds"])}
    except ValueError as error:
        raise ValueError(
            f"{error} Without that file, the experiment's command does its runs again."
        ) from None


def _failed(state: Mapping[str, Any]) -> list[int]:
    """List the runs of a saved chunk that are still to be done."""
    return [entry["run"] for entry in state["unfinished"] if entry["failed"]]


def joined(parts: Iterable[Any]) -> State:
    """Join data frames or stored tables into one stored table: an array for each column, sorted by run."""
    if not (frames := [frame for frame in map(pd.DataFrame, parts) if len(frame)]):
        return {}
    whole = pd.concat(frames).sort_values("run", kind="stable")
    return {name: whole[name].to_numpy() for name in whole.columns if name != "method"}


def _digest_in_1(sources: Any) -> str:
    """Digest sources as format version 1 did, which knew only Q-networks."""
    digest = hashlib.sha256()
    for source in sources or ():
        weights = b"" if source.weights is None else source.weights.detach().cpu().numpy()
        digest.update(f"{source.name!r} {len(weights)}".encode() + bytes(weights))
    return digest.hexdigest()


def _comparable(stored: Mapping[str, Any], experiment: Experiment) -> list[dict[str, Any]]:
    """Reduce a stored configuration and an experiment's to what the runs that are done depend on.

    Sources are known by their contents, so their files may move. The methods' order names the chunks.
    """
    found, wanted = dict(stored), experiment.describe()
    wanted["runs"] = min(wanted["runs"], found["runs"])
    wanted["methods"] = dict([*wanted["methods"].items()][: len(found["methods"])])
    for method in experiment.methods if found["format_version"] < FORMAT_VERSION else ():
        # A release may add settings and retire others.
        old, new = (x["methods"].get(method.label, {}) for x in (found, wanted))
        for key in old.keys() - {"method", *dict(method.settings)}:
            del old[key]
        for key in new.keys() - old.keys() - method.settings.model_fields_set:
            del new[key]
    for config in (found, wanted):
        config |= dict.fromkeys(["format_version", "measure", "finish_episodes"])
        config["family"] |= {"sources": bool(config["family"].get("sources")), "free_steps": None}
        config["the list of methods"] = list(config["methods"])
    return [found, wanted]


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
