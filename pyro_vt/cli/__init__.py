"""The ``pyro-vt`` command. Commands import what they need when called, so that help is instant."""

import os
import sys
import warnings
from typing import Annotated

import typer

from pyro_vt.cli.fit import fit
from pyro_vt.cli.report import report
from pyro_vt.cli.reproduce import reproduce
from pyro_vt.cli.run import run
from pyro_vt.cli.sources import sources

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
