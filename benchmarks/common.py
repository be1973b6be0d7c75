"""What the benchmarks of scores share."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_vt.experiments.measures import mean_and_margin

GREEDY = {"epsilon_start": 0.0, "epsilon_end": 0.0}
FROZEN = {"updates": 0, **GREEDY}
"""Settings under which a rival follows its sources as they are."""


def interval(values: Any) -> str:
    """Format a mean and its 95% margin."""
    return "{:.3f} ± {:.3f}".format(*mean_and_margin(values))


def kept(path: Path, jobs: Iterable[tuple[str, Callable[[], dict[str, Any]]]]) -> pd.DataFrame:
    """Give a row for each named job, running only those that a file lacks."""
    known, rows = json.loads(path.read_text()) if path.exists() else {}, []
    for key, job in jobs:
        if key not in known:
            known[key] = job()
            path.write_text(json.dumps(known))
        rows.append(known[key])
    return pd.DataFrame(rows)
