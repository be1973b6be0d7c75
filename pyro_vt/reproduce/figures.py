"""Making figures from presets."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_vt.core.settings import import_object, require_known
from pyro_vt.core.storage import PathLike, atomic
from pyro_vt.experiments.config import Experiment, as_family, labelled
from pyro_vt.experiments.progress import counter
from pyro_vt.experiments.results import Results
from pyro_vt.experiments.run import run
from pyro_vt.experiments.workers import check_workers, in_parallel
from pyro_vt.reproduce import compare, drawing, tables
from pyro_vt.reproduce.preset import Preset, Sweep, chosen

Runner = Callable[..., Results]


def reproduce(
    figures: str | Sequence[str] = (),
    *,
    out: PathLike = "reproduction",
    quick: bool = False,
    runs: int | None = None,
    assignments: Sequence[str] = (),
    done: Callable[[str, pd.DataFrame], None] | None = None,
    workers: int | None = 1,
    scheduler: str | None = None,
    progress: bool = False,
) -> dict[str, pd.DataFrame]:
    """Run presets, and write ``figure.png`` and ``table.md`` for each, and ``figures.md`` for all.

    Args:
        figures: Names of presets, numbers of figures, or TOML files. By default every preset.
        out: The folder, with one inside for each figure. Running again does only what is missing.
        quick: Make the coarse versions.
        runs: Runs of each method, in place of each preset's own.
        assignments: Further ``key=value`` changes, as ``--set`` takes them.
        done: Called with each figure's title and table as it is finished.
        workers: Processes to use; None for one per core.
        scheduler: The address of a Dask scheduler, whose workers are then used instead.
        progress: Show a progress bar.

    Returns:
        Each figure's table, by name.
    """
    out = Path(out)
    read = partial(Preset.read, quick=quick, runs=runs)
    targets = chosen([figures] if isinstance(figures, str) else figures)
    presets = [read(target).changed(*assignments) for target in targets]
    presets.sort(key=lambda preset: bool(preset.figure.beside))  # Those that borrow curves go last.
    borrowed = {name: read(name) for preset in presets for name in preset.figure.beside.values()}
    for preset in presets:  # A mistake in the last figure should not wait for the first to finish.
        _check(preset, borrowed)
    check_workers(workers, scheduler)

    def results_of(preset: Preset, part: str = "") -> Results:
        folder = out / preset.name / part
        return run(preset.config, out=folder, workers=workers, scheduler=scheduler, progress=progress)

    def parallel(work: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        with (
            counter("Learning", progress) as count,
            closing(in_parallel(work, jobs, workers, scheduler)) as each,
        ):
            for finished, result in enumerate(each, 1):
                count(finished, len(jobs))
                yield result

    made = {}
    for preset in presets:
        figure, folder = preset.figure, out / preset.name
        if figure.script is not None:
            table = import_object(figure.script)(folder, parallel, **preset.config)
        elif figure.sweep is not None:
            table = _sweep(preset, figure.sweep, folder, results_of)
        else:
            table = _curves(preset, borrowed, folder, results_of)
        made[preset.name] = table
        _write(folder / "table.md", f"## {tables.escaped(figure.title)}\n\n{tables.markdown(table)}")
        _write_index(out)
        if done is not None:
            done(figure.title, table)
    return made


def _check(preset: Preset, borrowed: dict[str, Preset]) -> None:
    figure = preset.figure
    if figure.script is not None:
        if "settings" in preset.config:
            raise ValueError(f"The figure {preset.name!r} takes no settings. Name the figures that do.")
        try:
            inspect.signature(import_object(figure.script)).bind(None, None, **preset.config)
        except TypeError as error:
            raise ValueError(f"The figure {preset.name!r} cannot be made with these keys: {error}.") from None
        return
    variants = [preset] if figure.sweep is None else _variants(preset, figure.sweep)
    for variant in [*variants, *(borrowed[name] for name in figure.beside.values())]:
        Experiment.parse(variant.config)
    for label, name in figure.beside.items():
        require_known(label, labelled(borrowed[name].config.get("methods", {})), f"label of {name}")


def _variants(preset: Preset, sweep: Sweep) -> list[Preset]:
    return [preset.changed(f"{sweep.key}={value}") for value in sweep.values]


def _curves(preset: Preset, borrowed: dict[str, Preset], folder: Path, results_of: Runner) -> pd.DataFrame:
    figure, results = preset.figure, results_of(preset)
    curves_of = Results.curves if figure.axis == "steps" else compare.by_gradient_step
    parts = [curves_of(results)]
    for label, name in figure.beside.items():
        lender = folder.with_name(borrowed[name].name)
        finished = (lender / "table.md").exists()
        others = curves_of(Results.load(lender) if finished else results_of(borrowed[name]))
        parts.append(others[others.method == label])
    curves, family = pd.concat(parts, ignore_index=True), as_family(preset.config["family"])
    labels = {
        "steps": ("Environment steps", f"Discounted return, last {family.curve_episodes} episodes"),
        "gradient steps": ("Gradient steps", "Discounted return"),
    }
    drawing.draw_curves(figure, curves, labels[figure.axis], folder / "figure.png")
    return compare.comparison(figure, curves, compare.ceiling_of(family, results))


def _sweep(preset: Preset, sweep: Sweep, folder: Path, results_of: Runner) -> pd.DataFrame:
    pairs = zip(sweep.values, _variants(preset, sweep), strict=True)
    parts = {value: results_of(variant, str(value)).table() for value, variant in pairs}
    table = pd.concat(parts, names=[sweep.key]).reset_index()
    table = table[[sweep.key, "method", "score", "score_margin", "final", "final_margin"]]
    drawing.draw_sweep(preset.figure, sweep, table, folder / "figure.png")
    return table


def _write_index(out: Path) -> None:
    """Gather every figure in the folder, those of earlier commands too, on one page."""
    sections = [
        f"{path.read_text(encoding='utf-8')}\n![](<{path.parent.name}/figure.png>)\n"
        for path in sorted(out.glob("*/table.md"))
    ]
    _write(out / "figures.md", "\n".join(["# Published results and ours\n", *sections]))


def _write(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
