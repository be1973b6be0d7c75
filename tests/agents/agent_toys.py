"""A ring of five cells, exact sources for it, and one small agent of every method."""

import re

import gymnasium as gym
import numpy as np
import torch

import pyro_vt as vt
from pyro_vt.algorithms.methods import METHODS
from pyro_vt.core.source import Source
from pyro_vt.core.storage import digest as checksum
from pyro_vt.hierarchy.agent import METHODS as HIERARCHICAL
from pyro_vt.models import Features, Linear

CELLS, GAMMA, GOAL, LIMIT = 5, 0.8, 3, 8

EVERY = [*(name for name in METHODS if name != "mgvt"), *HIERARCHICAL, "1-mgvt", "2-mgvt"]
FLAT = [name for name in EVERY if name not in HIERARCHICAL]
WITH_VALUES = [name for name in FLAT if not name.startswith("maml")]
MAIN = ["fvt", "1-mgvt", "ddqn"]

SMALL = {
    "fvt": {"fourier_pairs": 4, "window": 256},
    "gvt|.-mgvt": {"lr": 0.02, "draws": 2, "batch_size": 16, "psi": 0.0},
    "nt|ddqn|ft|ft-greedy|gpi|mean|bandit": {
        "lr": 0.03,
        "batch_size": 16,
        "explore_steps": 150,
        "target_period": 10,
        "warmup": 5,
    },
    "maml|maml-batch": {"meta_iterations": 1, "meta_batch": 2, "episodes": 3, "hidden": (8,)},
}


class Ring(gym.Env):
    """Step left or right from a random cell. Entering the goal pays `prize` and ends the episode."""

    def __init__(self, goal=GOAL, prize=1.0):
        self.observation_space, self.action_space = gym.spaces.Discrete(CELLS), gym.spaces.Discrete(2)
        self.goal, self.prize, self.cell = goal, prize, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.goal + self.np_random.integers(1, CELLS)) % CELLS
        return self.cell, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.cell = (self.cell + 2 * int(action) - 1) % CELLS
        return self.cell, self.prize * (self.cell == self.goal), self.cell == self.goal, False, {}


gym.register("toys/Ring-v0", Ring, max_episode_steps=LIMIT, disable_env_checker=True)


class Watched(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Keeps the transitions taken, and calls `hooks[n]` on what step `n` is about to return."""

    def __init__(self, env, hooks=()):
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.hooks, self.taken, self.resets = dict(hooks), [], 0

    def reset(self, **keywords):
        self.resets += 1
        self.obs, info = self.env.reset(**keywords)
        return self.obs, info

    def step(self, action):
        outcome = self.env.step(action)
        outcome = self.hooks.pop(len(self.taken) + 1, lambda _: None)(outcome) or outcome
        self.taken.append((self.obs, action, outcome[1], outcome[0], *outcome[2:4]))
        self.obs = outcome[0]
        return outcome


def optimal_values(goal=GOAL):
    """Value iteration, giving (cells, actions)."""
    successor = (np.arange(CELLS)[:, None] + [-1, 1]) % CELLS
    q = np.zeros((CELLS, 2))
    for _ in range(200):
        q = np.where(successor == goal, 1.0, GAMMA * q.max(1)[successor])
    return q


def ring_sources(goals=(0, 1), prize=1.0):
    """Exact solutions for other goals. Each of them acts wrongly somewhere on the target."""
    q = Linear(Features(CELLS), 2)
    members = [
        Source(f"goal {x}", q, torch.tensor(prize * optimal_values(x).T.ravel()).float(), {"goal": x})
        for x in goals
    ]
    return vt.Sources(members, vt.Spaces.of(Ring()), GAMMA)


def small(method):
    return next((dict(x) for pattern, x in SMALL.items() if re.fullmatch(pattern, method)), {})


def env_for(method):
    if method in HIERARCHICAL:
        return gym.make("pyro_vt/AGV-v0" if method.startswith("fcfs") else "pyro_vt/AGVSmall-v0")
    return gym.make("toys/Ring-v0")


def class_of(method):
    return vt.HierarchicalAgent if method in HIERARCHICAL else vt.Agent


def agent_of(method, env=None, seed=0, sources=None, **settings):
    sources = None if method in HIERARCHICAL else sources or ring_sources()
    env = env_for(method) if env is None else env
    return class_of(method)(env, sources, method=method, seed=seed, **small(method) | settings)


def digest(agent):
    """All that the agent has learned and lived through, to the last bit."""

    parts = agent.learner.state_dict() | {"history": agent.history.state_dict()}
    return {name: checksum(part) for name, part in parts.items()}
