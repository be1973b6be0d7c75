"""A two-dimensional slice through an agent's observations."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyro_vt.core.display import as_text
from pyro_vt.core.settings import require_known
from pyro_vt.core.spaces import Array
from pyro_vt.envs.cart_pole import CartPole
from pyro_vt.envs.maze import Maze
from pyro_vt.envs.mountain_car import MountainCar
from pyro_vt.envs.rooms import Rooms

if TYPE_CHECKING:
    from pyro_vt.agent import Agent

HEADINGS = np.linspace(0, 2 * np.pi, 16, endpoint=False)
WIDEST_BOUNDS = 1e6
"""Bounds further apart than this only stand for infinity."""
NAMES = {
    Rooms: ("x", "y"),
    Maze: ("x", "y"),
    MountainCar: ("Position", "Velocity"),
    CartPole: ("Cart position", "Cart velocity", "Pole angle", "Pole angular velocity"),
}


class Plane(NamedTuple):
    """A grid of observations.

    Attributes:
        edges: The cells' edges along x, then y.
        labels: What the two axes are called.
        obs: Packed observations ``(rows, columns, size)``.
        world: The Rooms or Maze whose floor this is, if it is one.
        inside: False where a cell lies in a wall, shape ``(rows, columns)``.
        heading: In a maze, the heading of highest value in each cell, in which `obs` was taken.
    """

    edges: tuple[Array, Array]
    labels: tuple[str, str]
    obs: Array
    world: Any
    inside: Array
    heading: Array | None = None

    @property
    def centres(self) -> tuple[Array, ...]:
        """Each cell's x and y, ``(rows, columns)`` each."""
        return np.meshgrid(*(_middles(edges) for edges in self.edges))


def plane(
    agent: "Agent",
    entries: Sequence[int | str],
    at: Any,
    limits: Sequence[Sequence[float]] | None,
    cells: int,
) -> Plane:
    """Lay a grid over two entries of the observation; see `pyro_vt.plots.value_map`."""
    spaces, visited = agent.spaces, agent.learner.replay.observations()[0]
    labels = spaces.labels
    for name in (entry for entry in entries if isinstance(entry, str)):
        require_known(name, labels, "entry of the observation")
    dims = tuple(labels.index(entry) if isinstance(entry, str) else entry for entry in entries)
    if spaces.size == 1 and dims == (0, 1):
        dims = (0,)
    elif len(set(dims)) != 2 or len(dims) != 2 or not all(dim in range(spaces.size) for dim in dims):
        raise ValueError(f"dims must be two different positions from 0 to {spaces.size - 1}, got {dims}.")
    if cells < 1 or (limits is not None and np.shape(limits) != (len(dims), 2)):
        raise ValueError(
            f"cells must be positive, and limits a (low, high) for each axis; got {cells} and {limits}."
        )
    edges = [
        _edges(agent, dim, visited, None if limits is None else limits[i], cells)
        for i, dim in enumerate(dims)
    ]
    along_x, along_y, *_ = *edges, np.array([0.0, 1.0])
    x, y = np.meshgrid(_middles(along_x), _middles(along_y))
    env = agent.env and agent.env.unwrapped
    if env is not None and env.observation_space != spaces.observation_space:
        env = None  # A wrapper has changed what the entries mean.
    names = [as_text(f"Observation{x}" if x[:1] in "[" else x) for x in labels]
    known = dict(enumerate(NAMES.get(type(env), ())))
    x_label, y_label, *_ = *(known.get(dim, names[dim]) for dim in dims), ""
    world = env if isinstance(env, Rooms | Maze) and dims == (0, 1) else None
    if isinstance(world, Maze) and at is None:
        return Plane((along_x, along_y), (x_label, y_label), *_in_maze(agent, world, x, y))
    if at is not None:
        base = spaces.pack(at)
    else:
        base = np.quantile(visited, 0.5, axis=0, method="nearest") if len(visited) else spaces.example
    obs = np.tile(base.astype(float), (*x.shape, 1))
    for dim, values in zip(dims, (x, y), strict=False):
        obs[..., dim] = values
    return Plane((along_x, along_y), (x_label, y_label), spaces.check(obs), world, np.ones(x.shape, bool))


def action_values(agent: "Agent", obs: Array) -> Array:
    """Evaluate the Q-function that the agent follows at packed observations, giving ``(..., actions)``."""
    values = agent.learner.values(agent.learner.encode(obs.reshape(1, -1, agent.spaces.size)))
    return values.detach().cpu().numpy().reshape(*obs.shape[:-1], -1)


def _middles(edges: Array) -> Array:
    return (edges[:-1] + edges[1:]) / 2


def _edges(agent: "Agent", dim: int, visited: Array, limits: Sequence[float] | None, cells: int) -> Array:
    low, high, categorical = (part[dim] for part in agent.spaces.entries)
    # CartPole's bounds are far wider than anything that happens in it.
    loose = not high - low < WIDEST_BOUNDS or isinstance(agent.env and agent.env.unwrapped, CartPole)
    if limits is not None:
        low, high = limits
    elif loose and len(visited) and np.ptp(visited[:, dim]):
        low, high = visited[:, dim].min(), visited[:, dim].max()
    if categorical:
        return np.arange(low - 0.5, high + 1)
    if not 0 < high - low < WIDEST_BOUNDS:
        raise ValueError(
            f"Entry {dim} of the observation has no usable range. Pass limits=[(low, high), (low, high)]."
        )
    return np.linspace(float(low), float(high), cells + 1)


def _in_maze(agent: "Agent", maze: Maze, x: Array, y: Array) -> tuple[Array, Maze, Array, Array]:
    """Read the robot's sensors in each cell, facing the way that the agent values most."""
    floor = set(maze.layout.tiles(".") + maze.layout.tiles("G"))
    inside = np.array([(a // 1, b // 1) in floor for a, b in zip(x.flat, y.flat, strict=True)]).reshape(
        x.shape
    )
    places = zip(x[inside].tolist(), y[inside].tolist(), strict=True)
    seen = np.array([[maze.observation_at((a, b, turn)) for turn in HEADINGS.tolist()] for a, b in places])
    best = action_values(agent, seen).max(-1).argmax(-1)
    obs, heading = np.zeros((*x.shape, agent.spaces.size)), np.zeros(x.shape)
    obs[inside], heading[inside] = seen[np.arange(len(seen)), best], HEADINGS[best]
    return obs, maze, inside, heading
