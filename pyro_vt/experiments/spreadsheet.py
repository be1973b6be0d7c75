"""Writing tables that spreadsheets will open."""

from pathlib import Path

import pandas as pd

from pyro_vt.core.storage import atomic


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write atomically. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = [name for name in table if pd.api.types.is_string_dtype(table[name])]
    safe = {name: table[name].str.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True) for name in text}
    with atomic(path) as temporary:
        table.assign(**safe).to_csv(temporary, index=False, lineterminator="\n")
