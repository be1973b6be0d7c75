"""Families of other people's environments, with sources trained by Stable-Baselines3.

    python benchmarks/trained.py [FAMILY ...] [--cache FOLDER]

trains the missing sources, each from its own seed. `family` then describes an experiment on them.
The horizons were fixed before any method ran. LunarLander needs ``pip install "gymnasium[box2d]"``, and
Reacher and Swimmer ``pip install mujoco imageio``.
"""

import argparse
import itertools
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from common import FROZEN, GREEDY
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import pyro_vt as vt
from pyro_vt.core.storage import atomic

CACHE = Path(__file__).resolve().parents[1] / "results" / "outside-sources"
GAMMA = 0.99
TORQUES = np.linspace(-2.0, 2.0, 5, dtype=np.float32)
JOINT_TORQUES = np.array(list(itertools.product([-1, 0, 1], repeat=2)), np.float32)
PARALLEL_ENVS, CHECKPOINTS = 8, 10


def lunar_lander(gravity: float, wind_power: float) -> gym.Env:
    return gym.make("LunarLander-v3", gravity=gravity, enable_wind=True, wind_power=wind_power)


def pendulum(mass: float, length: float) -> gym.Env:
    env = gym.make("Pendulum-v1")
    env.unwrapped.m, env.unwrapped.l = mass, length
    return gym.wrappers.TransformAction(env, lambda a: TORQUES[a, None], gym.spaces.Discrete(len(TORQUES)))


def frozen_lake(map_seed: float) -> gym.Env:
    return gym.make("FrozenLake-v1", desc=generate_random_map(6, 0.8, int(map_seed)), success_rate=0.8)


def cliff_walking(slip: float) -> gym.Env:
    """Each move has the chance `slip` of being replaced by one toward the cliff."""
    env = gym.make("CliffWalking-v1", max_episode_steps=100)
    return gym.wrappers.TransformAction(
        env, lambda a: 2 if env.np_random.random() < slip else a, env.action_space
    )


def _two_joints(env: gym.Env, gears: list[float], torque: float) -> gym.Env:
    env.unwrapped.model.actuator_gear[:, 0] *= gears
    choices = gym.spaces.Discrete(len(JOINT_TORQUES))
    return gym.wrappers.TransformAction(env, lambda a: torque * JOINT_TORQUES[a], choices)


def reacher(gears: list[float], damping: float) -> gym.Env:
    env = gym.make("Reacher-v5")
    env.unwrapped.model.dof_damping[:2] *= damping
    return _two_joints(env, gears, 0.1)


def swimmer(gears: list[float], viscosity: float) -> gym.Env:
    env = gym.make("Swimmer-v5", max_episode_steps=200)
    env.unwrapped.model.opt.viscosity *= viscosity
    return _two_joints(env, gears, 1.0)


def acrobot(lengths: list[float], masses: list[float], permuted: bool = False) -> gym.Env:
    env = gym.make("Acrobot-v1")
    arm = env.unwrapped
    arm.LINK_LENGTH_1, arm.LINK_LENGTH_2 = lengths
    arm.LINK_COM_POS_1, arm.LINK_COM_POS_2 = lengths[0] / 2, lengths[1] / 2
    arm.LINK_MASS_1, arm.LINK_MASS_2 = masses
    return gym.wrappers.TransformAction(env, lambda a: 2 - a, env.action_space) if permuted else env


@dataclass(frozen=True)
class Benchmark:
    """A family's tasks and horizon, and how its sources are trained."""

    env: Any
    tasks: dict[str, Any]
    horizon: int
    training_steps: int
    lr: float = 1e-3
    n_steps: int = 3
    exploration: float = 0.3
    eval_episodes: int = 8
    good_enough: float = np.inf
    sources: range = range(5)
    first_permuted: int | None = None

    def source_task(self, index: int) -> dict[str, Any]:
        task = vt.Family(self.env, self.tasks).tasks_to_solve(index + 1, seed=0)[index]
        permuted = self.first_permuted is not None and index >= self.first_permuted
        return task | {"permuted": True} if permuted else task

    def archive(self, index: int, cache: Path) -> Path:
        return cache / f"{self.env.__name__}-{index}.zip"


def _between(low: Any, high: Any) -> dict[str, Any]:
    return {"low": low, "high": high}


_ARMS = {"lengths": _between([0.7, 0.7], [1.3, 1.3]), "masses": _between([0.7, 0.7], [1.3, 1.3])}
_FACTOR = {"low": 0.4, "high": 2.5, "log": True}
_GEARS = {"gears": _FACTOR | _between([0.4, 0.4], [2.5, 2.5])}
_MIXED = Benchmark(acrobot, _ARMS, horizon=5_000, training_steps=48_000, sources=range(6), first_permuted=3)
BENCHMARKS = {
    "frozen-lake": Benchmark(
        frozen_lake,
        {"map_seed": _between(0.0, 1e9)},
        horizon=5_000,
        training_steps=80_000,
        lr=3e-4,
        n_steps=1,
        exploration=0.8,
        eval_episodes=48,
    ),
    "pendulum": Benchmark(
        pendulum,
        {"mass": _between(0.7, 1.4), "length": _between(0.7, 1.4)},
        horizon=5_000,
        training_steps=48_000,
        lr=2e-3,
    ),
    "cliff-walking": Benchmark(
        cliff_walking,
        {"slip": _between(0.0, 0.15)},
        horizon=3_000,
        training_steps=32_000,
        lr=2e-3,
        n_steps=1,
        eval_episodes=24,
        sources=range(4),
    ),
    "mixed": _MIXED,
    "wrong": replace(_MIXED, horizon=20_000, sources=range(3, 6)),
    "lunar-lander": Benchmark(
        lunar_lander,
        {"gravity": _between(-11.5, -7.0), "wind_power": _between(0.0, 12.0)},
        horizon=10_000,
        training_steps=280_000,
        exploration=0.15,
        good_enough=220.0,
    ),
    "reacher": Benchmark(reacher, _GEARS | {"damping": _FACTOR}, horizon=5_000, training_steps=80_000),
    "swimmer": Benchmark(swimmer, _GEARS | {"viscosity": _FACTOR}, horizon=5_000, training_steps=80_000),
}

