"""Public agents of the RL Zoo on changed tasks: fvt beside the bandit and the best source in hindsight.

    python benchmarks/outside.py AGENTS [FAMILY ...] [--tuning] [--set KEY=VALUE ...] [--out FOLDER]

AGENTS is a folder laid out as DLR-RM/rl-trained-agents is: ``algorithm/Task-v1_1/Task-v1.zip``. Nothing is
trained. A run's score is the mean undiscounted return of its first episodes, and its regret is the best
frozen source's score on the same episodes, less that. ``--tuning`` uses other changes and other seeds.
LunarLander needs ``pip install "gymnasium[box2d]"``, and HalfCheetah ``pip install mujoco imageio``.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from common import interval

import pyro_vt as vt

EPISODES = 20
RESULTS = Path(__file__).resolve().parents[1] / "results" / "outside"


def pendulum(mass: float = 1.0, length: float = 1.0, offset: float = 0.0, gain: float = 1.0) -> gym.Env:
    env = gym.make("Pendulum-v1")
    env.unwrapped.m, env.unwrapped.l = mass, length
    return gym.wrappers.TransformAction(env, lambda asked: offset + gain * asked, env.action_space)


class _Ballast(gym.Wrapper):
    """Changes the density of the lander, whose body is built anew for each episode."""

    def __init__(self, env: gym.Env, factor: float) -> None:
        super().__init__(env)
        self.factor = factor

    def reset(self, **options: Any) -> Any:
        start = super().reset(**options)
        (hull,) = self.unwrapped.lander.fixtures
        hull.density *= self.factor
        self.unwrapped.lander.ResetMassData()
        return start


def lunar_lander(gravity: float = -10.0, wind: float = 0.0, density: float = 1.0) -> gym.Env:
    return _Ballast(
        gym.make("LunarLander-v3", gravity=gravity, enable_wind=bool(wind), wind_power=wind), density
    )


def mountain_car(force: float = 0.001, gravity: float = 0.0025) -> gym.Env:
    env = gym.make("MountainCar-v0")
    vars(env.unwrapped).update(force=force, gravity=gravity)
    return env


def half_cheetah(back_thigh: float = 1.0, gravity: float = 1.0) -> gym.Env:
    env = gym.make("HalfCheetah-v5", max_episode_steps=250)
    physics = env.unwrapped.model
    physics.actuator_gear[0, 0] *= back_thigh
    physics.opt.gravity *= gravity
    return env


@dataclass(frozen=True)
class Benchmark:
    """A task of the Zoo, its agents' algorithms, and the changes that are reported and that are tuned on."""

    make: Any
    task: str
    algorithms: str
    reported: list[dict[str, float]]
    tuning: list[dict[str, float]]

    def sources(self, agents: Path) -> vt.Sources:
        names = self.algorithms.split()
        return vt.Sources.from_sb3(
            [agents / x / f"{self.task}_1" / f"{self.task}.zip" for x in names], names=names
        )


DISCRETE = "dqn qrdqn ppo a2c trpo"
BENCHMARKS = {
    "pendulum": Benchmark(
        pendulum,
        "Pendulum-v1",
        "sac tqc ppo trpo a2c",
        [{}, {"mass": 1.6}, {"length": 1.5}, {"mass": 0.4, "length": 0.6}, {"offset": 1.0}],
        [{"mass": 1.4}, {"length": 1.3}, {"mass": 0.7}, {"offset": -0.7}],
    ),
    "lunar-lander": Benchmark(
        lunar_lander,
        "LunarLander-v2",
        DISCRETE,
        [{"wind": 15.0}, {"density": 1.4}, {"density": 0.5}, {"gravity": -4.0}],
        [{"wind": 10.0}, {"density": 1.25}, {"gravity": -6.0}],
    ),
    "mountain-car": Benchmark(
        mountain_car,
        "MountainCar-v0",
        DISCRETE,
        [{"force": 0.0007}, {"gravity": 0.0035}],
        [{"force": 0.0008}, {"gravity": 0.003}],
    ),
    "half-cheetah": Benchmark(
        half_cheetah,
        "HalfCheetah-v3",
        "sac tqc ppo trpo",
        [{"back_thigh": 0.4}, {"gravity": 1.5}],
        [{"back_thigh": 0.6}, {"gravity": 1.25}],
    ),
}


