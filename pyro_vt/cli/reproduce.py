"""The ``reproduce`` command."""

from pathlib import Path
from typing import Annotated

import typer

from pyro_vt import presets
from pyro_vt.cli.options import Assignments, Scheduler, Workers
from pyro_vt.cli.output import print_table

Figures = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FIGURE",
        help=f"Any of {', '.join(presets.names())}, or TOML files. By default all the presets.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(help="Where results go: by default reproduction, or reproduction-quick. A repeat resumes."),
]


def reproduce(
    figures: Figures = None,
    quick: Annotated[bool, typer.Option("--quick", help="Make coarse versions, in minutes.")] = False,
    runs: Annotated[int | None, typer.Option(min=1, help="Runs of each method, if not the paper's.")] = None,
    assignments: Assignments = None,
    out: Out = None,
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
        done=lambda title, table: print_table(title, *cells(table)),
        workers=workers,
        scheduler=scheduler,
        progress=True,
    )
    typer.echo(f"The figures and tables are in {out / 'figures.md'}")
