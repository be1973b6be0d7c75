"""The ``pyro-vt`` command. Commands import what they need when called, so that help is instant."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pyro_vt import presets

if TYPE_CHECKING:
    from pyro_vt.agent import Agent
    from pyro_vt.experiments.results import Results

RUNS_SHOWN = 10

Target = Annotated[
    str, typer.Argument(metavar="FAMILY_OR_TOML", help="A built-in family, such as rooms, or a TOML file.")
]
Workers = Annotated[int | None, typer.Option(min=1, help="Processes to use. By default one per core.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use the workers of this Dask scheduler instead.")
]
Seed = Annotated[int | None, typer.Option(help="Fixes everything.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
]


def _given(**options: Any) -> dict[str, Any]:
    """Keep the options that the user gave."""
    return {name: value for name, value in options.items() if value is not None}


Methods = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[LABEL=]NAME",
        help="A method, or your own package:Class; repeat for several. "
        "By default the default method, beside bandit, ft-greedy and ddqn.",
    ),
]
Out = Annotated[Path, typer.Option(help="Where results go. A repeated command resumes.")]


def run(
    target: Target,
    method: Methods = None,
    runs: Annotated[int | None, typer.Option(help="Independent runs of each method.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps in each run.")] = None,
    seed: Seed = None,
    assignments: Assignments = None,
    eval_every: Annotated[int | None, typer.Option(help="Steps between greedy evaluations.")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Log to OUT/tensorboard.")] = False,
    out: Out = Path("results"),
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Compare methods on a family of tasks, and say whether transfer helps."""
    from pyro_vt.experiments import config as configs

    config = configs.read_config(target) | _given(runs=runs, steps=steps, seed=seed, eval_every=eval_every)
    if method:
        configs.choose_methods(config, method)
    configs.override(config, *assignments or ())

    from pyro_vt.experiments.run import RunsFailed
    from pyro_vt.experiments.run import run as run_experiment

    try:
        results = run_experiment(
            config, out=out, workers=workers, scheduler=scheduler, progress=True, tensorboard=tensorboard
        )
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. The same command continues from what is saved in {out}.", err=True)
        raise
    except RunsFailed as error:
        raise SystemExit(f"Error: {error}") from None
    _print_results(results)
    typer.echo(f"Results and curves.png are in {out}")
    if results.unfinished.failed.any():
        raise SystemExit(
            f"Some runs failed: see {out / 'unfinished.csv'}. The same command tries them again."
        )


def _print_results(results: Results) -> None:
    """Print the table of methods, the verdict, and the sources that the first method relied on."""
    rows = [
        [str(label), _interval(score, score_margin), _interval(final, final_margin), f"{seconds:.2f}"]
        for label, score, score_margin, final, final_margin, seconds in results.table().itertuples()
    ]
    config, measure = results.config, results.measure.replace("_", " ")
    title = f"{config['runs']} runs of {config['steps']:,} steps: {measure}, with 95% intervals"
    _print_table(title, ["method", "score", "final", "seconds per run"], rows)
    if verdict := results.verdict():
        typer.echo(verdict)
    best = results.most_trusted()
    if len(best):
        label = best.method[0]
        rows = [
            [str(row.run), _task(row.task), row.source, f"{row.trust:.2f}"]
            for row in best[best.method == label].head(RUNS_SHOWN).itertuples()
        ]
        title = f"The source that {label} trusts most, by run (all are in trust.csv)"
        _print_table(title, ["run", "task", "source", "trust"], rows)


def _interval(mean: float, margin: float) -> str:
    return f"{mean:.3f} ± {margin:.3f}".removesuffix(" ± nan").replace("nan", "-")


def _task(task: dict[str, object]) -> str:
    from pyro_vt.core.display import short

    return ", ".join(f"{name}={short(value)}" for name, value in task.items())[:100]


