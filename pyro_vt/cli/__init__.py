"""The ``pyro-vt`` command. Commands import what they need when called, so that help is instant."""

import sys

import typer

from pyro_vt.cli.experiments import run, sources

app = typer.Typer(
    help="Bayesian transfer of value functions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)
app.command()(sources)


def main() -> None:
    """Run the command line, reporting bad input in one line."""
    sys.path.append("")  # So that module:name finds the user's own files.
    try:
        app()
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
