"""The search for the rivals' settings, and their runs on the reporting targets.

    python benchmarks/tune_rivals.py search [FAMILY ...]
    python benchmarks/tune_rivals.py report [FAMILY ...] --out FOLDER

`search` scores every candidate below on the tuning targets, and keeps each score, so that a longer
list costs only its new entries. `report` runs the settings that the families hold on other targets.
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import trained
from common import GREEDY

import pyro_vt as vt
from pyro_vt.core.method import Method
from pyro_vt.experiments.experiment import METHODS
from pyro_vt.experiments.measures import mean_and_margin

TUNING_SEED, REPORTING_SEED = 1000, 0
HORIZONS = {"rooms": 2_000, "rooms-shifted": 2_000, "maze": 10_000, "cartpole": 2_000, "mountain-car": 4_000}
RIVALS = ["gpi", "mean", "bandit", "ft-greedy"]

Candidate = tuple[str, dict[str, Any]]


def grid(methods: str, **axes: Any) -> list[Candidate]:
    """List every combination for each method. An axis is a list, or one value."""
    choices = [values if isinstance(values, list) else [values] for values in axes.values()]
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*choices)]
    return [(method, point) for method in methods.split() for point in points]


DOUBLE = {"target": "double", "target_period": 100, "warmup": 50}
SEMI = {"target": "mellow", "psi": 0.0, "warmup": 0}
RESIDUAL = {"target": "mellow", "psi": 0.5, "warmup": 0}
FROZEN = grid("gpi mean bandit", updates=0)
DENSE = (
    grid("gpi mean bandit", updates=0, **GREEDY)
    + grid("mean bandit", **DOUBLE, lr=[3e-5, 3e-4], updates=1, **GREEDY)
    + grid("mean bandit", **RESIDUAL, lr=1e-4, updates=1, **GREEDY)
)

# The runs and the candidates of each family, in the order tried: later ones refine the leaders.
CANDIDATES: dict[str, tuple[int, list[Candidate]]] = {
    "rooms": (
        20,
        FROZEN
        + grid("mean", **SEMI, lr=[3e-4, 1e-3], updates=[1, 4])
        + grid("mean", **RESIDUAL | {"psi": [0.5, 1.0]}, lr=1e-3, updates=[1, 4])
        + grid("mean", **SEMI, lr=1e-3, updates=1, **GREEDY)
        + grid("mean", **SEMI, lr=1e-3, updates=1, epsilon_start=0.15, epsilon_end=0.1)
        + grid("mean", **DOUBLE, lr=1e-3, updates=1)
        + grid("bandit", **SEMI, lr=[1e-3, 3e-3], updates=1, keep=0.3)
        + grid("mean", **RESIDUAL, lr=3e-3, updates=[1, 4])
        + grid("mean", **RESIDUAL, lr=1e-3, updates=10)
        + grid("mean", **RESIDUAL | {"psi": 0.25}, lr=1e-3, updates=4)
        + grid("mean", **RESIDUAL, lr=1e-3, updates=4, epsilon_start=0.1, epsilon_end=0.02)
        + grid("mean", **RESIDUAL, lr=1e-3, updates=4, batch_size=16)
        + grid("bandit ft-greedy", **RESIDUAL, lr=3e-3, updates=4)
        + grid("bandit", **RESIDUAL, lr=3e-3, updates=4, commit=[500, 1000])
        + grid("bandit", **RESIDUAL, lr=3e-3, updates=4, keep=0.5)
        + grid("bandit", **RESIDUAL, lr=3e-3, updates=10)
        + grid("bandit", **RESIDUAL, lr=1e-2, updates=4)
        + grid("mean", **RESIDUAL, lr=3e-3, updates=4, batch_size=150)
        + grid("mean", **RESIDUAL, lr=2e-3, updates=4, **GREEDY, kappa=1000.0)
        + grid("bandit", **RESIDUAL, lr=3e-3, updates=[10, 20], commit=500),
    ),
    "maze": (
        8,
        FROZEN
        + grid("bandit", updates=0, keep=0.3)
        + grid("bandit", **DOUBLE, lr=1e-3, updates=1, keep=0.3, commit=2000)
        + grid("bandit", **SEMI | {"warmup": 50}, lr=1e-3, updates=1, keep=0.3, commit=2000)
        + grid("mean", **DOUBLE, lr=1e-3, updates=1)
        + grid("bandit", **DOUBLE, lr=1e-3, updates=1)
        + grid("bandit", **DOUBLE, lr=3e-3, updates=1, keep=0.3, commit=2000)
        + grid(
            "bandit", **DOUBLE, lr=1e-3, updates=1, keep=0.3, commit=2000, epsilon_start=0.1, epsilon_end=0.1
        )
        + grid("bandit", **DOUBLE | {"target_period": 25}, lr=1e-3, updates=1, keep=0.3, commit=2000)
        + grid("gpi ft-greedy", **DOUBLE, lr=1e-3, updates=1)
        + grid("bandit", **RESIDUAL, lr=1e-3, updates=1, keep=0.3, commit=2000)
        + grid("bandit", **DOUBLE, lr=1e-3, updates=1, keep=0.3, commit=700)
        + grid("bandit", **DOUBLE, lr=1e-3, updates=3, keep=0.3, commit=2000)
        + grid("mean", **RESIDUAL, lr=1e-3, updates=1)
        + grid("mean", **DOUBLE, lr=1e-3, updates=3)
        + grid("mean", **RESIDUAL, lr=1e-3, updates=2)
        + grid("mean", **RESIDUAL, lr=3e-3, updates=1)
        + grid("bandit", **RESIDUAL, lr=1e-3, updates=3, keep=0.3, commit=700)
        + grid("mean", **RESIDUAL, lr=1e-3, updates=4)
        + grid("gpi ft-greedy", **RESIDUAL, lr=1e-3, updates=2),
    ),
    "mountain-car": (
        8,
        FROZEN
        + grid("ft-greedy", updates=0)
        + grid("mean gpi", updates=0, **GREEDY)
        + grid("mean", **DOUBLE, lr=[1e-5, 1e-4], updates=1)
        + grid("mean", **RESIDUAL, lr=1e-4, updates=1, **GREEDY),
    ),
    "cartpole": (
        8,
        FROZEN
        + grid("ft-greedy", updates=0)
        + grid("mean gpi", updates=0, **GREEDY)
        + grid("mean", **DOUBLE, lr=[1e-5, 1e-4], updates=1),
    ),
    "frozen-lake": (
        8,
        FROZEN
        + grid("bandit", **DOUBLE, lr=3e-4, updates=1, commit=1000)
        + grid("ft-greedy", **DOUBLE, lr=3e-4, updates=1)
        + grid("mean", **DOUBLE, lr=3e-4, updates=1)
        + grid("bandit", **DOUBLE, lr=1e-3, updates=1, keep=0.3, commit=[None, 1000])
        + grid("bandit", **RESIDUAL, lr=1e-3, updates=1, commit=1000)
        + grid("gpi", **DOUBLE, lr=3e-4, updates=1)
        + grid("mean ft-greedy", **RESIDUAL, lr=1e-3, updates=1)
        + grid("bandit", **RESIDUAL, lr=1e-3, updates=3, commit=500),
    ),
    "pendulum": (
        6,
        FROZEN
        + grid("bandit", **DOUBLE, lr=3e-4, updates=1, commit=1000)
        + grid("mean", **DOUBLE, lr=1e-4, updates=1)
        + grid("mean gpi bandit", updates=0, **GREEDY)
        + grid("mean", **DOUBLE | {"warmup": 1000}, lr=1e-5, updates=1, **GREEDY)
        + grid("mean", **RESIDUAL, lr=1e-4, updates=1, **GREEDY),
    ),
    "cliff-walking": (
        6,
        grid("gpi mean bandit", updates=0, **GREEDY)
        + grid("mean", **RESIDUAL, lr=[1e-4, 1e-3], updates=1, **GREEDY)
        + grid("mean", **DOUBLE, lr=1e-4, updates=1, **GREEDY)
        + grid("bandit", **RESIDUAL, lr=1e-4, updates=1, **GREEDY),
    ),
    "mixed": (
        6,
        FROZEN
        + grid("bandit", updates=0, window=[120, 500], keep=[None, 0.3], optimism=0.2)
        + grid("bandit", updates=0, window=[70, 120], optimism=[0.0, 0.2], **GREEDY)
        + grid("bandit", **DOUBLE, lr=1e-4, updates=1, window=120, optimism=0.2)
        + grid("bandit", **RESIDUAL, lr=1e-4, updates=1, window=120, optimism=0.0, **GREEDY),
    ),
    "lunar-lander": (
        6,
        FROZEN
        + grid("mean", updates=0, **GREEDY)
        + grid("bandit", updates=0, window=1000, **GREEDY)
        + grid("ft-greedy", **DOUBLE, lr=1e-4, updates=1)
        + grid("gpi", updates=0, **GREEDY)
        + grid("bandit", **DOUBLE | {"warmup": 1000}, lr=3e-5, updates=1, window=1000, **GREEDY)
        + grid("bandit", **RESIDUAL | {"warmup": 1000}, lr=1e-4, updates=1, window=1000, **GREEDY),
    ),
    "wrong": (
        6,
        grid("ddqn", warmup=200, target_period=100, lr=1e-3, explore_steps=2000)
        + grid("ddqn", warmup=200, target_period=100, lr=1e-3, explore_steps=500, updates=2),
    ),
    "rooms-shifted": (
        20,
        grid("mean", **RESIDUAL, lr=[1e-3, 3e-3], updates=4)
        + grid("bandit", **RESIDUAL, lr=3e-3, updates=[10, 20], commit=500),
    ),
    "reacher": (6, DENSE),
    "swimmer": (6, DENSE),
}
REPORTED = {"wrong": ["ddqn"]} | {
    name: ["gpi", "mean", "bandit"]
    for name in ("frozen-lake", "lunar-lander", "cliff-walking", "mixed", "reacher", "swimmer")
}
"""Where some rivals are left out. Tuning showed them far behind, or the comparison is with ``ddqn`` alone."""


def family_named(name: str) -> vt.Family:
    """Return a built-in or trained family, with its horizon as its steps."""
    return (
        replace(vt.Family.builtin(name), steps=HORIZONS[name]) if name in HORIZONS else trained.family(name)
    )


def runs_of(name: str) -> int:
    """Say how many runs are reported: more for a built-in family, whose steps are cheap."""
    return 20 if name in HORIZONS else 10


def search(name: str, folder: Path) -> None:
    """Print each method's candidates, best first, with their paired distance from the family's best."""
    family, path = family_named(name), folder / f"{name}.json"
    runs, candidates = CANDIDATES[name]
    # Neither the family nor its sources may pass on the winners of an earlier search.
    pool = vt.Sources(family.pool, family.pool.spaces, family.pool.gamma)
    family = replace(family, sources=pool, settings={})
    known, rows = json.loads(path.read_text()) if path.exists() else {}, {}
    for method, settings in candidates:
        key = json.dumps(
            [method, runs, dict(Method.named(method, METHODS).settings(settings))], sort_keys=True
        )
        if key not in known:
            entry = {method: settings}
            results = vt.run(family, entry, runs=runs, chunk_runs=runs, seed=TUNING_SEED, workers=1)
            known[key] = {"scores": results.scores()[method].tolist(), "seconds": results.seconds[method]}
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(known))
        rows[method, " ".join(f"{key}={value}" for key, value in settings.items())] = known[key]
    best = max((row["scores"] for row in rows.values()), key=sum)
    print(f"{name}: {runs} runs of {family.steps:,} steps")
    for (method, label), row in sorted(rows.items(), key=lambda item: (item[0][0], -sum(item[1]["scores"]))):
        _, margin = mean_and_margin([x - y for x, y in zip(row["scores"], best, strict=True)])
        score = sum(row["scores"]) / runs
        print(f"  {method:9} {score:9.3f} ±{margin:6.3f} {row['seconds']:4.0f} s  {label}", flush=True)


def report(name: str, folder: Path) -> None:
    """Run the tuned rivals on the reporting targets."""
    runs, methods = runs_of(name), REPORTED.get(name, RIVALS)
    results = vt.run(
        family_named(name), methods, runs=runs, seed=REPORTING_SEED, out=folder / name, workers=1
    )
    print(name, results, sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["search", "report"])
    parser.add_argument("families", nargs="*", default=list(CANDIDATES))
    parser.add_argument("--out", type=Path, default=trained.CACHE.parent / "rivals")
    arguments = parser.parse_args()
    for chosen in arguments.families:
        {"search": search, "report": report}[arguments.job](chosen, arguments.out)
