"""Heating a building, 15 minutes a step, for ever. ``heating.toml`` makes a family of it."""

import math

import gymnasium as gym
import numpy as np

KINDS = {  # Wanted degrees, hours of use (from, to), degrees a step at full heat, share of heat lost a step.
    "office": (21.0, 8, 18, 1.6, 0.04),
    "school": (19.0, 6, 14, 2.6, 0.07),
    "clinic": (24.0, 0, 24, 1.5, 0.04),
    "depot": (13.0, 4, 22, 1.8, 0.08),
    "theatre": (20.0, 16, 24, 2.4, 0.05),
    "bakery": (17.0, 0, 10, 1.2, 0.03),
}


class Building(gym.Env):
    """One of `KINDS`, wanted `warmer` by some degrees, with its heat loss multiplied by `draught`.

    Observations are the degrees inside and outside, and the sine and cosine of the time of day.
    Actions are four levels of heat, from off to full. The reward is minus the fuel burnt, and minus
    the distance from the wanted temperature while the building is in use. No episode ever ends.
    """

    observation_space = gym.spaces.Box(np.float32([0, -10, -1, -1]), np.float32([35, 20, 1, 1]))
    action_space = gym.spaces.Discrete(4)

    def __init__(self, kind="office", warmer=0.0, draught=1.0):
        wanted, self.opens, self.closes, self.power, loss = KINDS[kind]
        self.wanted, self.loss = wanted + warmer, loss * draught

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.weather, self.quarter = 17.0, 0.0, int(self.np_random.integers(96))
        return self._look(), {}

    def step(self, action):
        gust, front = self.np_random.standard_normal(2).tolist()
        heat = self.power * action / 3
        self.inside += heat - self.loss * (self.inside - self.outside) + 0.1 * gust
        self.inside = min(max(self.inside, 0.0), 35.0)
        self.weather = min(max(0.99 * self.weather + 0.3 * front, -10.0), 10.0)
        self.quarter = (self.quarter + 1) % 96
        in_use = self.opens <= self.quarter / 4 < self.closes
        reward = -0.15 * heat - 0.15 * in_use * abs(self.inside - self.wanted)
        return self._look(), reward, False, False, {}

    def _look(self):
        angle = 2 * math.pi * self.quarter / 96
        self.outside = 5 - 4 * math.cos(angle) + self.weather
        return np.float32([self.inside, self.outside, math.sin(angle), math.cos(angle)])


def thermostat(obs):
    """Hold about 19 degrees day and night, whatever the building: the controller to be replaced."""
    return min(max(round(20.5 - float(obs[0])), 0), 3)
