"""Running an experiment: do the chunks that are missing, then gather them."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pyro_vt.core.settings import import_extra, table
from pyro_vt.core.storage import PathLike, State, save_state
from pyro_vt.experiments import folder as folders
from pyro_vt.experiments.chunks import Chunk, chunks_of, failed_runs, merged
from pyro_vt.experiments.config import SOURCES_FILE, Methods, Plan, read_config
from pyro_vt.experiments.experiment import Experiment
from pyro_vt.experiments.family import Family, list_hint
from pyro_vt.experiments.progress import counter, progress_bar
from pyro_vt.experiments.workers import check_workers, in_parallel

if TYPE_CHECKING:
    from pyro_vt.experiments.results import Results


class RunsFailed(RuntimeError):
    """No run of an experiment could be finished."""


def run(
    experiment: PathLike | Family | Mapping[str, Any],
    methods: Methods | None = None,
    *,
    out: PathLike | None = None,
    workers: int | None = 1,
    scheduler: str | None = None,
    progress: bool = False,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    tensorboard: bool = False,
    **options: Any,
) -> "Results":
    """Compare methods on the same targets, sources and seeds.

    A run whose environment raises or returns NaN is left out with a warning, and listed in
    `Results.unfinished`. The others go on.

    Args:
        experiment: A built-in family's name, a `Family`, a TOML file, or what such a file holds.
        methods: Names or `Learner` classes, or a table from labels to those or to
            ``{"method": name, setting: value}``. By default, the default method beside ``ft-greedy``
            and ``ddqn``.
        out: A folder for the results and for checkpoints. The same call continues where it was stopped.
        workers: Processes to use; None for one per core. The results do not depend on it.
        scheduler: The address of a Dask scheduler, whose workers are then used instead.
        progress: Show a progress bar.
        callback: Called in the working process after each step of each run, with ``method``, ``run``
            and what `Agent.learn` gives its callback. After an evaluation it also gets the means
            ``evaluation/return`` and so on. Returning False stops that run.
        tensorboard: Log the same numbers to the folder ``tensorboard`` in `out`.
        **options: ``runs``, ``steps``, ``seed``, ``eval_every`` and the other keys of `Plan`, and any
            setting, which goes to every method that has it.
    """
    if isinstance(experiment, Family):
        experiment = {"family": experiment}
    config = dict(experiment) if isinstance(experiment, Mapping) else read_config(experiment)
    config |= {key: options.pop(key) for key in Plan.model_fields if key in options}
    config["settings"] = table(config.get("settings", {}), "settings") | options
    if methods is not None:
        config["methods"] = methods
    parsed = Experiment.parse(config)
    if tensorboard:
        if out is None:
            raise ValueError("tensorboard writes into the output folder, so it needs out.")
        import_extra("tensorboard", "tensorboard")
    check_workers(workers, scheduler)

    from pyro_vt.experiments.outputs import write_outputs
    from pyro_vt.experiments.results import Results

    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()) if out is None else out).resolve()
        work = _Work(folder, workers, scheduler, progress)
        work.complete(
            *work.prepare(parsed),
            callback=callback,
            tensorboard=folder / "tensorboard" if tensorboard else None,
            folder=None if out is None or scheduler else folder,  # A cluster's workers may not see it.
        )
        results = Results.load(folder)
    if out is None:
        results = dataclasses.replace(results, folder=None)
    failed = results.unfinished[results.unfinished.failed]
    if len(failed):
        first = failed.iloc[0]
        task = results.runs[first.run]["task"]
        news = f"The first is run {first.run} of {first.method}, at step {first.step}, on the task {task}."
        if results.episodes.empty:
            raise RunsFailed(f"Every run failed. {news}{list_hint(task)}\n{first.traceback}")
        warnings.warn(
            f"{len(failed)} runs failed and are left out until run again. {news} {first.cause}",
            stacklevel=2,
        )
    if out is not None:
        write_outputs(results, folder)
        folders.tidy(folder)
    return results


@dataclasses.dataclass(frozen=True)
class _Work:
    folder: Path
    workers: int | None
    scheduler: str | None
    shown: bool

    def prepare(self, experiment: Experiment) -> tuple[Experiment, dict[Chunk, State]]:
        """Check all that can be checked, claim the folder, and train any sources."""
        from pyro_vt.experiments.preflight import preflight
        from pyro_vt.experiments.solve import solve

        folder, family = self.folder, experiment.family
        saved = folders.saved_chunks(folder, experiment)
        if not family.trains:
            folders.require_same_work(folder, saved, experiment)
        preflight(experiment)
        folders.claim(folder, experiment)
        if family.trains:
            if not (folder / SOURCES_FILE).exists():
                with counter("Training sources", self.shown) as count:
                    out = folder / SOURCES_FILE
                    solve(family, workers=self.workers, scheduler=self.scheduler, progress=count, out=out)
            family = dataclasses.replace(family, sources=folder / SOURCES_FILE)
            experiment = dataclasses.replace(experiment, family=family)
            folders.require_same_work(folder, saved, experiment)
        return experiment, saved

    def complete(self, experiment: Experiment, saved: Mapping[Chunk, State], **options: Any) -> None:
        """Do the chunks that are not saved, and the failed runs of those that are; see `Job`."""
        from pyro_vt.experiments.trial import Job, do_chunk

        wanted = {x: failed_runs(saved[x]) if x in saved else x.runs for x in chunks_of(experiment)}
        sizes = {chunk: len(runs) for chunk, runs in wanted.items() if runs}
        with progress_bar("Learning", sizes, experiment.plan.steps, self.shown) as reporters:
            jobs = [(Job(experiment, x, wanted[x], reporters[x], **options),) for x in sizes]
            with closing(in_parallel(do_chunk, jobs, self.workers, self.scheduler)) as finished:
                for chunk, state in finished:
                    state = merged(saved[chunk], state) if chunk in saved else state
                    save_state(chunk.path(self.folder), "chunk", state)
                    before_failures, after = chunk.checkpoints(self.folder)
                    after.unlink(missing_ok=True)
                    if not failed_runs(state):
                        before_failures.unlink(missing_ok=True)
                    reporters[chunk].note(experiment.plan.steps)
