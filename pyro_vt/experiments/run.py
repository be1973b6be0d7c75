"""Running an experiment: do the chunks that are missing, then gather them."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from pyro_vt.core.storage import PathLike, atomic
from pyro_vt.experiments.chunks import chunks_of, do_chunk
from pyro_vt.experiments.config import Experiment, Methods, Plan, read_config
from pyro_vt.experiments.family import Family
from pyro_vt.experiments.progress import progress_bar
from pyro_vt.experiments.results import Results
from pyro_vt.experiments.workers import in_parallel


def run(
    experiment: PathLike | Family | Mapping[str, Any],
    methods: Methods | None = None,
    *,
    out: PathLike | None = None,
    workers: int | None = 1,
    progress: bool = False,
    **options: Any,
) -> Results:
    """Compare methods on the same targets, sources and seeds.

    Args:
        experiment: A built-in family's name, a `Family`, a TOML file, or what such a file holds.
        methods: Names, or a table from labels to names or to ``{"method": name, setting: value}``.
        out: A folder for the results. Running again with the same one does only what is missing.
        workers: Processes to use; None for one per core. The results do not depend on it.
        progress: Show a progress bar.
        **options: ``runs``, ``steps``, ``seed`` and the other keys of `Plan`, and any setting, which
            goes to every method that has it.
    """
    if isinstance(experiment, Family):
        experiment = {"family": experiment}
    config = dict(experiment) if isinstance(experiment, Mapping) else read_config(experiment)
    config |= {key: options.pop(key) for key in Plan.model_fields if key in options}
    config["settings"] = {**config.get("settings", {}), **options}
    if methods is not None:
        config["methods"] = methods
    parsed = Experiment.parse(config)
    if out is None:
        with TemporaryDirectory() as folder:
            return _complete(parsed, Path(folder), workers, progress)
    results = _complete(parsed, Path(out).resolve(), workers, progress)
    results.write(Path(out))
    return results


def _complete(experiment: Experiment, folder: Path, workers: int | None, shown: bool) -> Results:
    description = experiment.describe()
    _claim(folder, description)
    chunks = chunks_of(experiment)
    missing = [chunk for chunk in chunks if not chunk.path(folder).exists()]
    runs = {job: len(chunk.runs) for job, chunk in enumerate(missing)}
    with progress_bar("Learning", runs, experiment.plan.steps, shown) as reporters:
        jobs = [(experiment, chunk, folder, reporters[job]) for job, chunk in enumerate(missing)]
        list(in_parallel(do_chunk, jobs, workers))
    return Results.from_chunks(description, [chunk.path(folder) for chunk in chunks])


def _claim(folder: Path, description: dict[str, Any]) -> None:
    """Write the configuration, unless the folder belongs to another experiment."""
    path = folder / "config.toml"
    if not path.exists():
        with atomic(path) as temporary:
            temporary.write_text(tomli_w.dumps(description), encoding="utf-8")
        return
    found = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if found != description or list(found["methods"]) != list(description["methods"]):
        differing = [key for key in description if found.get(key) != description[key]] or ["methods"]
        raise ValueError(
            f"{folder} holds another experiment (differing in {', '.join(differing)}). Choose another folder."
        )
