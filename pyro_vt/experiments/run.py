"""Running an experiment: do the chunks that are missing, then gather them."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyro_vt.core.settings import import_extra, table
from pyro_vt.core.storage import PathLike
from pyro_vt.experiments.config import SOURCES_FILE, Methods, Plan, read_config
from pyro_vt.experiments.experiment import Experiment
from pyro_vt.experiments.family import Family, list_hint
from pyro_vt.experiments.folder import Folder
from pyro_vt.experiments.job import Job
from pyro_vt.experiments.report import write_tables
from pyro_vt.experiments.results import Results
from pyro_vt.experiments.solve import solve
from pyro_vt.experiments.workers import check_workers, counter, in_parallel, progress_bar

logger = logging.getLogger(__name__)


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
) -> Results:
    """Compare methods on the same targets, sources and seeds.

    A run whose environment raises or returns NaN is left out with a warning, and listed in
    `Results.unfinished`. The others go on.

    Args:
        experiment: A built-in family's name, a `Family`, a TOML file, or what such a file holds.
        methods: Names or `Learner` classes, or a table from labels to those or to
            ``{"method": name, setting: value}``. By default, the default method beside ``bandit``
            over the frozen sources, and ``ft-greedy`` and ``ddqn`` where they apply.
        out: A folder for the results and for checkpoints. The same call continues where it was stopped,
            and one with more runs, or with more methods at the end, adds those.
        workers: Processes to use; None for one per core. The results do not depend on it.
        scheduler: The address of a Dask scheduler, whose workers are then used instead.
        progress: Show a progress bar.
        callback: Called in the working process after each step of each run, with ``method``, ``run``
            and what `Agent.learn` gives its callback. After an evaluation it also gets the means
            ``evaluation/return`` and so on. Returning False stops that run, which is scored on the steps
            that it took.
        tensorboard: Log the same numbers to the folder ``tensorboard`` in `out`.
        **options: ``runs``, ``steps``, ``seed``, ``measure`` and the other keys of `Plan`, and any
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

    with ExitStack() as stack:
        folder = Folder(
            Path(stack.enter_context(TemporaryDirectory()) if out is None else out).resolve(), parsed
        )
        ready, remaining = _prepare(folder, workers, scheduler, progress), folder.remaining()
        sizes = {chunk: len(runs) for chunk, runs in remaining.items()}
        board, kept = (
            folder.path / "tensorboard" if tensorboard else None,
            None if out is None else folder.path,
        )
        with progress_bar("Learning", sizes, ready.plan.steps, progress) as reporters:
            jobs = [
                (Job(ready, x, runs, reporters[x], callback, board, kept),) for x, runs in remaining.items()
            ]
            with closing(in_parallel(Job.do, jobs, workers, scheduler)) as finished:
                for chunk, state in finished:
                    folder.save(chunk, state)
                    reporters[chunk].note(ready.plan.steps)
        results = dataclasses.replace(Results.load(folder.path), folder=kept)
    _report_failures(results)
    if overtime := results.steps().overtime.sum():
        logger.warning(
            "The runs took %s steps beyond those asked for, to finish and score their last episodes. "
            "finish_episodes = false takes none.",
            f"{overtime:,}",
        )
    if out is not None:
        write_tables(results, folder.path)
        folder.tidy()
    return results


def _prepare(folder: Folder, workers: int | None, scheduler: str | None, progress: bool) -> Experiment:
    """Check all that can be checked, claim the folder, and return the experiment with its sources trained."""
    experiment, family, file = folder.experiment, folder.experiment.family, folder.path / SOURCES_FILE
    if not family.trains:
        folder.require_same_work(experiment)
    experiment.rehearse()
    folder.claim()
    if family.trains:
        if not file.exists():
            with counter("Training sources", progress) as count:
                solve(family, workers=workers, scheduler=scheduler, progress=count, out=file)
        experiment = dataclasses.replace(experiment, family=dataclasses.replace(family, sources=file))
        folder.require_same_work(experiment)
    return experiment


def _report_failures(results: Results) -> None:
    failed = results.unfinished[results.unfinished.failed]
    if failed.empty:
        return
    first = failed.iloc[0]
    task = results.runs[first.run]["task"]
    news = f"The first is run {first.run} of {first.method}, at step {first.step}, on the task {task}."
    if results.episodes.empty:
        raise RunsFailed(f"Every run failed. {news}{list_hint(task)}\n{first.traceback}")
    warnings.warn(
        f"{len(failed)} runs failed and are left out until run again. {news} {first.cause}", stacklevel=3
    )
