from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import pyro_vt as vt
from pyro_vt.core.source import Source
from pyro_vt.models import Features, Linear

GAMMA, STATES = 0.9, 6


class Levers(gym.Env):
    """One state. Each action pays its own reward, and takes its own time."""

    def __init__(self, rewards, *, durations=None, mask=None, ends=False, noise=0.0):
        self.observation_space, self.action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(len(rewards))
        self.rewards, self.durations = rewards, durations or [1.0] * len(rewards)
        self.ends, self.noise, self.taken = ends, noise, []
        self.info = {} if mask is None else {"action_mask": np.array(mask)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self.info

    def step(self, action):
        self.taken.append(action)
        reward = self.rewards[action] + self.noise * self.np_random.normal()
        return 0, reward, self.ends, False, self.info | {"duration": self.durations[action]}


class Corridor(gym.Env):
    """Action 1 moves toward a reward at the far end, and action 0 moves back."""

    observation_space, action_space = gym.spaces.Discrete(STATES), gym.spaces.Discrete(2)

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = max(self.state + 2 * action - 1, 0)
        done = self.state == STATES
        return min(self.state, STATES - 1), self.scale * done, done, False, {}


class Shifts(gym.Env):
    """A cycle of four hours that never ends. Each hour wants one of three actions, which `kind` rotates."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(3)

    def __init__(self, kind=0, scale=1.0, offset=0.0):
        self.kind, self.scale, self.offset, self.hour, self.right = kind, scale, offset, 0, []

    def table(self):
        return np.eye(3)[(np.arange(4) + self.kind) % 3] * [[1], [2], [0.5], [3]] - 1

    def values(self):
        q = np.zeros((4, 3))
        for _ in range(300):
            q = self.table() + GAMMA * np.roll(q.max(1), -1)[:, None]
        return q

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.hour, {}

    def step(self, action):
        row, self.hour = self.table()[self.hour], (self.hour + 1) % 4
        self.right.append(action == row.argmax())
        reward = row[action] + 0.1 * self.np_random.normal()
        return self.hour, self.scale * reward + self.offset, False, False, {}


def corridor_values(forward, scale=1.0):
    values = np.zeros((STATES, 2))
    for _ in range(200):
        best = np.append(GAMMA * values.max(1), scale)
        values[:, forward], values[:, 1 - forward] = best[1:], best[np.maximum(np.arange(STATES) - 1, 0)]
    return values


def tables(env, *values):
    """Make sources named by position from tables of values, ``(states, actions)`` or ``(actions,)``."""
    q = Linear(Features(int(env.observation_space.n)), int(env.action_space.n))
    members = [
        Source(str(i), q, torch.tensor(np.transpose(x).flatten()).float()) for i, x in enumerate(values)
    ]
    return vt.Sources(members, vt.Spaces.of(env), GAMMA)


def agent_of(env, *values, seed=0, **settings):
    return vt.Agent(env, tables(env, *values), seed=seed, **{"fourier_pairs": 4, "lookahead": 0} | settings)


def log_of(env, policy, rows):
    found, (obs, _) = [], env.reset(seed=0)
    for _ in range(rows):
        next_obs, reward, terminated, truncated, _ = env.step(action := policy(obs))
        found.append((obs, action, reward, next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    frame = pd.DataFrame(found, columns=["s", "a", "r", "s2", "end"])
    return vt.Transitions.from_frame(
        frame, obs=["s"], action="a", reward="r", next_obs=["s2"], terminated="end"
    )


@pytest.fixture(scope="session")
def toys():
    def corridor(**options):
        return gym.wrappers.TimeLimit(Corridor(**options), 20)

    named = (Levers, Shifts, corridor, corridor_values, tables, agent_of, log_of)
    return SimpleNamespace(**{x.__name__: x for x in named}, GAMMA=GAMMA, STATES=STATES)
