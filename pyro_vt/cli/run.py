"""The ``run`` command."""

from pathlib import Path
from typing import Annotated

import typer

from pyro_vt.cli.options import Assignments, Scheduler, Seed, Target, Workers, given
from pyro_vt.cli.summary import print_results

Methods = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[LABEL=]NAME",
        help="A method, or your own package:Class; repeat for several. "
        "By default the default method, ft-greedy and ddqn.",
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
    from pyro_vt.experiments.run import RunsFailed
    from pyro_vt.experiments.run import run as run_experiment

    config = configs.read_config(target) | given(runs=runs, steps=steps, seed=seed, eval_every=eval_every)
    if method:
        known, chosen = configs.labelled(config.get("methods", {})), {}
        for text in method:
            label, _, name = ("", "", text) if text in known else text.rpartition("=")
            if label in chosen:
                raise ValueError(f"The label {label!r} is given twice.")
            chosen[label or name] = known.get(name, name)
        config["methods"] = chosen
    configs.override(config, *assignments or ())
    try:
        results = run_experiment(
            config, out=out, workers=workers, scheduler=scheduler, progress=True, tensorboard=tensorboard
        )
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. The same command continues from what is saved in {out}.", err=True)
        raise
    except RunsFailed as error:
        raise SystemExit(f"Error: {error}") from None
    print_results(results)
    typer.echo(f"Results and curves.png are in {out}")
    if results.unfinished.failed.any():
        raise SystemExit(
            f"Some runs failed: see {out / 'unfinished.csv'}. The same command tries them again."
        )