_GENTLE = {"target": "double", "target_period": 100, "warmup": 1_000, "lr": 3e-5, "updates": 1, **GREEDY}
_SCRATCH = {"ddqn": {"warmup": 200, "target_period": 100, "explore_steps": 500, "updates": 2}}
_ACROBOT = {"gpi mean bandit ft-greedy": FROZEN, "bandit": {"window": 120, "optimism": 0.0}}
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "frozen-lake": {"gpi": {"updates": 0}, "mean": {"updates": 1}, "bandit": {"commit": 1_000}},
    "pendulum": {"gpi mean bandit ft-greedy": FROZEN},
    "lunar-lander": {"gpi mean": {"updates": 0}, "bandit ft-greedy": _GENTLE, "bandit": {"window": 1_000}},
    "mixed": _ACROBOT,
    "cliff-walking": {"gpi mean bandit": FROZEN, "mean": {"updates": 1}},
    "wrong": {},
    "reacher": {"gpi bandit": FROZEN, "mean": {"updates": 1, "lr": 1e-4, **GREEDY}},
    "swimmer": {"gpi bandit": FROZEN, "mean": _GENTLE | {"warmup": 50}},
}
"""The rivals' settings by family, from ``tune_rivals.py``."""


def family(name: str, cache: Path = CACHE) -> vt.Family:
    """Describe a family, first training any source that `cache` lacks."""
    benchmark = BENCHMARKS[name]
    train(benchmark, cache)
    read = vt.Sources.from_sb3([benchmark.archive(index, cache) for index in benchmark.sources])
    notes = [json.loads((cache / f"{source}.json").read_text()) for source in read.names]
    members = [replace(x, task=note["task"]) for x, note in zip(read, notes, strict=True)]
    return vt.Family(
        benchmark.env,
        benchmark.tasks,
        vt.Sources(members, read.spaces, read.gamma),
        settings=_SCRATCH | SETTINGS[name],
        gamma=GAMMA,
        steps=benchmark.horizon,
        curve_episodes=10,
        name=name,
    )


def train(benchmark: Benchmark, cache: Path) -> None:
    """Train the sources that `cache` lacks. A source is finished once its JSON note is there."""
    for index in benchmark.sources:
        note = benchmark.archive(index, cache).with_suffix(".json")
        if not note.exists():
            summary = _train_one(benchmark, index, cache)
            with atomic(note) as temporary:
                temporary.write_text(json.dumps(summary))
            print(note.stem, summary, flush=True)


def _train_one(benchmark: Benchmark, index: int, cache: Path) -> dict[str, Any]:
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    started, task, archive = (
        time.process_time(),
        benchmark.source_task(index),
        benchmark.archive(index, cache),
    )
    envs, judges = (make_vec_env(benchmark.env, PARALLEL_ENVS, env_kwargs=task) for _ in range(2))
    model = DQN(
        "MlpPolicy",
        envs,
        learning_rate=lambda remaining: benchmark.lr * (0.2 + remaining),
        buffer_size=100_000,
        learning_starts=1_000,
        batch_size=128,
        gamma=GAMMA,
        train_freq=4,
        gradient_steps=PARALLEL_ENVS,
        n_steps=benchmark.n_steps,
        target_update_interval=400,
        exploration_fraction=benchmark.exploration,
        policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
        seed=100 * (index + 1),
        device="cpu",
    )
    returns = []

    def greedy_return(seed: int, episodes: int) -> float:
        judges.seed(seed)
        return float(evaluate_policy(model, judges, episodes)[0])

    def keep_best(*_: Any) -> bool:
        done, rest = divmod(model.num_timesteps, benchmark.training_steps // CHECKPOINTS)
        if not rest and 2 * done >= CHECKPOINTS:
            returns.append(greedy_return(0, benchmark.eval_episodes))
            if returns[-1] == max(returns):
                model.save(archive)
        return max(returns, default=-np.inf) < benchmark.good_enough

    cache.mkdir(parents=True, exist_ok=True)
    model.learn(benchmark.training_steps, keep_best)
    model.set_parameters(str(archive))
    return {
        "task": task,
        "checkpoints": np.round(returns, 2).tolist(),
        "return": round(greedy_return(1_000, 2 * benchmark.eval_episodes), 2),
        "seconds": round(time.process_time() - started),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--cache", type=Path, default=CACHE)
    arguments = parser.parse_args()
    for chosen in arguments.families:
        train(BENCHMARKS[chosen], arguments.cache)
