"""Rerunning published experiments from their presets, and setting the results beside the published ones."""

import copy
import inspect
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from pydantic import Field

from pyro_vt import presets, theory
from pyro_vt.core.display import as_text, axes, learning_curves, legend_beside, line_style
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings, import_object, require_known
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import PathLike, atomic, load_state, save_state
from pyro_vt.experiments.config import as_family, labelled, override, read_config
from pyro_vt.experiments.experiment import Experiment
from pyro_vt.experiments.family import Family
from pyro_vt.experiments.measures import mean_and_margin
from pyro_vt.experiments.results import Results
from pyro_vt.experiments.run import run
from pyro_vt.experiments.workers import check_workers, counter, in_parallel
from pyro_vt.hierarchy.agent import HierarchicalAgent


class Published(Settings):
    """What a paper reports of one method's mean curve.

    Attributes:
        final: Its last value.
        reached: The first step at which it reaches the figure's threshold; None for never.
    """

    final: float
    reached: int | None = None


class Sweep(Settings):
    """Repeats an experiment with each of `values` for `key`, which is a key that ``--set`` takes."""

    key: str
    values: list[int | float] = Field(min_length=1)
    scale: Literal["linear", "log"] = "log"


class Figure(Settings):
    """A preset's ``[figure]`` table.

    Attributes:
        title: The caption.
        threshold: The return whose first reaching is compared with the paper.
        published: The paper's values, by label.
        quick: ``key=value`` changes that make the coarse version.
        sweep: Draw each method's score against a setting, in place of curves.
        beside: By label, the presets to borrow further curves from. One that is already finished in
            the output folder is used as it stands.
        axis: What the curves are drawn against.
        script: For a figure that is not an experiment on a family: the ``module:name`` of a function
            ``(folder, parallel, **keys)`` that writes ``figure.png`` there and returns a table. The keys
            are the preset's outside this table. ``parallel(work, jobs)`` yields each ``work(*job)`` as a
            worker finishes it.
    """

    title: str
    threshold: float | None = None
    published: dict[str, Published] = Field(default_factory=dict)
    quick: list[str] = Field(default_factory=list)
    sweep: Sweep | None = None
    beside: dict[str, str] = Field(default_factory=dict)
    axis: Literal["steps", "gradient steps"] = "steps"
    script: str | None = None


@dataclass(frozen=True)
class Preset:
    """A figure, and the configuration that `pyro_vt.run` takes for it."""

    name: str
    figure: Figure
    config: dict[str, Any]

    @classmethod
    def read(cls, target: str, *, quick: bool = False, runs: int | None = None) -> Preset:
        """Read a built-in preset or a TOML file, in its coarse version or with other `runs` if asked."""
        config = read_config(target)
        name = Path(target).stem
        figure = Figure.parse({"title": name, **config.pop("figure", {})}, "figure key")
        preset = cls(name, figure, config)
        return preset.changed(*(figure.quick if quick else ()), *([] if runs is None else [f"runs={runs}"]))

    def changed(self, *assignments: str) -> Preset:
        """Return a copy with ``key=value`` changes, as ``--set`` makes them."""
        config = copy.deepcopy(self.config)
        override(config, *assignments)
        return Preset(self.name, self.figure, config)

    def swept(self, sweep: Sweep) -> dict[float, Preset]:
        """Return a copy for each of the sweep's values."""
        return {value: self.changed(f"{sweep.key}={value}") for value in sweep.values}


def chosen(targets: Sequence[str]) -> list[str]:
    """Expand targets: none is every preset, and a figure's number is all its panels."""
    names = presets.names()
    found = []
    for target in targets or names:
        panels = [name for name in names if name[:-1] == target and name[-1].isalpha()]
        if not panels and Path(target).suffix.lower() != ".toml":
            require_known(target, names, "figure")
        found += [target] if target in names else panels or [target]
    found = list(dict.fromkeys(found))
    if len({Path(target).stem for target in found}) < len(found):
        raise ValueError(f"Two of {', '.join(found)} have one name, and would share a folder. Rename one.")
    return found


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
    running = partial(run, workers=workers, scheduler=scheduler, progress=progress)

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
            table = _sweep_figure(preset, figure.sweep, folder, running)
        else:
            table = _curve_figure(preset, borrowed, folder, running)
        made[preset.name] = table
        _write(folder / "table.md", f"## {_escaped(figure.title)}\n\n{markdown(table)}")
        sections = [  # Those of earlier commands too.
            f"{path.read_text(encoding='utf-8')}\n![](<{path.parent.name}/figure.png>)\n"
            for path in sorted(out.glob("*/table.md"))
        ]
        _write(out / "figures.md", "\n".join(["# Published results and ours\n", *sections]))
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
    variants = [preset] if figure.sweep is None else preset.swept(figure.sweep).values()
    for variant in [*variants, *(borrowed[name] for name in figure.beside.values())]:
        Experiment.parse(variant.config)
    for label, name in figure.beside.items():
        require_known(label, labelled(borrowed[name].config.get("methods", {})), f"label of {name}")


