"""Continuous actions: swing up a heavier pendulum, given two rules that were written for the usual one."""

import math
import sys
from functools import partial

import gymnasium as gym
import numpy as np

import pyro_vt as vt


def swing_up(obs: np.ndarray, stiffness: float) -> list[float]:
    """Pump energy in until the pendulum nears the top, and hold it there."""
    cosine, sine, speed = obs
    if cosine > 0.85:
        torque = -stiffness * (math.atan2(sine, cosine) + speed / 5)
    else:
        torque = math.copysign(2, speed) * np.clip(15 * (1 - cosine) - speed**2 / 2, -1, 1)
    return [min(max(torque, -2), 2)]


def heavier() -> gym.Env:
    """Make the target."""
    return gym.make("Pendulum-v1", g=13.0)


def main(steps: int = 1_000) -> vt.Agent:
    """Learn beside a bandit over the same rules, from the same starts, and print each episode's return."""
    rules = {"soft": partial(swing_up, stiffness=5), "stiff": partial(swing_up, stiffness=12)}
    sources = vt.Sources.from_policies(rules, heavier())
    agents = {method: vt.Agent(heavier(), sources, method=method, seed=0) for method in ("bandit", "fvt")}
    print("Returns on a heavier pendulum, with two rules as sources")
    for method, agent in agents.items():
        print(f"{method:8}", *(f"{x:7.0f}" for x in agent.learn(steps).episodes["return"]))
    table = agents["fvt"].forecast(200)
    print(
        "\nForecasts of an episode", table[["mean", "low", "high"]].round(), table.attrs["verdict"], sep="\n"
    )
    return agents["fvt"]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
