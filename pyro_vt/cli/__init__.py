"""The ``pyro-vt`` command. Commands import what they need when called, so that help is instant."""

import os
import sys
import warnings

import typer

from pyro_vt.cli.experiments import run, sources
from pyro_vt.cli.fit import fit
from pyro_vt.cli.report import report
from pyro_vt.cli.reproduce import reproduce

app = typer.Typer(
    help="Bayesian transfer of value functions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)
app.command()(sources)
app.command()(fit)
app.command()(reproduce)
app.command()(report)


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
