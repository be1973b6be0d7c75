"""Arguments and options that several commands take."""

from typing import Annotated, Any

import typer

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


def given(**options: Any) -> dict[str, Any]:
    """Keep the options that the user gave."""
    return {name: value for name, value in options.items() if value is not None}