def _curve_figure(
    preset: Preset, borrowed: dict[str, Preset], folder: Path, run: Callable[..., Results]
) -> pd.DataFrame:
    figure, results = preset.figure, run(preset.config, out=folder)
    curves_of = Results.curves if figure.axis == "steps" else by_gradient_step
    parts = [curves_of(results)]
    for label, name in figure.beside.items():
        lender = folder.with_name(borrowed[name].name)
        finished = (lender / "table.md").exists()
        others = curves_of(Results.load(lender) if finished else run(borrowed[name].config, out=lender))
        parts.append(others[others.method == label])
    curves, family = pd.concat(parts, ignore_index=True), as_family(preset.config["family"])
    labels = {
        "steps": ("Environment steps", f"Discounted return, last {family.curve_episodes} episodes"),
        "gradient steps": ("Gradient steps", "Discounted return"),
    }
    _draw_curves(figure, curves, *labels[figure.axis], folder)
    return comparison(figure, curves, _ceiling(family, results))


def _sweep_figure(preset: Preset, sweep: Sweep, folder: Path, run: Callable[..., Results]) -> pd.DataFrame:
    parts = {x: run(each.config, out=folder / str(x)).table() for x, each in preset.swept(sweep).items()}
    table = pd.concat(parts, names=[sweep.key]).reset_index()
    canvas, ax = _canvas(preset.figure)
    bars = {
        as_text(label): ax.errorbar(
            own[sweep.key], own.score, own.score_margin, marker="o", capsize=3, **line_style(index)
        )
        for index, (label, own) in enumerate(table.groupby("method", sort=False))
    }
    ax.set(xlabel=as_text(sweep.key), ylabel="Score", xscale=sweep.scale)
    ax.set_xticks(sweep.values, [f"{value:g}" for value in sweep.values])
    ax.minorticks_off()
    legend_beside(ax, bars)
    _save(canvas, folder)
    return table[[sweep.key, "method", "score", "score_margin", "final", "final_margin"]]


def comparison(figure: Figure, curves: pd.DataFrame, ceiling: float | None = None) -> pd.DataFrame:
    """Summarise each method's curve (``method, step, mean, margin``) in one row, beside the paper's.

    Returns:
        ``final`` and its 95% ``margin``; ``interval``, which is ``below``, ``covers`` or ``above``
        ``paper_final``; ``reached``, the first step at the threshold, as ``paper_reached`` is;
        ``held_from``, the step after which the curve never falls below it; and ``share_of_ceiling``.
        Never is infinite. Columns that apply to no method are left out.
    """
    rows = []
    for label, curve in curves.groupby("method", sort=False):
        final, margin = curve["mean"].iloc[-1], curve.margin.iloc[-1]
        paper = figure.published.get(str(label))
        row = {"method": label, "paper_final": paper and paper.final, "final": final, "margin": margin}
        row["interval"] = None
        if paper and np.isfinite(final + margin):
            gap = final - paper.final
            row["interval"] = "above" if gap > margin else "below" if gap < -margin else "covers"
        if figure.threshold is not None:
            above = (curve["mean"] >= figure.threshold).to_numpy()
            row["paper_reached"] = paper and (paper.reached or math.inf)
            row["reached"] = min(curve.step[above], default=math.inf)
            row["held_from"] = min(curve.step[np.logical_and.accumulate(above[::-1])[::-1]], default=math.inf)
        rows.append(row | {"share_of_ceiling": ceiling and final / ceiling})
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def _ceiling(family: Family, results: Results) -> float | None:
    """Return the mean score of the sources that solved the runs' own targets, if each has one."""
    scored = [source for source in family.pool or () if source.score is not None and source.task]
    scores = [next((x.score for x in scored if x.task == run["task"]), None) for run in results.runs]
    return None if None in scores else float(np.mean(np.array(scores)))


