"""Values, uncertainty and the greedy policy over two dimensions of the state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pyro_vt.core.display import axes, distinct_colours, legend_beside
from pyro_vt.core.spaces import Array
from pyro_vt.envs.maze import Maze
from pyro_vt.envs.rooms import Rooms
from pyro_vt.plots.plane import Plane, action_values, plane

if TYPE_CHECKING:
    from pyro_vt.agent import Agent

Limits = Sequence[Sequence[float]] | None
SIZE = (5.4, 4.4)
DRAWS = 64
ROOMS_ACTIONS = {"up": (0, 1), "right": (1, 0), "down": (0, -1), "left": (-1, 0)}


def value_map(
    agent: "Agent",
    dims: Sequence[int | str] = (0, 1),
    *,
    at: Any = None,
    limits: Limits = None,
    cells: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Draw the value of the greedy action.

    Args:
        agent: Any agent that holds a Q-function.
        dims: The entries of the flattened observation that go along x and y, by position or by their
            names in ``agent.spaces.labels``.
        at: An observation that fixes the other entries. By default the median of those visited; in
            a maze, the sensors' real readings in the heading of highest value.
        limits: ``(low, high)`` for x and for y. By default the space's bounds, or else the visited range.
        cells: Grid cells along each continuous axis.
        ax: Where to draw.
    """
    grid = plane(agent, dims, at, limits, cells)
    return _heat(grid, action_values(agent, grid.obs).max(-1), "Value of the greedy action", "viridis", ax)


def uncertainty_map(
    agent: "Agent",
    dims: Sequence[int | str] = (0, 1),
    *,
    at: Any = None,
    limits: Limits = None,
    cells: int = 40,
    of: str = "value",
    ax: Axes | None = None,
) -> Axes:
    """Draw the posterior's doubt. The other arguments are those of `value_map`.

    Args:
        of: ``"value"`` for the standard deviation of the greedy action's value, or ``"action"`` for
            the probability that another action is better.
    """
    if of not in ("value", "action"):
        raise ValueError(f'of must be "value" or "action", got {of!r}.')
    learner, grid = agent.posterior, plane(agent, dims, at, limits, cells)
    belief = learner.q_values(grid.obs.reshape(1, -1, agent.spaces.size), DRAWS)
    doubt = belief.std if of == "value" else 1 - belief.p_best
    greedy = action_values(agent, grid.obs).argmax(-1, keepdims=True)
    chosen = np.take_along_axis(doubt.reshape(*grid.inside.shape, -1), greedy, -1)[..., 0]
    title = "Standard deviation of the value" if of == "value" else "Chance that another action is better"
    return _heat(grid, chosen, title, "cividis", ax)


def policy_map(
    agent: "Agent",
    dims: Sequence[int | str] = (0, 1),
    *,
    at: Any = None,
    limits: Limits = None,
    cells: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the greedy action: arrows in Rooms and Maze, and colours elsewhere. See `value_map`."""
    # Arrows need room, and with these counts the walls fall between them.
    usual = {Rooms: 18, Maze: 20}.get(type(agent.env and agent.env.unwrapped), 60)
    grid = plane(agent, dims, at, limits, usual if cells is None else cells)
    greedy, ax = action_values(agent, grid.obs).argmax(-1), axes(ax, SIZE)
    colours = np.array(distinct_colours(agent.spaces.actions))
    names = [str(agent.spaces.first_action + index) for index in range(len(colours))]
    arrows: dict[str, Any] = {
        "pivot": "middle",
        "angles": "xy",
        "width": 0.007,
        "headwidth": 3,
        "headlength": 3.5,
        "headaxislength": 3.2,
    }
    arrows |= {"scale_units": "width", "scale": 1.25 * greedy.shape[1]}
    if grid.heading is not None:
        places, heading = (part[grid.inside] for part in grid.centres), grid.heading[grid.inside]
        ax.quiver(*places, np.cos(heading), np.sin(heading), color=colours[0], **arrows)
        return _framed(grid, "Heading of highest value", ax)
    if isinstance(grid.world, Rooms) and len(names) == len(ROOMS_ACTIONS):
        names, moves = list(ROOMS_ACTIONS), np.array(list(ROOMS_ACTIONS.values()))[greedy]
        ax.quiver(*grid.centres, moves[..., 0], moves[..., 1], color=colours[greedy.ravel()], **arrows)
    else:
        ax.pcolormesh(*grid.edges, greedy, cmap=ListedColormap(colours), vmin=-0.5, vmax=len(colours) - 0.5)
        legend_beside(ax, {names[i]: Patch(color=colours[i]) for i in np.unique(greedy)}, title="Action")
    return _framed(grid, "Greedy action", ax)


def _heat(grid: Plane, values: Array, title: str, colours: str, ax: Axes | None) -> Axes:
    ax = axes(ax, SIZE)
    shown = np.ma.masked_array(values, ~grid.inside)
    # A few cells that no episode visits, such as those inside a goal, should not set the scale.
    low, high, highest = np.quantile(values[grid.inside], [0, 0.985, 1])
    clipped = 0 < 1.25 * (high - low) < highest - low
    mesh = ax.pcolormesh(*grid.edges, shown, cmap=colours, vmax=high if clipped else None, rasterized=True)
    ax.figure.colorbar(mesh, cax=ax.inset_axes((1.03, 0, 0.04, 1)), extend="max" if clipped else "neither")
    return _framed(grid, title, ax)


def _framed(grid: Plane, title: str, ax: Axes) -> Axes:
    """Add the labels, and any walls and goal."""
    if isinstance(grid.world, Maze):
        ax.pcolormesh(
            *grid.edges, np.ma.masked_array(grid.inside, grid.inside), cmap=ListedColormap(["0.75"])
        )
    if grid.world is not None:
        halo = [patheffects.withStroke(linewidth=4, foreground="white")] * isinstance(grid.world, Rooms)
        ax.add_collection(LineCollection(grid.world.walls, colors="black", linewidths=2, path_effects=halo))
        goals = np.array(grid.world.layout.tiles("G")) + 0.5 if isinstance(grid.world, Maze) else [[9.6, 9.6]]
        ax.plot(*np.transpose(goals), "*", markersize=14, color="white", markeredgecolor="black")
        ax.set_aspect("equal")
    for axis, edges in zip((ax.xaxis, ax.yaxis), grid.edges, strict=True):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=bool(np.all(np.diff(edges) == 1))))
    if not grid.labels[1]:
        ax.set_yticks([])
    x, y = (edges[[0, -1]] for edges in grid.edges)
    ax.set(xlabel=grid.labels[0], ylabel=grid.labels[1], title=title, xlim=x, ylim=y)
    ax.spines[:].set_visible(True)
    return ax
