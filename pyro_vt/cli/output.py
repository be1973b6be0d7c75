"""What commands print, and where they may write."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print cells as plain text, whatever markup they seem to hold."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table()
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    console.print(Text(title), soft_wrap=True)
    console.print(table)


def holds(path: str | Path, kind: str) -> bool:
    """Say whether a path is a readable file of ours, of that `kind`."""
    from pyro_vt.core.storage import load_state

    try:
        load_state(path, kind)
    except (ValueError, OSError):
        return False
    return True


def require_ours(out: Path, kind: str) -> None:
    """Refuse, before any work, an output file that cannot be written or that holds no `kind` of ours."""
    if out.exists() and not holds(out, kind):
        raise ValueError(f"{out} exists and is no pyro-vt {kind} file. Choose another --out.")
    try:
        TemporaryFile(dir=next(folder for folder in out.resolve().parents if folder.exists())).close()
    except OSError as error:
        raise ValueError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
