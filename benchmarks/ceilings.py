"""Nearly optimal policies, by value iteration on the equations of some tasks with few states."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse, stats
from tasks import CASE, SHELF

Policy = Callable[[Any], Any]


def _interpolation(axes: list[np.ndarray], points: list[np.ndarray]) -> sparse.csr_array:
    """Give the matrix that reads a table on an even grid at some points, linearly along each axis."""
    columns, shares = np.zeros((points[0].size, 1), int), np.ones((points[0].size, 1), np.float32)
    for axis, point in zip(axes, points, strict=True):
        place = np.clip((point.ravel() - axis[0]) / (axis[1] - axis[0]), 0, len(axis) - 1 - 1e-9)[:, None]
        below = columns * len(axis) + place.astype(int)
        columns = np.hstack([below, below + 1])
        shares = np.hstack([shares * (1 - place % 1), shares * (place % 1)]).astype(np.float32)
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return sparse.csr_array(
        (shares.ravel(), columns.ravel(), starts), (len(columns), math.prod(map(len, axes)))
    )


def pendulum_policy(mass: float = 1.0, length: float = 1.0, offset: float = 0.0, gain: float = 1.0) -> Policy:
    axes = [np.linspace(-np.pi, np.pi, 241), np.linspace(-8, 8, 201)]

    def step(angle: Any, speed: Any, asked: np.ndarray) -> tuple[Any, sparse.csr_array]:
        torque = np.clip(offset + gain * asked, -2, 2)
        reward = -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = np.clip(speed + 0.05 * (15 / length * np.sin(angle) + 3 * torque / (mass * length**2)), -8, 8)
        return reward, _interpolation(axes, [(angle + 0.05 * speed + np.pi) % (2 * np.pi) - np.pi, speed])

    asked, angle, speed = np.meshgrid(np.linspace(-2, 2, 9), *axes, indexing="ij")
    (reward, moves), values = step(angle, speed, asked), np.zeros(angle[0].size, np.float32)
    reward = np.float32(reward).ravel()
    for _ in range(200):
        values = (reward + moves @ values).reshape(len(asked), -1).max(0)

    def policy(obs: np.ndarray) -> np.ndarray:
        asked = np.linspace(-2, 2, 81)
        reward, moves = step(math.atan2(obs[1], obs[0]), obs[2], asked)
        return np.float32([asked[(reward + moves @ values).argmax()]])

    return policy


def heating_policy(building: Any) -> Policy:
    """Sweep back through three days, with the two noises at two points each."""
    axes = [np.linspace(0, 35, 141), np.linspace(-10, 10, 21)]
    level, inside, weather = np.meshgrid(np.arange(4), *axes, indexing="ij")
    heat, values, tables = building.power * level / 3, np.zeros(inside[0].size), {}
    days = []
    for quarter in range(96):
        outside = 5 - 4 * math.cos(2 * math.pi * quarter / 96) + weather
        later = inside + heat - building.loss * (inside - outside)
        in_use = building.opens <= (quarter + 1) % 96 / 4 < building.closes
        moves = [_interpolation(axes, [later + 0.1 * x, 0.99 * weather + 0.3 * x]) for x in (-1, 1)]
        miss = (abs(later - 0.1 - building.wanted) + abs(later + 0.1 - building.wanted)) / 2
        days.append((-0.15 * (heat + in_use * miss).ravel(), (moves[0] + moves[1]) / 2))
    for quarter in 3 * [*reversed(range(96))]:
        tables[quarter] = (days[quarter][0] + days[quarter][1] @ values).reshape(4, -1)
        values = tables[quarter].max(0)

    def policy(obs: np.ndarray) -> int:
        quarter = round(math.atan2(obs[2], obs[3]) / (2 * math.pi) * 96) % 96
        here = _interpolation(axes, [obs[:1], obs[1:2] - 5 + 4 * obs[3]])
        return int((here @ tables[quarter].T).argmax())

    return policy


def inventory_policy(demand: float, holding: float) -> Policy:
    stock, arriving, order = np.arange(161), CASE * np.arange(9), np.arange(9)
    asked = np.arange(100)
    held = np.minimum(stock[:, None] + arriving, stock[-1])[..., None]
    sold, chance = np.minimum(held, asked), stats.poisson.pmf(asked, demand)
    reward = (2 * sold - 0.1 * (asked - sold) - holding * (held - sold)) @ chance
    values = np.zeros((len(stock), 9, 9))
    for _ in range(40):
        later = np.einsum("sad,sadbo->sabo", np.broadcast_to(chance, sold.shape), values[held - sold])
        table = reward[..., None, None] - CASE * order + later
        values = table.max(-1)

    def policy(obs: np.ndarray) -> int:
        units = np.rint(SHELF * obs).astype(int)
        return int(table[min(units[0], stock[-1]), units[1] // CASE, units[2] // CASE].argmax())

    return policy


def mountain_car_policy(force: float = 0.001, gravity: float = 0.0025) -> Policy:
    axes = [np.linspace(-1.2, 0.6, 241), np.linspace(-0.07, 0.07, 241)]

    def step(action: Any, place: Any, speed: Any) -> tuple[Any, sparse.csr_array]:
        speed = np.clip(speed + (action - 1) * force - gravity * np.cos(3 * place), -0.07, 0.07)
        place = np.maximum(place + speed, -1.2)
        return (place < 0.5).ravel(), _interpolation(axes, [place, np.where(place > -1.2, speed, 0)])

    (goes_on, moves), values = step(*np.meshgrid(np.arange(3), *axes, indexing="ij")), np.zeros(241**2)
    for _ in range(250):
        values = (goes_on * (moves @ values) - 1).reshape(3, -1).max(0)

    def policy(obs: np.ndarray) -> int:
        goes_on, moves = step(np.arange(3), *obs.tolist())
        return int((goes_on * (moves @ values)).argmax())

    return policy
