"""The code that the stored files were built from, which loading asks for again."""

import gymnasium as gym
import numpy as np
import pyro
import pyro.distributions as dist
from torch import nn


class Shop(gym.Env):
    """A Dict observation, actions that count from one, masks and durations."""

    observation_space = gym.spaces.Dict(day=gym.spaces.Discrete(3, start=1), stock=gym.spaces.Box(0, 4, (1,)))
    action_space = gym.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = 2.0, 0
        return self._look()

    def step(self, action):
        sold = min(self.stock, self.np_random.uniform(0, 2))
        self.stock, self.day = min(self.stock - sold + action - 1, 4.0), self.day + 1
        obs, info = self._look()
        return obs, sold - 0.2 * self.stock, False, self.day == 12, info | {"duration": float(action)}

    def _look(self):
        obs = {"day": self.day % 3 + 1, "stock": np.float32([self.stock])}
        return obs, {"action_mask": np.int8([1, 1, self.stock < 2])}


def normed():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))


def student_t(sources):
    scale = pyro.sample("scale", dist.LogNormal(-4.0, 0.5))
    return dist.StudentT(3.0, sources.mean(0), scale.unsqueeze(-1)).to_event(1)


class Counter:
    """A method of one's own."""

    def __init__(self, spaces, sources, seed):
        self.count = 0

    def act(self, obs):
        return self.count % 2

    predict = act

    def observe(self, *transition):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
