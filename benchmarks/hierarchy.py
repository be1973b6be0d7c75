"""The hierarchical learners against exact optima, their speed, and transfer between plants.

    python benchmarks/hierarchy.py [small] [taxi] [speed] [transfer]

small:    the greedy policy's exact gain on the small AGV task, in discrete and continuous time.
taxi:     the start states of Gymnasium's Taxi from which the greedy policy is not optimal.
speed:    steps per second of processor time, and memory, on the large AGV task.
transfer: steps to 95% of the final reward rate on unseen plants.

The defaults were tuned on other seeds and plants than these.
"""

import argparse
import runpy
import time
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

import pyro_vt as vt
from pyro_vt.core.seeds import Seed
from pyro_vt.experiments.measures import mean_and_margin
from pyro_vt.hierarchy.exact import FiniteTask
from pyro_vt.hierarchy.prior import TablePrior

SEED = 1_000
BLOCK, BLOCKS_AVERAGED = 1_000, 5


def small(seeds: int = 20, steps: int = 30_000) -> None:
    targets = {"har": 1 / 6, "hdr": 1 / 6, "rvi": 1 / 6, "rar": -7 / 30, "maxq": -7 / 30}
    for continuous_time in (False, True):
        for method, target in targets.items():
            hits = 0
            for seed in range(SEED, SEED + seeds):
                env = gym.make("pyro_vt/AGVSmall-v0", continuous_time=continuous_time)
                agent = vt.HierarchicalAgent(env, method=method, seed=seed)
                agent.learn(steps)
                hits += abs(FiniteTask.under(agent, env).gain() * env.unwrapped.mean_duration - target) < 1e-7
            print(f"{method}, continuous_time={continuous_time}: {hits} of {seeds} exact", flush=True)


def taxi(seeds: int = 5) -> None:
    graph = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "taxi.py"))["graph"]
    optimum = pd.Series(FiniteTask.of(gym.make("Taxi-v4")).values(0.99))
    for method, steps in {"maxq": 30_000, "hdr": 30_000, "har": 100_000, "rar": 100_000}.items():
        misses = []
        for seed in range(SEED, SEED + seeds):
            agent = vt.HierarchicalAgent(gym.make("Taxi-v4"), method=method, graph=graph, seed=seed)
            agent.learn(steps)
            values = pd.Series(FiniteTask.under(agent, agent.env).values(0.99))
            misses.append(int((values < optimum - 1e-6).sum()))
        print(f"{method}, {steps:,} steps: not optimal from {misses} of {len(optimum)} starts", flush=True)


def speed(steps: int = 200_000) -> None:
    for continuous_time in (False, True):
        agent = vt.HierarchicalAgent(gym.make("pyro_vt/AGV-v0", continuous_time=continuous_time), seed=SEED)
        started = time.process_time()
        agent.learn(steps)
        rate = steps / (time.process_time() - started)
        state = agent.learner.state_dict()
        tracemalloc.start()
        twin = vt.HierarchicalAgent(agent.spaces, graph="agv")
        twin.learner.load_state_dict(state)
        size = tracemalloc.get_traced_memory()[0] / 1e6
        tracemalloc.stop()
        entries = len(agent.tables())
        print(f"continuous_time={continuous_time}: {rate:,.0f} steps/s, {entries:,} entries in {size:.1f} MB")


def reward_rates(agent: vt.HierarchicalAgent, steps: int) -> pd.Series:
    """Learn, and return the reward per second over the latest 5,000 steps, after every 1,000."""
    clock = [0.0]
    for _ in range(steps // BLOCK):
        agent.learn(BLOCK)
        clock.append(agent.env.unwrapped.clock)
    blocks = pd.DataFrame({"reward": agent.history.episodes["return"], "time": np.diff(clock)})
    sums = blocks.rolling(BLOCKS_AVERAGED).sum().set_axis(agent.history.episodes.end_step)
    return sums.reward / sums.time


def transfer(sources: int = 8, targets: int = 10, long: int = 250_000, short: int = 50_000) -> None:
    family = vt.Family.builtin("agv")
    trained = []
    for index, task in enumerate(family.tasks_to_solve(sources, SEED)):
        trained.append(vt.HierarchicalAgent(family.make(task), seed=SEED + index))
        trained[-1].learn(long)
    prior = TablePrior.fit(trained)
    rows = []
    for run in range(targets):
        task, one = family.target(Seed(SEED, run)), [trained[run % sources]]
        starts = {"scratch": {}, "transfer": {"sources": prior}}
        starts |= {f"copy, epsilon {x}": {"sources": one, "epsilon": x} for x in (0.0, 0.003, 0.03)}
        rates = {
            label: reward_rates(
                vt.HierarchicalAgent(family.make(task), seed=2 * SEED + run, **start),
                short if start else long,
            )
            for label, start in starts.items()
        }
        final = rates["scratch"].loc[long - short + 1 :].mean()
        for label, rate in rates.items():
            reached = min(rate.index[rate >= 0.95 * final], default=np.inf)
            disjoint = rate.loc[:short].iloc[BLOCKS_AVERAGED - 1 :: BLOCKS_AVERAGED]
            rows.append((label, reached, disjoint.mean() / final))
    for label, own in pd.DataFrame(rows, columns=["start", "steps", "share"]).groupby("start", sort=False):
        share, margin = mean_and_margin(own.share)
        print(
            f"{label}: median {own.steps.median():,.0f} steps, each {(own.steps / 1000).tolist()} thousand; "
            f"{share:.3f} ± {margin:.3f} of the final rate over the first {short:,}"
        )


if __name__ == "__main__":
    parts = {"small": small, "taxi": taxi, "speed": speed, "transfer": transfer}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    for name in chosen:
        parts[name]()
