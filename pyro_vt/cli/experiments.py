"""The ``run`` and ``sources`` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pyro_vt.cli.output import print_table

Target = Annotated[str, typer.Argument(help="A built-in family, such as rooms, or a TOML file.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Processes to use. By default one per core.")]
Seed = Annotated[int | None, typer.Option(help="Fixes everything.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
]


def run(
    target: Target,
    method: Annotated[list[str] | None, typer.Option(help="A method to run; repeat for several.")] = None,
    runs: Annotated[int | None, typer.Option(help="Independent runs of each method.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps in each run.")] = None,
    seed: Seed = None,
    assignments: Assignments = None,
    out: Annotated[Path, typer.Option(help="Where results go. A repeated command resumes.")] = Path(
        "results"
    ),
    workers: Workers = None,
) -> None:
    """Compare methods on a family of tasks."""
    from pyro_vt.experiments import config as configs
    from pyro_vt.experiments.run import run as run_experiment

    config = configs.read_config(target) | _given(runs=runs, steps=steps, seed=seed)
    if method:
        known = configs.labelled(config.get("methods", {}))
        config["methods"] = {label: known.get(label, label) for label in method}
    for assignment in assignments or ():
        configs.override(config, assignment)
    results = run_experiment(config, out=out, workers=workers, progress=True)
    rows = [
        [
            str(label),
            f"{row.score:.3f} ± {row.score_margin:.3f}",
            f"{row.final:.3f} ± {row.final_margin:.3f}",
            f"{row.seconds_per_run:.2f}",
        ]
        for label, row in results.table().iterrows()
    ]
    title = f"{results.config['runs']} runs of {results.config['steps']:,} steps, with 95% intervals"
    print_table(title, ["method", "score", "final return", "seconds per run"], rows)
    typer.echo(f"Results and curves.png are in {out}")


def sources(
    target: Target,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    count: Annotated[int | None, typer.Option(min=1, help="How many tasks to solve.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps in each.")] = None,
    seed: Seed = None,
    assignments: Assignments = None,
    workers: Workers = None,
) -> None:
    """Solve tasks from a family, and save them as a set of sources."""
    from rich.console import Console
    from rich.progress import Progress

    from pyro_vt.experiments import config as configs
    from pyro_vt.experiments.solve import solve

    config = configs.read_config(target) | {"settings": {}}
    for assignment in assignments or ():
        configs.override(config, assignment)
    family = configs.as_family(config.get("family", {}))
    options = config["settings"] | _given(count=count, steps=steps, seed=seed)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Solving", total=None)
        solved = solve(
            family,
            options,
            workers=workers,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    solved.save(out)
    print_table(f"Saved to {out}", ["source", "score"], [[x.name, f"{x.score:.3f}"] for x in solved])


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
