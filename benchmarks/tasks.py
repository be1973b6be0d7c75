"""Third-party tasks that the public agents of ``outside.py`` do not cover, with rules that control them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.optimize import minimize

CASE, SHELF = 5, 40
"""Units in one step of an order, and in one step of an observation."""


class Inventory(gym.Env):
    """or-gymnasium's lost-sales model, cut to one shop whose orders take two periods to arrive.

    An observation is the stock and the two orders on their way. An episode has 50 periods.
    """

    observation_space, action_space = gym.spaces.Box(0, np.inf, (3,)), gym.spaces.Discrete(9)

    def __init__(self, demand: float, holding: float) -> None:
        from or_gymnasium.envs import InvManagementLostSalesEnv

        lists = {"I0": [SHELF], "init_inv": [SHELF], "supply_capacity": [100], "lead_time": [2]}
        lists |= {
            "unit_price": [2, 1],
            "unit_cost": [1, 1],
            "demand_cost": [0.1, 0],
            "holding_cost": [holding, 0],
        }
        self.model = InvManagementLostSalesEnv()
        vars(self.model).update({name: np.array(x) for name, x in lists.items()})
        vars(self.model).update(num_stages=2, num_periods=50, discount=1.0, dist_param={"mu": demand})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        units, info = self.model.reset(seed=seed)
        return (units / SHELF).astype(np.float32), info

    def step(self, action: int) -> Any:
        units, profit, *rest = self.model.step(np.array([CASE * action]))
        return (units / SHELF).astype(np.float32), profit / 20, *rest


def base_stock(obs: np.ndarray, demand: float) -> int:
    """Order up to a little over three periods' demand."""
    return min(max(round((3.2 * demand - SHELF * float(obs.sum())) / CASE), 0), 8)


def reacher(gears: tuple[float, float] = (1.0, 1.0), damping: float = 1.0) -> gym.Env:
    env = gym.make("Reacher-v5")
    env.unwrapped.model.actuator_gear[:, 0] *= gears
    env.unwrapped.model.dof_damping[:2] *= damping
    return env


def reach(obs: np.ndarray, stiffness: Any, friction: Any) -> np.ndarray:
    """Turn Reacher's joints toward the nearer pair of angles that meets the target, for rows of `obs`."""
    angles, (x, y), speeds = np.arctan2(obs[:, 2:4], obs[:, :2]), obs[:, 4:6].T, obs[:, 6:8]
    elbow = np.arccos(np.clip((x**2 + y**2 - 0.1**2 - 0.11**2) / (2 * 0.1 * 0.11), -1, 1))
    elbow = np.minimum(elbow, 3.0) * np.where(angles[:, 1] < 0, -1, 1)
    shoulder = np.arctan2(y, x) - np.arctan2(0.11 * np.sin(elbow), 0.1 + 0.11 * np.cos(elbow))
    errors = np.column_stack([(shoulder - angles[:, 0] + np.pi) % (2 * np.pi) - np.pi, elbow - angles[:, 1]])
    return np.clip(stiffness * errors - friction * speeds, -1, 1)


def best_reach(gears: tuple[float, float], damping: float) -> Callable[[np.ndarray], np.ndarray]:
    """Tune that rule's gains for each joint of one arm, signs included. An optimal policy may earn more."""
    envs = [reacher(gears, damping) for _ in range(12)]

    def rule(obs: np.ndarray, log_gains: np.ndarray) -> np.ndarray:
        return np.sign(gears) * reach(np.atleast_2d(obs), *np.exp(log_gains).reshape(2, 2))

    def cost(log_gains: np.ndarray) -> float:
        obs, total = [env.reset(seed=10**6 + i)[0] for i, env in enumerate(envs)], 0.0
        for _ in range(50):
            outcomes = [env.step(x) for env, x in zip(envs, rule(np.array(obs), log_gains), strict=True)]
            obs, total = [x[0] for x in outcomes], total - sum(x[1] for x in outcomes)
        return total

    first = np.log([0.15, 0.15, 0.02, 0.02])
    simplex = first + np.eye(5, 4)
    best = minimize(cost, first, method="Nelder-Mead", options={"maxfev": 80, "initial_simplex": simplex}).x
    return lambda obs: rule(obs, best)[0]


def cart_pole(length: float = 0.5, force: float = 10.0, pole: float = 0.1) -> gym.Env:
    env = gym.make("CartPole-v1")
    changes = {"length": length, "force_mag": force, "masspole": pole}
    vars(env.unwrapped).update(changes, total_mass=1.0 + pole, polemass_length=pole * length)
    return env
