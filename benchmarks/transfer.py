"""fvt beside the paper's methods and the tuned rivals, on targets that no tuning used.

    python benchmarks/transfer.py compare [FAMILY ...] [--all] [--out FOLDER]
    python benchmarks/transfer.py ablate [FAMILY ...]

Without ``--all``, fvt is set beside each family's best baseline alone.
Every method's runs are kept in the output folder, so a repeated command does only what is missing.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import trained
import tune_rivals
from common import FROZEN, interval

import pyro_vt as vt
from pyro_vt.core.seeds import Seed
from pyro_vt.experiments import measures

SEED = tune_rivals.REPORTING_SEED
PAPER = {
    "rooms": {"gvt": {}, "1-mgvt": {}, "3-mgvt": {}},
    "rooms-shifted": {"1-mgvt": {}, "3-mgvt": {}},
    "maze": {"1-mgvt": {"guide": "diagonal"}, "3-mgvt": {"guide": "diagonal"}},
}
"""The families that are judged by regret, and the paper's methods on each."""
ABLATIONS: dict[str, dict[str, Any]] = {
    "one-step targets": {"trace_decay": 0.0},
    "no hidden features": {"hidden_features": 1},
    "no TD evidence": {"td_evidence": 0.0},
    "no hope": {"hope": 0.0},
    "no stall rule": {"patience": 10_000},
    "Thompson sampling": {"greed": 1.0},
    "no head start": {"head_start": 0.0},
}
ABLATED = [
    ("rooms", 2_000, ["no hope", "no stall rule"]),
    ("maze", 3_000, ["one-step targets", "no hidden features", "no TD evidence"]),
    ("mixed", 2_500, ["Thompson sampling"]),
    ("mountain-car", 1_000, ["no head start"]),
]
"""A family, a horizon for ablations, and the parts that can matter there."""
BEST = {
    "bandit": "rooms rooms-shifted frozen-lake lunar-lander cliff-walking swimmer mixed",
    "mean": "maze cartpole mountain-car pendulum reacher",
    "ddqn": "wrong",
}
"""The families in which each baseline is the best of them."""


def episodes_of(name: str, label: str, entry: dict[str, Any], out: Path, steps: int) -> pd.DataFrame:
    family, runs = tune_rivals.family_named(name), tune_rivals.runs_of(name)
    folder = out / f"{name}-{steps}x{runs}" / label.replace(" ", "-")
    return vt.run(family, {label: entry}, runs=runs, steps=steps, seed=SEED, out=folder).episodes


def frozen_episodes(family: vt.Family, run: int, source: vt.Sources, steps: int) -> pd.DataFrame:
    """Follow one source greedily on a run's target."""
    env = family.make(family.target(Seed(SEED, run)))
    return vt.Agent(env, source, method="ft-greedy", seed=run, **FROZEN).learn(steps).episodes


def ceilings(name: str, runs: int, out: Path) -> np.ndarray:
    """Score a policy trained to convergence on each target, by the recipe of the family's own sources."""
    family, path = tune_rivals.family_named(name), out / f"ceilings-{name.removesuffix('-shifted')}.csv"
    if not path.exists():
        targets = [family.target(Seed(SEED, run)) for run in range(runs)]
        solved = [next((source for source in family.pool if source.task == task), None) for task in targets]
        if None in solved:
            options = {key: value for key, value in family.training.items() if key not in ("count", "env")}
            envs = [family.make(task | family.training["env"]) for task in targets]
            solved = list(vt.Sources.train(envs, eval_envs=list(map(family.make, targets)), **options))
        scores = []
        for run, source in enumerate(solved):
            episodes = frozen_episodes(family, run, vt.Sources([source], family.pool.spaces), 2_000)
            scores.append(np.average(episodes.discounted_return, weights=episodes.length))
        pd.Series(scores, name="ceiling").to_csv(path, index=False)
    return pd.read_csv(path).ceiling.to_numpy()


