"""The ``sources`` command."""

from pathlib import Path
from typing import Annotated

import typer

from pyro_vt.cli.options import Assignments, Scheduler, Seed, Target, Workers, given
from pyro_vt.cli.output import print_table, require_ours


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
    configs.override(config, *assignments or ())
    family = configs.as_family(config.pop("family"))
    options = config.pop("settings", {}) | config | given(count=count, steps=steps, seed=seed)
    require_ours(out, "sources")

    from pyro_vt.experiments.solve import solve

    with counter("Solving") as progress:
        solved = solve(family, options, workers=workers, scheduler=scheduler, progress=progress, out=out)
    print_table(f"Saved to {out}", ["source", "score"], [[x.name, f"{x.score:.3f}"] for x in solved])
