"""The unit of an experiment's work: one method on a fixed range of runs, saved whole when done."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pyro_vt.core.storage import State, load_state, reading
from pyro_vt.experiments.experiment import Experiment

TABLES = ("episodes", "metrics", "evaluations", "trust", "diagnostics")
CHECKPOINT = "chunk checkpoint"


class Chunk(NamedTuple):
    """An entrant's position in the experiment, and its runs."""

    entrant: int
    runs: range

    def path(self, folder: Path) -> Path:
        """Return where the chunk is saved."""
        return folder / "chunks" / f"{self.entrant}-{self.runs.start}.safetensors"

    def checkpoints(self, folder: Path) -> tuple[Path, Path]:
        """Return where the chunk is kept while in progress: before any run has failed, and after.

        A failed run is tried again from the first.
        """
        return self.path(folder).with_suffix(".checkpoint"), self.path(folder).with_suffix(".checkpoint-rest")


def chunks_of(experiment: Experiment) -> list[Chunk]:
    """Divide an experiment. The division depends on its configuration alone."""
    runs, size = experiment.plan.runs, experiment.plan.chunk_runs
    ranges = [range(start, min(start + size, runs)) for start in range(0, runs, size)]
    return [Chunk(entrant, own) for entrant in range(len(experiment.methods)) for own in ranges]


def load_chunk(path: Path, kind: str = "chunk") -> State:
    """Read a saved chunk, or with the kind `CHECKPOINT` one in progress."""
    import pandas as pd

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


def failed_runs(state: Mapping[str, Any]) -> list[int]:
    """List the runs of a saved chunk that are still to be done."""
    return [entry["run"] for entry in state["unfinished"] if entry["failed"]]


def joined(parts: Iterable[Any]) -> State:
    """Join data frames or stored tables into one stored table: an array for each column, sorted by run."""
    import pandas as pd

    if not (frames := [frame for frame in map(pd.DataFrame, parts) if len(frame)]):
        return {}
    whole = pd.concat(frames).sort_values("run", kind="stable")
    return {name: whole[name].to_numpy() for name in whole.columns if name != "method"}


def merged(earlier: State, retried: State) -> State:
    """Join a chunk that has failed runs with a second try at those."""
    tables = {name: joined([earlier[name], retried[name]]) for name in TABLES}
    unfinished = [entry for entry in earlier["unfinished"] if not entry["failed"]] + retried["unfinished"]
    return retried | tables | {"unfinished": unfinished, "seconds": earlier["seconds"] + retried["seconds"]}