def scores_between(episodes: pd.DataFrame, start: int, stop: int) -> pd.DataFrame:
    """Give the score of steps `start` to `stop`: a row per run, a column per method."""
    total = measures.scores(episodes, stop) * stop
    if start:
        total -= measures.scores(episodes, start) * start
    return (total / (stop - start)).unstack("method")


def compare(name: str, out: Path, every: bool) -> None:
    family = tune_rivals.family_named(name)
    steps, entries = family.steps, {x: {} for x, names in BEST.items() if name in names.split()}
    if every:
        entries = {x: {} for x in tune_rivals.REPORTED.get(name, tune_rivals.RIVALS)} | PAPER.get(name, {})
    episodes = pd.concat(
        [episodes_of(name, x, entry, out, steps) for x, entry in (entries | {"fvt": {}}).items()]
    )
    scores = scores_between(episodes, 0, steps)
    early, late = scores_between(episodes, 0, steps // 10), scores_between(episodes, steps * 3 // 4, steps)
    print(f"\n{name}: {len(scores)} runs of {steps:,} steps")
    for method in scores.mean().sort_values(ascending=False).index:
        leads = [interval(table.fvt - table[method]) for table in (scores, early, late)]
        print(
            f"  {method:10} {interval(scores[method])}  fvt ahead by", "{}; early {}; late {}".format(*leads)
        )
    if name in PAPER:
        ceiling = np.maximum(ceilings(name, len(scores), out), late.max(axis=1))
        regret = scores.rsub(ceiling, axis=0)
        resampled = np.random.default_rng(0).integers(len(regret), size=(2_000, len(regret)))
        print(f"  ceiling {interval(ceiling)}")
        for method in regret.mean().sort_values().index:
            ratios = regret.fvt.to_numpy()[resampled].mean(1) / regret[method].to_numpy()[resampled].mean(1)
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(
                regret.fvt.mean() / regret[method].mean(), *np.quantile(ratios, [0.025, 0.975])
            )
            print(f"  {method:10} regret {interval(regret[method])}  fvt's share of it {ratio}")
    if name == "mixed":
        successes(family, episodes)


def successes(family: vt.Family, episodes: pd.DataFrame) -> None:
    """Count episodes that beat the time limit, beside each target's best source in hindsight."""

    def count(table: pd.DataFrame) -> pd.Series:
        return (table.length < 500) & (table.end_step <= family.steps)

    counts = count(episodes).groupby([episodes.run.to_numpy(), episodes.method.to_numpy()]).sum().unstack()
    right = [source.name for source in family.pool if not source.task.get("permuted")]
    best = [
        max(count(frozen_episodes(family, run, family.pool[[name]], family.steps)).sum() for name in right)
        for run in counts.index
    ]
    print(f"  successes of the best source in hindsight {interval(best)}")
    for method, own in counts.items():
        print(f"  {method:10} {interval(own)}  share {interval(own / best)}")


def ablate(name: str, out: Path) -> None:
    for _, steps, labels in (x for x in ABLATED if x[0] == name):
        whole = measures.scores(episodes_of(name, "fvt", {}, out, steps), steps).to_numpy()
        print(f"\n{name}, {len(whole)} runs of {steps:,} steps: fvt {interval(whole)}")
        for label in labels:
            episodes = episodes_of(name, label, {"method": "fvt", **ABLATIONS[label]}, out, steps)
            change = measures.scores(episodes, steps) - whole
            print(f"  {label:24} changes it by {interval(change)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["compare", "ablate"])
    parser.add_argument("families", nargs="*")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--out", type=Path, default=trained.CACHE.parent / "transfer")
    arguments = parser.parse_args()
    for chosen in arguments.families or tune_rivals.CANDIDATES:
        if arguments.job == "compare":
            compare(chosen, arguments.out, arguments.all)
        else:
            ablate(chosen, arguments.out)
