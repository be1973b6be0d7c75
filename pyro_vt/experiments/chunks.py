"""The unit of an experiment's work: one method on a fixed range of runs, saved whole when done."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pyro_vt.core.learner import Steps
from pyro_vt.core.loop import Loop
from pyro_vt.core.seeds import Seed
from pyro_vt.core.storage import save_state
from pyro_vt.core.world import time_limit
from pyro_vt.experiments.config import Experiment

LEAST_OVERTIME = 1_000
"""With no time limit, the last episode may run this long, or as long again as the run."""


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


def do_chunk(experiment: Experiment, chunk: Chunk, folder: Path, progress: Callable[[int], None]) -> None:
    """Run a chunk and save it. `progress` is told the steps taken so far."""
    family, plan, entrant = experiment.family, experiment.plan, experiment.entrants[chunk.entrant]
    seeds = [Seed(plan.seed, run) for run in chunk.runs]
    started = time.process_time()
    setup = family.setup(seeds, plan.device)
    loop = Loop(entrant.method.learner.build(setup, entrant.settings), entrant.label, family.window)
    history = loop.history
    loop.run(plan.steps, lambda _: progress(history.steps))
    seconds = time.process_time() - started
    metrics = history.metrics
    _finish_episodes(loop, family.window or time_limit(setup.envs[0]) or max(plan.steps, LEAST_OVERTIME))
    episodes = history.episodes.query(f"end_step - length < {plan.steps}")
    runs = [
        {"run": seed.run, "task": family.target(seed), "sources": getattr(sources, "names", [])}
        for seed, sources in zip(seeds, setup.sources, strict=True)
    ]
    tables = {"episodes": episodes, "metrics": metrics}
    columns = {
        name: {column: table[column].to_numpy() for column in table.columns[1:]} if len(table) else {}
        for name, table in tables.items()
    }
    save_state(
        chunk.path(folder), "chunk", {"label": entrant.label, "seconds": seconds, "runs": runs, **columns}
    )
    for env in setup.envs:
        env.close()


def _finish_episodes(loop: Loop, most: int) -> None:
    """Let each run's episode in progress end, so that its steps can be scored."""
    unfinished = {run for run, (length, *_) in enumerate(loop.history.open) if length}

    def any_left(_: Steps) -> bool:
        unfinished.difference_update(run for run, (length, *_) in enumerate(loop.history.open) if not length)
        return bool(unfinished)

    if unfinished:
        loop.run(most, any_left)
    for run in unfinished:
        loop.history.close(run)