def by_gradient_step(results: Results) -> pd.DataFrame:
    """Return the curves with ``step`` counting updates.

    A method with the setting ``episodes`` makes one update after so many episodes, and its curve
    holds their mean return, for as many updates as every run has made. Others update after every step.
    """
    curves, frames = results.curves(), []
    for label, settings in results.config["methods"].items():
        if "episodes" not in settings:
            frames.append(curves[curves.method == label])
            continue
        own = results.episodes[results.episodes.method == label]
        updates = own.groupby("run").cumcount() // settings["episodes"]
        batches = own.groupby([own.run, updates]).discounted_return.agg(["mean", "size"])
        whole = batches["mean"][batches["size"] == settings["episodes"]].unstack().dropna(axis="columns")
        mean, margin = mean_and_margin(whole)
        frames.append(pd.DataFrame({"method": label, "step": whole.columns, "mean": mean, "margin": margin}))
    return pd.concat(frames, ignore_index=True)


def _draw_curves(figure: Figure, curves: pd.DataFrame, xlabel: str, ylabel: str, folder: Path) -> None:
    """Draw curves, with a diamond at each published final value and a ring at each crossing."""
    canvas, ax = _canvas(figure)
    learning_curves(curves, ylabel, ax=ax)
    entries = dict(zip(map(as_text, curves.method.unique()), ax.lines, strict=True))
    ax.set(xlabel=xlabel, xscale="symlog" if figure.axis == "gradient steps" else "linear")
    if figure.threshold is not None:
        ax.axhline(figure.threshold, color="grey", linewidth=0.6, linestyle=":")
    marks = {"paper: final": "D", "paper: reaches the line": "o"}
    for index, label in enumerate(curves.method.unique()):
        if (paper := figure.published.get(label)) is None:
            continue
        points = [(curves.step.max(), paper.final), (paper.reached, figure.threshold)]
        for (name, marker), (x, y) in zip(marks.items(), points, strict=True):
            if x is not None and y is not None and x <= curves.step.max():
                look: dict[str, Any] = {"marker": marker, "ls": "", "mfc": "white", "mew": 1.5}
                ax.plot(x, y, color=line_style(index)["color"], clip_on=False, zorder=3, **look)
                (entries[name],) = ax.plot([], [], color="grey", **look)
    legend_beside(ax, entries)
    _save(canvas, folder)


def _canvas(figure: Figure) -> tuple[Canvas, Axes]:
    canvas = Canvas(figsize=(7.5, 3.8), layout="constrained")
    ax = axes(canvas.subplots())
    ax.set_title(as_text(figure.title), loc="left")
    return canvas, ax


def _save(canvas: Canvas, folder: Path) -> None:
    with atomic(folder / "figure.png") as temporary:
        canvas.savefig(temporary, dpi=90)


