"""A small family and a user's learners, importable by name as a user's would be."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyro.distributions as dist
import torch
from pandas.testing import assert_frame_equal
from pyro.infer.autoguide import AutoDelta

import pyro_vt as vt
from pyro_vt.core.seeds import Seed
from pyro_vt.core.source import Source
from pyro_vt.models import MLP, Features

GOALS = {"goal": {"choice": [-1, 1]}, "slip": {"low": 0.0, "high": 0.2}}
FAULTS = {}
"""By a task's slip, what goes wrong at its environment's tenth step."""


class Corridor(gym.Env):
    """Actions 5 and 6 walk left and right. The end at ``3 * goal`` pays 1. Episodes last at most 8 steps."""

    observation_space = gym.spaces.Box(-3, 3, (1,))
    action_space = gym.spaces.Discrete(2, start=5)
    steps_taken = 0

    def __init__(self, goal=1, slip=0.0):
        self.goal, self.slip, self.age = goal, slip, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        assert action in self.action_space
        Corridor.steps_taken += 1
        self.age, self.time = self.age + 1, self.time + 1
        fault = FAULTS.get(self.slip, FAULTS.get("all")) if self.age == 10 else None
        if isinstance(fault, BaseException):
            raise fault
        if self.np_random.random() >= self.slip:
            self.place = min(max(self.place + 2 * (action - 5) - 1, -3), 3)
        arrived = self.place == 3 * self.goal
        return np.float32([self.place]), fault or float(arrived), arrived, self.time == 8, {}


class Tank(gym.Env):
    """A level to hold at `wanted`, for ever. Actions are flows in and out: in a Box, or in three notches."""

    observation_space = gym.spaces.Box(-50, 50, (1,))
    paid = []  # noqa: RUF012
    """The reward of every step that any tank has taken."""

    def __init__(self, wanted=1.0, notches=False):
        self.wanted, self.notches = wanted, notches
        self.action_space = gym.spaces.MultiDiscrete([3, 3]) if notches else gym.spaces.Box(0, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = 0.0
        return np.float32([self.level]), {}

    def step(self, action):
        assert action in self.action_space
        self.level = 0.8 * self.level + 0.2 * float(action[0] - action[1]) + self.np_random.normal(0, 0.01)
        Tank.paid.append(-abs(self.level - self.wanted))
        return np.float32([self.level]), Tank.paid[-1], False, False, {}


def fill(obs):
    return np.array([1, 0])


def drain(obs):
    return np.array([0, 1])


def pushers(strength=1.0):
    """Two sources that always go left and right."""
    q = MLP(Features(1), (), 2, bias=True)
    members = []
    for action, name in enumerate(["left", "right"]):
        weights = torch.zeros(q.size)
        weights[q.size - 2 + action] = strength
        members.append(Source(name, q, weights))
    return vt.Sources(members, vt.Spaces(Corridor.observation_space, Corridor.action_space), 0.9)


class Always:
    def __init__(self, spaces, sources, seed, action=6):
        self.action = action

    def act(self, obs):
        return self.action

    def observe(self, obs, action, reward, next_obs, terminated, truncated):
        pass


class Dice(Always):
    """Acts at random, and keeps all that it is given."""

    def __init__(self, spaces, sources, seed, gamma, bias=0.5):
        self.rng, self.bias, self.gamma, self.seen = np.random.default_rng(seed), bias, gamma, []

    def act(self, obs):
        return 5 + int(self.rng.random() < self.bias)

    def predict(self, obs):
        return 6

    def observe(self, obs, action, reward, next_obs, terminated, truncated):
        self.seen.append([float(obs[0]), action, reward, float(next_obs[0]), terminated, truncated])

    def fit(self, transitions):
        for transition in transitions:
            self.observe(*transition)

    def metrics(self):
        return {"seen": len(self.seen)}

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state, "seen": self.seen}

    def load_state_dict(self, state):
        self.rng.bit_generator.state, self.seen = state["rng"], state["seen"]


class Filler(Always):
    def __init__(self, spaces, sources, seed):
        self.action = fill(None)


CALLED = set()
"""The names of the functions below that have been called."""


def near_the_sources(sources):
    CALLED.add("prior")
    return dist.Normal(sources.mean(0), 0.5).to_event(1)


def point_guide(model):
    CALLED.add("guide")
    return AutoDelta(model)


def unedited(model):
    CALLED.add("model")
    return model


def slip_of(family, run):
    return family.target(Seed(0, run))["slip"]


def assert_same(results, expected):
    for name in ("episodes", "metrics", "evaluations", "trust", "diagnostics", "unfinished"):
        assert_frame_equal(getattr(results, name), getattr(expected, name), check_exact=True)


def interrupt_the_parent(folder, report):
    """A callback that notes each run's step, and in run 0 sends the command one Ctrl-C."""
    Path(folder, f"step-{report['run']}").write_text(str(report["step"]))
    if report["run"] == 0 and Path(folder, "step-1").exists() and not Path(folder, "sent").exists():
        Path(folder, "sent").touch()
        os.kill(os.getppid(), signal.SIGINT)


def die_once(folder, report):
    """A callback that notes every start of a run, and kills its own process in the first try at run 2."""
    if report["step"] == 1:
        with Path(folder, f"starts-{report['run']}").open("a") as file:
            print(os.getpid(), file=file)
    if report["step"] == 5 and report["run"] == 2 and not Path(folder, "died").exists():
        Path(folder, "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
