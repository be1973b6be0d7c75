"""What the benchmarks share."""

import json
from collections.abc import Callable, Iterable
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pandas as pd
import torch

from pyro_vt.experiments.measures import mean_and_margin

GREEDY = {"epsilon_start": 0.0, "epsilon_end": 0.0}
FROZEN = {"updates": 0, **GREEDY}
"""Settings under which a rival follows its sources as they are."""


def for_sb3(path: Path) -> BytesIO:
    """Save a trusted archive's tensors again, since Stable-Baselines3 refuses Torch's first format."""
    with ZipFile(path) as old, ZipFile(copy := BytesIO(), "w") as new:
        for name in old.namelist():
            content = BytesIO(old.read(name))
            if name.endswith(".pth"):
                torch.save(torch.load(content, "cpu", weights_only=False), content := BytesIO())
            new.writestr(name, content.getvalue())
    return copy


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
