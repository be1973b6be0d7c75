"""The ``report`` command."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that the run command wrote.")],
    out: Annotated[Path | None, typer.Option(help="The page to write. By default report.html there.")] = None,
) -> None:
    """Write an experiment's curves, comparisons and diagnostics as one HTML page."""
    from pyro_vt.experiments.results import Results

    typer.echo(f"The report is in {Results.load(folder).report(out)}")
