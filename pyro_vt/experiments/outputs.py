"""The files of an output folder that are made from its results, for people and other programs."""

import json
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from pyro_vt.core.storage import FORMAT_VERSION, atomic
from pyro_vt.experiments.config import plain
from pyro_vt.experiments.results import Results


def write_outputs(results: Results, folder: Path) -> None:
    """Write ``summary.json``, ``curves.png``, and the tables that have rows as CSV."""
    for name in ("episodes", "evaluations", "trust", "unfinished"):
        if len(table := getattr(results, name)):
            _write_csv(table, folder / f"{name}.csv")
    if results.unfinished.empty:
        (folder / "unfinished.csv").unlink(missing_ok=True)
    summary = {
        "format_version": FORMAT_VERSION,
        "measure": results.measure,
        "methods": _rows(results.table()),
    }
    if scratch := results.from_scratch:
        summary["gains"] = {"over": scratch[0], "methods": _rows(results.gains())}
    with atomic(folder / "summary.json") as path:
        path.write_text(
            json.dumps(summary | {"runs": results.runs}, indent=1, default=plain), encoding="utf-8"
        )
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    results.plot(figure.subplots())
    with atomic(folder / "curves.png") as path:
        figure.savefig(path, dpi=130)


def _rows(table: pd.DataFrame) -> object:
    """Give the rows by their labels, with null for NaN."""
    return json.loads(table.to_json(orient="index", double_precision=15))


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write atomically. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = [name for name in table if pd.api.types.is_string_dtype(table[name])]
    safe = {name: table[name].str.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True) for name in text}
    with atomic(path) as temporary:
        table.assign(**safe).to_csv(temporary, index=False, lineterminator="\n")
