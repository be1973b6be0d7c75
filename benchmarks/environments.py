"""Time one step of each environment, bare and behind the wrappers of ``gym.make``."""

import time

import gymnasium as gym
import numpy as np

import pyro_vt  # noqa: F401

STEPS = 50_000


def microseconds_per_step(env: gym.Env) -> float:
    """Take random actions, resetting after termination or truncation, and return the mean CPU time."""
    actions = np.random.default_rng(0).integers(env.action_space.n, size=STEPS).tolist()
    env.reset(seed=0)
    start = time.process_time()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return (time.process_time() - start) / STEPS * 1e6


if __name__ == "__main__":
    ours = [f"pyro_vt/{name}-v0" for name in ("Rooms", "CartPole", "MountainCar", "Maze")]
    print(f"{'microseconds per step':24}{'bare':>8}{'wrapped':>9}")
    for name in (*ours, "CartPole-v1", "MountainCar-v0"):
        bare, wrapped = map(microseconds_per_step, (gym.make(name).unwrapped, gym.make(name)))
        print(f"{name:24}{bare:8.1f}{wrapped:9.1f}")