def _write(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def cells(table: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows of text, with each margin joined to the column before it."""
    columns: dict[str, list[str]] = {}
    for name in table.columns:
        texts = [_text(value) for value in table[name]]
        if str(name).endswith("margin") and columns:
            last = list(columns)[-1]
            pairs = zip(columns[last], texts, strict=True)
            columns[last] = [f"{value} ± {margin}" if margin else value for value, margin in pairs]
        else:
            columns[str(name).replace("_", " ")] = texts
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def markdown(table: pd.DataFrame) -> str:
    """Return the table in Markdown, in which its cells stay plain text."""
    header, rows = cells(table)
    lines = [map(_escaped, header), ["---"] * len(header), *(map(_escaped, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _escaped(text: str) -> str:
    """Keep Markdown from reading text as markup."""
    return "".join(f"\\{x}" if x in "\\`*_[]<>|&$" else x for x in " ".join(text.split()))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value == math.inf:
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 12):.3g}"


def theorems(folder: Path, _parallel: object, /, *, runs: int, seed: int = 0) -> pd.DataFrame:
    """Draw Theorem 2's experiment on `runs` problems, and tabulate Theorem 1's on twenty times as many."""
    _save(theory.plot_finite_sample(theory.finite_sample_study(runs, seed=seed)), folder)
    study = theory.fixed_point_study(20 * runs, seed=seed)
    study = study.assign(ratio=study.contraction / study.gamma, holds=study.error <= study.bound + 1e-10)
    return study.groupby("kappa", as_index=False).agg(
        largest_contraction_over_gamma=("ratio", "max"),
        median_error=("error", "median"),
        median_bound=("bound", "median"),
        share_within_bound=("holds", "mean"),
    )


class Throughput(Settings):
    """The keys of a preset that draws an AGV's throughput while it learns (Ghavamzadeh & Mahadevan, 2007).

    Attributes:
        env: An AGV task's id.
        task: Its keywords.
        methods: By label, the keywords of `HierarchicalAgent`. The label is the method unless one is given.
        runs: Runs of each method.
        steps: Steps in each run.
        seed: Fixes everything.
        points: Points on a curve.
        per: Throughput counts deliveries in this much time.
        weigh_by_reward: Count each delivery as what it paid. Every other step must pay -1.
        published: The paper's final throughput, by label.
    """

    env: str
    task: dict[str, Any] = Field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = Field(min_length=1)
    runs: int = Field(ge=1, le=100_000)
    steps: int = Field(ge=1_000, le=1_000_000_000)
    seed: int = Field(0, ge=0)
    points: int = Field(ge=5, le=1_000)
    per: float = Field(gt=0)
    weigh_by_reward: bool = False
    published: dict[str, float] = Field(default_factory=dict)


def throughput(folder: Path, parallel: Callable[..., Iterable[Any]], /, **keys: Any) -> pd.DataFrame:
    """Draw each method's throughput against time, and tabulate where it ends. See `Throughput`."""
    options = Throughput.parse(keys, "throughput key")
    for label in options.methods:  # A mistake in the last should not wait for the first to finish.
        _agent(options, label, 0)
    runs = range(options.runs)
    paths = {(label, run): folder / _file(options, label, run) for label in options.methods for run in runs}
    missing = [(options, *job) for job, path in paths.items() if not path.exists()]
    for job, totals in parallel(_totals, missing):
        save_state(paths[job], "throughput run", {"totals": totals})
    curves, rows = [], []
    for label in options.methods:
        totals = np.array([load_state(paths[label, run], "throughput run")["totals"] for run in runs])
        steps, time, reward, deliveries = np.moveaxis(totals, -1, 0)
        output = options.per * (reward + steps - deliveries if options.weigh_by_reward else deliveries)
        mean, margin = mean_and_margin(np.diff(output) / np.diff(time))
        curves.append(
            pd.DataFrame({"method": label, "step": time.mean(0)[1:], "mean": mean, "margin": margin})
        )
        final, rate = (_final_rate(x, time) for x in (output, reward))
        paper = options.published.get(label)
        rows.append((label, paper, *map(float, mean_and_margin(final)), final.min(), rate.mean()))
    figure = Figure(title="", published={label: Published(final=x) for label, x in options.published.items()})
    what = "Delivery reward" if options.weigh_by_reward else "Deliveries"
    _draw_curves(figure, pd.concat(curves), "Time", f"{what} per {options.per:,.0f} units of time", folder)
    return pd.DataFrame(
        rows, columns=["method", "paper_final", "final", "margin", "worst_run", "reward_per_time"]
    )


def _final_rate(total: Array, time: Array) -> Array:
    """Return each run's growth in `total` per unit of time, over its last fifth."""
    start = -1 - total.shape[1] // 5
    return (total[:, -1] - total[:, start]) / (time[:, -1] - time[:, start])


def _agent(options: Throughput, label: str, run: int) -> HierarchicalAgent:
    keywords = {"method": label, "seed": Seed(options.seed, run).integer("agent"), **options.methods[label]}
    return HierarchicalAgent(gym.make(options.env, **options.task), **keywords)


def _file(options: Throughput, label: str, run: int) -> str:
    """Name a run's file after all that the run depends on."""
    shared = options.model_dump(include={"env", "task", "steps", "seed", "points"})
    identity = json.dumps([shared, label, options.methods[label]], sort_keys=True)
    return f"runs/{zlib.crc32(identity.encode()):08x}-{run}.safetensors"


def _totals(options: Throughput, label: str, run: int) -> tuple[tuple[str, int], Array]:
    """Return which run this is, and its steps, time, reward and deliveries so far, ``(points + 1, 4)``."""
    agent, rows = _agent(options, label, run), [(0, 0.0, 0.0, 0)]
    plant: Any = agent.env and agent.env.unwrapped
    for point in range(1, options.points + 1):
        history = agent.learn(options.steps * point // options.points - agent.history.steps)
        reward = history.episodes["return"].sum() + history.open[0][1]
        rows.append((history.steps, plant.clock, reward, plant.delivered))
    return (label, run), np.array(rows)