def sources(
    target: Target,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    count: Annotated[int | None, typer.Option(min=1, help="How many tasks to solve.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps in each.")] = None,
    seed: Seed = None,
    assignments: Assignments = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Solve tasks from a family, and save them as a set of sources."""
    from pyro_vt.experiments import config as configs
    from pyro_vt.experiments.workers import counter

    config = {"family": configs.read_config(target).get("family", {})}
    configs.override(config, *assignments or ())
    family = configs.as_family(config.pop("family"))
    options = config.pop("settings", {}) | config | _given(count=count, steps=steps, seed=seed)
    _require_ours(out, "sources")

    from pyro_vt.experiments.solve import solve

    with counter("Solving") as progress:
        solved = solve(family, options, workers=workers, scheduler=scheduler, progress=progress, out=out)
    _print_table(f"Saved to {out}", ["source", "score"], [[x.name, f"{x.score:.3f}"] for x in solved])


Origin = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCES",
        help="Source files, built-in sets, SB3 .zip archives, .onnx files and module:function policies; "
        "or an agent to go on with, and then its policies.",
    ),
]


def _columns(text: str) -> Any:
    return typer.Option(metavar="A,B,...", help=text)


def _column(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=text)


def fit(
    sources: Origin,
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="A CSV or Parquet file with a row for each step.")
    ],
    out: Annotated[Path, typer.Option(help="The agent's file to write.")],
    obs: Annotated[
        list[str] | None, _columns("The observation, in order, unless that is obs_0, obs_1...")
    ] = None,
    action: Annotated[list[str] | None, _columns("The action taken.")] = None,
    reward: Annotated[str | None, _column("What that action paid.")] = None,
    next_obs: Annotated[list[str] | None, _columns("Where it led. By default the next row.")] = None,
    episode: Annotated[str | None, _column("A change in it breaks the chain.")] = None,
    time: Annotated[str | None, _column("A gap in it breaks the chain.")] = None,
    terminated: Annotated[str | None, _column("True where the task ended.")] = None,
    truncated: Annotated[str | None, _column("True where an episode was cut short.")] = None,
    duration: Annotated[str | None, _column("How long the action took.")] = None,
    allowed: Annotated[list[str] | None, _columns("For each action, whether it was allowed.")] = None,
    actions: Annotated[list[str] | None, _columns("What the log calls the actions, in order.")] = None,
    max_gap: Annotated[str | None, typer.Option(help="The longest interval that is no gap: 20min.")] = None,
    time_format: Annotated[str | None, typer.Option(help="Such as '%d/%m/%Y %H:%M'.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if it is in doubt.")] = None,
    encoding: Annotated[str, typer.Option(help="A CSV file's encoding.")] = "utf-8-sig",
    env: Annotated[
        str | None,
        typer.Option(help="A Gymnasium id or module:factory, if no source says what the spaces are."),
    ] = None,
    method: Annotated[str | None, typer.Option(help="A method, or your own package:Class.")] = None,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="How many steps the forecast adds up.")] = 100,
    seed: Seed = None,
    assignments: Assignments = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an agent at OUT.")] = False,
) -> None:
    """Make an agent from sources and a log, and forecast what each would earn."""
    from pyro_vt.algorithms.fvt import FVTLearner
    from pyro_vt.algorithms.fvt.dynamics import can_model
    from pyro_vt.algorithms.fvt.lookahead import FIRST_FIT
    from pyro_vt.logs.transitions import Transitions

    _require_ours(out, "agent")
    if out.exists() and not overwrite:
        raise ValueError(
            f"{out} holds an agent, which may have learned since. Add --overwrite to replace it."
        )
    lists = {"obs": obs, "action": action, "next_obs": next_obs, "allowed": allowed, "actions": actions}
    agent = _agent(sources, env, _given(method=method, seed=seed), assignments or [])
    logged = Transitions.from_file(
        log,
        reward=reward,
        episode=episode,
        time=time,
        terminated=terminated,
        truncated=truncated,
        duration=duration,
        max_gap=max_gap,
        time_format=time_format,
        decimal=decimal,
        encoding=encoding,
        **{role: _split(names) for role, names in lists.items()},
    )
    agent.fit(logged)
    agent.save(out, overwrite=overwrite)
    read = "; ".join(
        f"{role} = {x if isinstance(x, str) else ', '.join(x)}" for role, x in logged.roles.items()
    )
    typer.echo(f"Columns: {read}")
    typer.echo(f"Fitted {agent.history.method} to {len(logged):,} transitions in {logged.chains:,} chains.")
    if agent.learner.trust() is not None:
        trust = agent.trust()
        rows = [[name, f"{share:.3f}"] for name, share in trust.items()]
        rows.append(["(none of them)", f"{max(1 - sum(trust.values()), 0):.3f}"])
        _print_table("Which sources explain the log", ["source", "trust"], rows)
    if isinstance(agent.learner, FVTLearner) and can_model(agent.spaces) and len(logged) >= FIRST_FIT:
        table = agent.forecast(steps)
        rows = [
            [str(name), *(f"{x:.4g}" for x in (mean, low, high)), f"{chance:.2f}", note]
            for name, mean, low, high, chance, note in table.itertuples()
        ]
        header = ["policy", *table.columns]
        _print_table(f"Expected total reward in {steps:,} steps, with 90% intervals", header, rows)
        typer.echo(table.attrs["verdict"])
    typer.echo(f"The agent is in {out}")


def _agent(sources: list[str], env: str | None, options: dict[str, Any], assignments: list[str]) -> Agent:
    """Load the agent that `sources` names, or make one from them."""
    from pyro_vt.agent import Agent
    from pyro_vt.core.storage import kind_of
    from pyro_vt.experiments.config import override
    from pyro_vt.experiments.family import Family, load_sources, named_functions

    override(options, *assignments)
    options |= options.pop("settings", {})
    if kind_of(sources[0]) != "agent":
        spaces = None if env is None else Family(env).spaces_of([{}])
        solved = load_sources(sources, spaces)
        options.setdefault("seed", 0)
        return Agent(spaces or solved.spaces, solved, **options)
    policies = named_functions(sources[1:])
    if "seed" in options or len(policies) < len(sources[1:]):
        raise ValueError(
            f"{sources[0]} is an agent, which keeps its settings and sources. Name only its code."
        )
    return Agent.load(sources[0], **_given(policies=policies or None), **options)


def _split(names: list[str] | None) -> list[str] | None:
    """Take one option with commas, or the option repeated, when a name may hold commas itself."""
    return [name.strip() for name in names[0].split(",")] if names and len(names) == 1 else names or None


Figures = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FIGURE",
        help=f"Any of {', '.join(presets.names())}, or TOML files. By default all the presets.",
    ),
]
ReproductionFolder = Annotated[
    Path | None,
    typer.Option(help="Where results go: by default reproduction, or reproduction-quick. A repeat resumes."),
]


def reproduce(
    figures: Figures = None,
    quick: Annotated[bool, typer.Option("--quick", help="Make coarse versions, in minutes.")] = False,
    runs: Annotated[int | None, typer.Option(min=1, help="Runs of each method, if not the paper's.")] = None,
    assignments: Assignments = None,
    out: ReproductionFolder = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Rerun published experiments, and compare with the published values."""
    from pyro_vt.reproduce import cells
    from pyro_vt.reproduce import reproduce as make

    out = out or Path("reproduction-quick" if quick else "reproduction")
    make(
        figures or (),
        out=out,
        quick=quick,
        runs=runs,
        assignments=assignments or (),
        done=lambda title, table: _print_table(title, *cells(table)),
        workers=workers,
        scheduler=scheduler,
        progress=True,
    )
    typer.echo(f"The figures and tables are in {out / 'figures.md'}")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that the run command wrote.")],
    out: Annotated[Path | None, typer.Option(help="The page to write. By default report.html there.")] = None,
) -> None:
    """Write an experiment's curves, comparisons and diagnostics as one HTML page."""
    from pyro_vt.experiments.results import Results

    typer.echo(f"The report is in {Results.load(folder).report(out)}")


def _print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print cells as plain text, whatever markup they seem to hold."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table()
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    console.print(Text(title), soft_wrap=True)
    console.print(table)


def _require_ours(out: Path, kind: str) -> None:
    """Refuse, before any work, an output file that cannot be written or that holds no `kind` of ours."""
    from pyro_vt.core.storage import kind_of

    if out.exists() and kind_of(out) != kind:
        raise ValueError(f"{out} exists and is no pyro-vt {kind} file. Choose another --out.")
    try:
        TemporaryFile(dir=next(folder for folder in out.resolve().parents if folder.exists())).close()
    except OSError as error:
        raise ValueError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, sources, fit, reproduce, report):
    app.command(short_help=command.__doc__)(command)  # Or the list of commands would cut it off.


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"pyro-vt {version('pyro-vt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Bayesian transfer of value functions."""


def main() -> None:
    """Run the command line, reporting bad input in one line unless PYRO_VT_TRACEBACK is set."""
    sys.path.append(os.getcwd())  # So that module:name finds the user's own files.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app()
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("PYRO_VT_TRACEBACK"):
            raise
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