def score(env: gym.Env, sources: vt.Sources, seed: int, episodes: int, **settings: Any) -> float:
    """Learn until so many episodes are over, and average their returns."""
    agent = vt.Agent(env, sources, seed=seed, **settings)
    while len(agent.history.episodes) < episodes:
        agent.learn(100)
    return float(agent.history.episodes["return"].head(episodes).mean())


def measure(name: str, arguments: argparse.Namespace) -> pd.DataFrame:
    """Give a row of scores for each change and seed. Each is kept on disk as it comes."""
    benchmark, rows = BENCHMARKS[name], []
    sources, settings = benchmark.sources(arguments.agents), dict(x.split("=") for x in arguments.set)
    entries = {
        " ".join([arguments.label, *arguments.set]): (
            sources,
            {k: json.loads(x) for k, x in settings.items()},
        )
    }
    entries["bandit"] = sources, {"method": "bandit", "window": 1_000}
    entries |= {
        x: (sources[[x]], {"method": "bandit", "updates": 0, "epsilon_start": 0.0, "epsilon_end": 0.0})
        for x in sources.names
    }
    path = arguments.out / f"{name}.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    for change in benchmark.tuning if arguments.tuning else benchmark.reported:
        for seed in range(1_000 * arguments.tuning, 1_000 * arguments.tuning + arguments.seeds):
            scores = []
            for label, (own, options) in entries.items():
                if (key := json.dumps([label, change, seed, arguments.episodes])) not in known:
                    known[key] = score(benchmark.make(**change), own, seed, arguments.episodes, **options)
                    path.write_text(json.dumps(known))
                scores.append(known[key])
            rows.append({"family": name, "change": str(change), "fvt": scores[0], "bandit": scores[1]})
            rows[-1] |= dict(zip(sources.names, scores[2:], strict=True))
    table = pd.DataFrame(rows)
    best = table.groupby("change")[sources.names].transform("mean").idxmax(axis=1)
    table["best"] = [table.loc[row, source] for row, source in best.items()]
    return table[["family", "change", "fvt", "bandit", "best"]]


def ratio(table: pd.DataFrame) -> str:
    """Set fvt's regret over the bandit's, each family in units of the bandit's mean regret there."""
    regret = table[["fvt", "bandit"]].rsub(table.best, axis=0)
    regret = regret.div(regret.bandit.groupby(table.family).transform("sum"), axis=0).to_numpy()
    resampled = regret[np.random.default_rng(0).integers(len(regret), size=(2_000, len(regret)))].sum(1)
    low, high = np.quantile(resampled[:, 0] / resampled[:, 1], [0.025, 0.975])
    return f"{regret[:, 0].sum() / regret[:, 1].sum():.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("agents", type=Path)
    parser.add_argument("families", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=EPISODES)
    parser.add_argument("--set", action="append", default=[], help="A setting of fvt.")
    parser.add_argument("--label", default="fvt", help="Keeps these runs of fvt apart from earlier ones.")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments, tables = parser.parse_args(), []
    arguments.out.mkdir(parents=True, exist_ok=True)
    for chosen in arguments.families:
        started = time.process_time()
        tables.append(table := measure(chosen, arguments))
        regrets = [f"{x} {interval(table.best - table[x])}" for x in ("fvt", "bandit")]
        print(f"{chosen}: best source {table.best.mean():.1f}; regret of", *regrets, end="; ")
        print(f"ratio {ratio(table)}; {time.process_time() - started:.0f} s", flush=True)
    print("pooled ratio", ratio(pd.concat(tables, ignore_index=True)))
