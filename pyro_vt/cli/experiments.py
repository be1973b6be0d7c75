"""The ``run`` and ``sources`` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pyro_vt.cli.output import print_table, require_ours
from pyro_vt.cli.summary import print_results

Target = Annotated[str, typer.Argument(help="A built-in family, such as rooms, or a TOML file.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Processes to use. By default one per core.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use the workers of this Dask scheduler instead.")
]
Methods = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[LABEL=]NAME",
        help="A method, or your own package:Class; repeat for several. "
        "By default the default method, ft-greedy and ddqn.",
    ),
]
Out = Annotated[Path, typer.Option(help="Where results go. A repeated command resumes.")]
Seed = Annotated[int | None, typer.Option(help="Fixes everything.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
]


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
    from pyro_vt.experiments.run import RunsFailed
    from pyro_vt.experiments.run import run as run_experiment

    config = configs.read_config(target) | _given(runs=runs, steps=steps, seed=seed, eval_every=eval_every)
    if method:
        known, chosen = configs.labelled(config.get("methods", {})), {}
        for text in method:
            label, _, name = ("", "", text) if text in known else text.rpartition("=")
            if label in chosen:
                raise ValueError(f"The label {label!r} is given twice.")
            chosen[label or name] = known.get(name, name)
        config["methods"] = chosen
    for assignment in assignments or ():
        configs.override(config, assignment)
    try:
        results = run_experiment(
            config, out=out, workers=workers, scheduler=scheduler, progress=True, tensorboard=tensorboard
        )
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. Finished chunks are in {out}, and the same command continues.", err=True)
        raise
    except RunsFailed as error:
        raise SystemExit(f"Error: {error}") from None
    print_results(results)
    typer.echo(f"Results and curves.png are in {out}")
    if results.unfinished.failed.any():
        raise SystemExit(
            f"Some runs failed: see {out / 'unfinished.csv'}. The same command tries them again."
        )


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
    from pyro_vt.experiments.progress import counter

    config = {"family": configs.read_config(target).get("family", {})}
    for assignment in assignments or ():
        configs.override(config, assignment)
    family = configs.as_family(config.pop("family"))
    options = config.pop("settings", {}) | config | _given(count=count, steps=steps, seed=seed)
    require_ours(out, "sources")

    from pyro_vt.experiments.solve import solve

    with counter("Solving") as progress:
        solved = solve(family, options, workers=workers, scheduler=scheduler, progress=progress, out=out)
    print_table(f"Saved to {out}", ["source", "score"], [[x.name, f"{x.score:.3f}"] for x in solved])


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
