"""The hierarchical learners against exact optima, their speed, and transfer between plants.

    python benchmarks/hierarchy.py [small] [settling] [taxi] [stuck] [speed] [transfer] [--methods NAME ...]

small:    the greedy policy's exact gain on the small AGV task, in discrete and continuous time.
settling: the steps after which that gain stays at the recursive optimum.
taxi:     the start states of Gymnasium's Taxi from which the greedy policy is not optimal.
stuck:    the longest call of the greedy policy, in snapshots of learners on the large AGV task.
speed:    steps per second of processor time, and memory, on the large AGV task.
transfer: steps to 95% of the final reward rate on unseen plants.

The defaults were tuned on other seeds and plants than these.
"""

import argparse
import functools
import itertools
import runpy
import time
import tracemalloc
from collections.abc import Iterator, Sequence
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
SMALL_OPTIMA = dict.fromkeys(("har", "hdr", "rvi"), 1 / 6) | dict.fromkeys(("rar", "maxq", "hh"), -7 / 30)
TAXI_RUNS = {  # Seeds and steps.
    "maxq": (5, 30_000),
    "hdr": (5, 30_000),
    "hh": (5, 30_000),
    "har": (5, 100_000),
    "rar": (20, 100_000),
}


def is_optimal(agent: vt.HierarchicalAgent) -> bool:
    """Whether the greedy policy has the exact gain that its method should reach on the small task."""
    gain = FiniteTask.under(agent, agent.env).gain() * agent.env.unwrapped.mean_duration
    return abs(gain - SMALL_OPTIMA[agent.method]) < 1e-7


def small_agents(method: str, continuous_time: bool, seeds: int = 20) -> Iterator[vt.HierarchicalAgent]:
    for seed in range(SEED, SEED + seeds):
        env = gym.make("pyro_vt/AGVSmall-v0", continuous_time=continuous_time)
        yield vt.HierarchicalAgent(env, method=method, seed=seed)


def small(methods: Sequence[str] = ("har", "hdr", "rvi", "maxq"), steps: int = 30_000) -> None:
    for continuous_time, method in itertools.product((False, True), methods):
        hits = []
        for agent in small_agents(method, continuous_time):
            agent.learn(steps)
            hits.append(is_optimal(agent))
        print(f"{method}, continuous_time={continuous_time}: {sum(hits)} of {len(hits)} exact", flush=True)


def settling(methods: Sequence[str] = ("hh", "rar"), steps: int = 5_000, every: int = 250) -> None:
    for continuous_time, method in itertools.product((False, True), methods):
        times = []
        for agent in small_agents(method, continuous_time):
            settled = every
            while agent.history.steps < steps:
                agent.learn(every)
                settled = settled if is_optimal(agent) else agent.history.steps + every
            times.append(settled)
        print(
            f"{method}, continuous_time={continuous_time}: {sum(x <= steps for x in times)} of {len(times)} "
            f"settle within {steps:,} steps, median {np.median(times):,.0f}, slowest {max(times):,}",
            flush=True,
        )


def taxi(methods: Sequence[str] = tuple(TAXI_RUNS)) -> None:
    graph = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "taxi.py"))["graph"]
    optimum = pd.Series(FiniteTask.of(gym.make("Taxi-v4")).values(0.99))
    for method in methods:
        (seeds, steps), misses = TAXI_RUNS[method], []
        for seed in range(SEED, SEED + seeds):
            agent = vt.HierarchicalAgent(gym.make("Taxi-v4"), method=method, graph=graph, seed=seed)
            agent.learn(steps)
            values = pd.Series(FiniteTask.under(agent, agent.env).values(0.99))
            misses.append(int((values < optimum - 1e-6).sum()))
        print(f"{method}, {steps:,} steps: not optimal from {misses} of {len(optimum)} starts", flush=True)


def stuck(methods: Sequence[str] = ("har", "rar", "maxq", "hh", "har"), snapshots: int = 10) -> None:
    plant = functools.partial(gym.make, "pyro_vt/AGV-v0", continuous_time=True)
    for seed, method in enumerate(methods, SEED):
        agent, longest, gains = vt.HierarchicalAgent(plant(), method=method, seed=seed), [], []
        agent.learn(150_000)
        for _ in range(snapshots):
            agent.learn(10_000)
            trace = agent.trace(plant(), 2_000)
            loads = trace.state.map(lambda state: state.load)
            calls = ((loads == 0) & (loads.shift(fill_value=0) != 0)).cumsum()  # A job ends by unloading.
            longest.append(int(calls.value_counts().max()))
            gains.append(round(float(trace.reward.sum() / trace.duration.sum()), 3))
        print(f"{method}: most steps for one job {longest}, reward per second {gains}", flush=True)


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
    parts = {part.__name__: part for part in (small, settling, taxi, stuck, speed, transfer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--methods", nargs="+", help="in place of the usual ones, but for speed and transfer")
    arguments = parser.parse_args()
    chosen = arguments.parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    for name in chosen:
        if arguments.methods and name not in ("speed", "transfer"):
            parts[name](arguments.methods)
        else:
            parts[name]()
