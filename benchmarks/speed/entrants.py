"""Our learners and their rivals, each built as a function that takes a number of steps."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from stable_baselines3 import DQN as Rival
from timing import Entrant, Work

import pyro_vt as vt
from pyro_vt.algorithms.inference import LARGEST_CHOLESKY
from pyro_vt.core.learner import Setup
from pyro_vt.core.loop import Loop
from pyro_vt.core.method import Method
from pyro_vt.core.runtime import Scope
from pyro_vt.core.seeds import Seed
from pyro_vt.core.source import Source
from pyro_vt.experiments.experiment import METHODS
from pyro_vt.models import MLP, Features, first_order

DOMAINS = ("rooms", "cartpole", "mountain-car", "maze")
DQN = {"hidden": (64, 64), "batch_size": 64}
"""The network and batch that ``ddqn`` and its rivals share. All take one update a step."""

Task = Callable[[int], Setup]
"""Gives the setup of a number of runs."""


def builtin(name: str) -> Task:
    """Draw targets and sources as an experiment on a built-in family does."""
    return lambda runs: vt.Family.builtin(name).setup([Seed(0, run) for run in range(runs)])


def on_device(task: Task, device: str) -> Task:
    """Keep a task's tensors on a device."""
    return lambda runs: replace(task(runs), device=device)


class Drift(gym.Env):
    """A task of any number of actions: each pushes eight numbers its own way, and they should stay small."""

    def __init__(self, actions: int) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (8,))
        self.action_space = gym.spaces.Discrete(actions)
        self.pushes = np.random.default_rng(0).normal(0, 0.1, (actions, 8))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 8)
        return self.state.astype(np.float32), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.state = np.clip(self.state + self.pushes[action], -1, 1)
        return self.state.astype(np.float32), -float(self.state @ self.state), False, False, {}


def synthetic(sources: int = 10, hidden: tuple[int, ...] = (32,), actions: int = 4) -> Task:
    """Make `Drift` tasks whose sources are random networks near one another."""

    def setup(runs: int) -> Setup:
        envs = [gym.wrappers.TimeLimit(Drift(actions), 50) for _ in range(runs)]
        q, generator = MLP(Features(8), hidden, actions), torch.Generator().manual_seed(0)
        start, spaces = q.initial(generator), vt.Spaces.of(envs[0])
        members = [
            Source(f"net-{i}", q, start + 0.1 * q.initial(generator), origin="one") for i in range(sources)
        ]
        seeds = [Seed(0, run) for run in range(runs)]
        return Setup(spaces, seeds, [vt.Sources(members, spaces)] * runs, 0.99, envs)

    return setup


def loop(task: Task, method: str, runs: int = 1, **settings: Any) -> Loop:
    """Build the loop that `Agent.learn` and `vt.run` turn."""
    return Loop(Method.named(method, METHODS).build(task(runs), settings), method)


def ours(task: Task, method: str, runs: int = 1, *, total: int | None = None, **settings: Any) -> Entrant:
    """Enter whole steps: acting, the environment, storing and updating."""
    return Entrant(lambda: loop(task, method, runs, **settings).run, runs, total)


def stock_pyro(task: Task, method: str = "1-mgvt", *, closed_form: bool = False, **settings: Any) -> Entrant:
    """Enter stock Pyro's update alone, on our model and one batch, with validation off.

    Its guide is `AutoMultivariateNormal`, or rank 8 where our default is low-rank too.
    """

    def build() -> Work:
        ours = loop(task, method, **settings | {"guide": "diagonal"})
        ours.run(3)
        learner = ours.learner
        start = autoguide.init_to_value(values={"weights": learner.mean_weights()[0]})
        options = {"init_loc_fn": start, "init_scale": learner.settings.bandwidth**0.5}
        if learner.model.q.size <= LARGEST_CHOLESKY:
            guide = autoguide.AutoMultivariateNormal(learner.model, **options)
        else:
            guide = autoguide.AutoLowRankMultivariateNormal(learner.model, rank=8, **options)
        elbo = Trace_ELBO(learner.settings.draws, max_plate_nesting=0, vectorize_particles=True)
        svi, batch = SVI(learner.model, guide, pyro.optim.Adam({"lr": 1e-3}), elbo), learner.sample_batch()

        def update(count: int) -> None:
            with Scope()(), first_order() if closed_form else nullcontext():
                for _ in range(count):
                    svi.step(batch)

        return update

    return Entrant(build)


def sb3_model(task: Task, hidden: tuple[int, ...] = DQN["hidden"]) -> Any:
    """Build Stable-Baselines3's DQN, and take its first steps."""

    schedule = {"learning_starts": 0, "train_freq": 1, "target_update_interval": 500, "buffer_size": 50_000}
    network = {"batch_size": DQN["batch_size"], "policy_kwargs": {"net_arch": list(hidden)}}
    return Rival("MlpPolicy", task(1).envs[0], seed=0, device="cpu", **schedule, **network).learn(3)


def sb3(task: Task, hidden: tuple[int, ...] = DQN["hidden"]) -> Entrant:
    """Enter its whole steps."""

    def build() -> Work:
        model = sb3_model(task, hidden)

        def learn(count: int) -> None:
            model.learn(count, reset_num_timesteps=False)

        return learn

    return Entrant(build)


def call(build: Callable[[], Any], use: Callable[[Any], object]) -> Entrant:
    """Enter a call on something that is built beforehand."""

    def prepare() -> Work:
        subject = build()

        def repeat(count: int) -> None:
            for _ in range(count):
                use(subject)

        return repeat

    return Entrant(prepare)
