"""The unit of an experiment's work: one method on a fixed range of runs, saved whole when done."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pyro_vt.core.storage import State, load_state, reading
from pyro_vt.experiments.config import Experiment

if TYPE_CHECKING:
    import pandas as pd

TABLES = ("episodes", "metrics", "evaluations", "trust", "diagnostics")


class Chunk(NamedTuple):
    """An entrant's position in the experiment, and its runs."""

    entrant: int
    runs: range

    def path(self, folder: Path) -> Path:
        """Return where the chunk is saved."""
        return folder / "chunks" / f"{self.entrant}-{self.runs.start}.safetensors"


def chunks_of(experiment: Experiment) -> list[Chunk]:
    """Divide an experiment. The division depends on its configuration alone."""
    runs, size = experiment.plan.runs, experiment.plan.chunk_runs
    ranges = [range(start, min(start + size, runs)) for start in range(0, runs, size)]
    return [Chunk(entrant, own) for entrant in range(len(experiment.entrants)) for own in ranges]


def load_chunk(path: Path) -> State:
    """Read a saved chunk."""
    import pandas as pd

    optional: State = {"unfinished": [], "evaluations": {}, "trust": {}, "diagnostics": {}}
    try:
        state = optional | load_state(path, "chunk")
        with reading(path, "chunk"):
            for name in (*TABLES, "runs"):
                pd.DataFrame(state[name])
            return state | {"label": str(state["label"]), "seconds": float(state["seconds"])}
    except ValueError as error:
        raise ValueError(
            f"{error} Without that file, the experiment's command does its runs again."
        ) from None


def failed_runs(state: Mapping[str, Any]) -> list[int]:
    """List the runs of a saved chunk that are still to be done."""
    return [entry["run"] for entry in state["unfinished"] if entry["failed"]]


def as_columns(table: "pd.DataFrame") -> State:
    """Put one of a chunk's `TABLES` in its stored form."""
    return {name: table[name].to_numpy() for name in table.columns if name != "method" and len(table)}


def merged(earlier: State, retried: State) -> State:
    """Join a chunk that has failed runs with a second try at those."""
    import pandas as pd

    tables = {}
    for name in TABLES:
        parts = [pd.DataFrame(state[name]) for state in (earlier, retried) if state[name]]
        tables[name] = as_columns(pd.concat(parts).sort_values("run", kind="stable")) if parts else {}
    unfinished = [entry for entry in earlier["unfinished"] if not entry["failed"]] + retried["unfinished"]
    return retried | tables | {"unfinished": unfinished, "seconds": earlier["seconds"] + retried["seconds"]}
