"""Pictures. Each function draws on the axes that it is given, or on new ones, and returns them."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from matplotlib import patheffects
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image

from pyro_vt.agent import Agent
from pyro_vt.algorithms.variational import VariationalLearner
from pyro_vt.analysis.belief import Belief, PosteriorLearner
from pyro_vt.analysis.traces import dynamics, elbo, forecast, spent, trust
from pyro_vt.core.actions import BoxCodec
from pyro_vt.core.agent import BaseAgent
from pyro_vt.core.display import PALETTE, as_text, axes, distinct_colours, legend_beside
from pyro_vt.core.settings import require_known
from pyro_vt.core.spaces import Array
from pyro_vt.envs.cart_pole import CartPole
from pyro_vt.envs.maze import Maze
from pyro_vt.envs.mountain_car import MountainCar
from pyro_vt.envs.rooms import Rooms

__all__ = [
    "dynamics",
    "elbo",
    "forecast",
    "learning_curve",
    "policy_map",
    "projection",
    "rollout",
    "spent",
    "trust",
    "uncertainty_map",
    "value_map",
]

Limits = Sequence[Sequence[float]] | None
SIZE = (5.4, 4.4)
DRAWS = 64
ROOMS_ACTIONS = {"up": (0, 1), "right": (1, 0), "down": (0, -1), "left": (-1, 0)}
HEADINGS = np.linspace(0, 2 * np.pi, 16, endpoint=False)
WIDEST_BOUNDS = 1e6
"""Bounds further apart than this only stand for infinity."""
NAMES = {
    Rooms: ("x", "y"),
    Maze: ("x", "y"),
    MountainCar: ("Position", "Velocity"),
    CartPole: ("Cart position", "Cart velocity", "Pole angle", "Pole angular velocity"),
}
PROJECTED_DRAWS, PROJECTED_STATES = 150, 128
MOST_VISITED = 10_000
NAMED_ACTIONS = 12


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


def learning_curve(subject: Any, *, last: int = 20, ax: Axes | None = None) -> Axes:
    """Draw the learning curves of results, or the episodes of an agent or its history.

    One run gets a dot for each episode, and the mean of the `last` ones with its 95% t interval.
    """
    if hasattr(subject, "curves"):
        return subject.plot(ax)
    return getattr(subject, "history", subject).plot(ax, last=last)


def value_map(
    agent: Agent,
    dims: Sequence[int | str] = (0, 1),
    *,
    at: Any = None,
    limits: Limits = None,
    cells: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Draw the value of the greedy action.

    Args:
        agent: Any agent that holds values, or whose deployed source does.
        dims: The entries of the flattened observation that go along x and y, by position or by their
            names in ``agent.spaces.labels``.
        at: An observation that fixes the other entries. By default the median of those visited; in
            a maze, the sensors' real readings in the heading of highest value.
        limits: ``(low, high)`` for x and for y. By default the space's bounds, or else the visited range.
        cells: Grid cells along each continuous axis.
        ax: Where to draw.
    """
    grid = _plane(agent, dims, at, limits, cells)
    return _heat(grid, _greedy_values(agent, grid.obs), "Value of the greedy action", "viridis", ax)


def uncertainty_map(
    agent: Agent,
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
            the probability that another Discrete action is better.
    """
    if of not in ("value", "action"):
        raise ValueError(f'of must be "value" or "action", got {of!r}.')
    if of == "action" and not agent.spaces.discrete:
        raise ValueError(f'of="action" needs Discrete actions, got {agent.spaces.action_space}.')
    learner, grid = agent.posterior, _plane(agent, dims, at, limits, cells)
    obs = grid.obs.reshape(1, -1, agent.spaces.size)
    with agent.learner.context():
        belief, greedy = Belief(learner), _greedy(agent, obs)
        if of == "value":
            doubt = belief.values(belief.weights(DRAWS), obs, greedy).double().std(0).cpu().numpy()
        else:
            best = torch.cat([belief.values(some, obs).argmax(-1) for some in belief.weights(DRAWS).split(8)])
            doubt = (best.cpu().numpy() != greedy).mean(0)
    title = "Standard deviation of the value" if of == "value" else "Chance that another action is better"
    return _heat(grid, doubt.reshape(grid.inside.shape), title, "cividis", ax)


def policy_map(
    agent: Agent,
    dims: Sequence[int | str] = (0, 1),
    *,
    at: Any = None,
    limits: Limits = None,
    cells: int | None = None,
    entry: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the greedy action: arrows in Rooms and Maze, and colours elsewhere. See `value_map`.

    Args:
        entry: Which entry of a flattened Box or MultiDiscrete action to show.
    """
    codec = agent.spaces.action_codec
    if entry not in range(codec.example.size):
        raise ValueError(f"entry must be a position from 0 to {codec.example.size - 1}, got {entry!r}.")
    # Arrows need room, and with these counts the walls fall between them.
    usual = {Rooms: 18, Maze: 20}.get(type(agent.env and agent.env.unwrapped), 60)
    grid = _plane(agent, dims, at, limits, usual if cells is None else cells)
    actions = codec.unpack(_greedy(agent, grid.obs)).reshape(*grid.inside.shape, -1)[..., entry]
    title = "Greedy action" + f", entry {entry}" * (codec.example.size > 1)
    if isinstance(codec, BoxCodec):
        return _heat(grid, actions, title, "coolwarm", ax, (codec.low[entry], codec.high[entry]))
    first, count = (int(np.ravel(x)[entry]) for x in (codec.unpack(codec.example), codec.counts))  # type: ignore[attr-defined]
    greedy, colours, ax = actions - first, np.array(distinct_colours(count)), axes(ax, SIZE)
    names = [str(first + index) for index in range(count)]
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
        commonest = sorted(index for index, _ in Counter(greedy.flat).most_common(NAMED_ACTIONS))
        legend_beside(ax, {names[i]: Patch(color=colours[i]) for i in commonest}, title="Action")
    return _framed(grid, title, ax)


def _heat(
    grid: Plane,
    values: Array,
    title: str,
    colours: str,
    ax: Axes | None,
    span: tuple[float, float] | None = None,
) -> Axes:
    ax = axes(ax, SIZE)
    shown = np.ma.masked_array(values, ~grid.inside)
    # A few cells that no episode visits, such as those inside a goal, should not set the scale.
    low, high, highest = np.quantile(values[grid.inside], [0, 0.985, 1])
    clipped = span is None and 0 < 1.25 * (high - low) < highest - low
    vmin, vmax = span or (None, high if clipped else None)
    mesh = ax.pcolormesh(*grid.edges, shown, cmap=colours, vmin=vmin, vmax=vmax, rasterized=True)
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


def _plane(
    agent: Agent,
    entries: Sequence[int | str],
    at: Any,
    limits: Sequence[Sequence[float]] | None,
    cells: int,
) -> Plane:
    """Lay a grid over two entries of the observation; see `value_map`."""
    spaces, visited = agent.spaces, agent.learner.replay.observations(MOST_VISITED)[0]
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


def _greedy(agent: Agent, obs: Array) -> Array:
    """Return the deployed policy's packed actions at packed observations with any leading axes."""
    with agent.learner.context():
        actions = agent.learner.greedy(obs.reshape(1, -1, agent.spaces.size), None)
    return actions.reshape(obs.shape[:-1] + agent.spaces.action_codec.shape)


def _greedy_values(agent: Agent, obs: Array) -> Array:
    """Return those actions' values: by the posterior, or without one by the deployed source."""
    flat = obs.reshape(-1, agent.spaces.size)
    with agent.learner.context():
        if isinstance(agent.learner, PosteriorLearner):
            values = Belief(agent.learner).mean_values(flat[None], _greedy(agent, flat)[None])
        else:
            values = agent.as_source().state_values(flat, agent.spaces)
    return values.reshape(obs.shape[:-1])


def _middles(edges: Array) -> Array:
    return (edges[:-1] + edges[1:]) / 2


def _edges(agent: Agent, dim: int, visited: Array, limits: Sequence[float] | None, cells: int) -> Array:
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


def _in_maze(agent: Agent, maze: Maze, x: Array, y: Array) -> tuple[Array, Maze, Array, Array]:
    """Read the robot's sensors in each cell, facing the way that the agent values most."""
    floor = set(maze.layout.tiles(".") + maze.layout.tiles("G"))
    inside = np.array([(a // 1, b // 1) in floor for a, b in zip(x.flat, y.flat, strict=True)]).reshape(
        x.shape
    )
    places = zip(x[inside].tolist(), y[inside].tolist(), strict=True)
    seen = np.array([[maze.observation_at((a, b, turn)) for turn in HEADINGS.tolist()] for a, b in places])
    best = _greedy_values(agent, seen).argmax(-1)
    obs, heading = np.zeros((*x.shape, agent.spaces.size)), np.zeros(x.shape)
    obs[inside], heading[inside] = seen[np.arange(len(seen)), best], HEADINGS[best]
    return obs, maze, inside, heading


def projection(agent: Agent, *, space: str | None = None, obs: Any = None, ax: Axes | None = None) -> Axes:
    """Project draws from the prior and the posterior, and the sources, on one plane.

    The x axis runs from the sources' mean to the posterior's. The y axis is the direction, across
    that one, in which the sources differ most. Distances are root mean squares per weight or value.

    Args:
        agent: A variational agent.
        space: ``"weights"``, or ``"values"`` to compare Q-values, which any architectures allow.
            Sources without any are left out. By default weights if the posterior is over the sources' own.
        obs: The observations at which values are compared. By default some that were visited.
        ax: Where to draw.
    """
    shared = isinstance(agent.posterior, VariationalLearner)
    space = space or ("weights" if shared and obs is None else "values")
    if space != "values" and (space != "weights" or not shared):
        known = '"weights" or "values"' if shared else f'"values" for the method {agent.method}'
        raise ValueError(f"space must be {known}, got {space!r}.")
    with agent.learner.context():
        prior, posterior, named = _points(agent, space, obs)
    sources = np.reshape(list(named.values()), (-1, prior.shape[1]))
    centre = (sources if named else prior).mean(0)
    moved = posterior.mean(0) - centre
    moved /= np.linalg.norm(moved) or 1
    spread = (sources if len(sources) > 2 else prior[:32]) - centre
    across = np.linalg.svd(spread - np.outer(spread @ moved, moved), full_matrices=False)[2][0]
    basis = np.stack([moved, across], axis=1) / np.sqrt(len(centre))
    prior, posterior, sources = (points @ basis - centre @ basis for points in (prior, posterior, sources))
    ax = axes(ax)
    marks = {
        "prior": ax.scatter(prior[:, 0], prior[:, 1], s=70, color=PALETTE[5], alpha=0.3, linewidths=0),
        "sources": ax.scatter(
            sources[:, 0], sources[:, 1], s=22, color="black", marker="x", linewidths=1.2, zorder=3
        ),
        "posterior": ax.scatter(
            posterior[:, 0], posterior[:, 1], s=18, color=PALETTE[1], alpha=0.6, linewidths=0
        ),
    }
    # The most trusted get marks of their own, since names beside the points would collide.
    for name, marker in zip((x for x in agent.trust() if x in named), "os^", strict=False):
        x, y = sources[list(named).index(name)]
        marks[as_text(name) + " "] = ax.scatter(
            x, y, s=130, marker=marker, facecolors="none", edgecolors="black"
        )
    legend_beside(ax, marks)
    title = "Weights" if space == "weights" else "Q-values"
    ax.set(
        title=title,
        xlabel="From the sources' mean toward the posterior's",
        ylabel="Where the sources differ most",
    )
    ax.locator_params(nbins=6)
    return ax


def _points(agent: Agent, space: str, obs: Any) -> tuple[Array, Array, dict[str, Array]]:
    """Return the prior's draws and the posterior's as rows, and the sources by name."""
    belief, spaces, replay = Belief(agent.posterior), agent.spaces, agent.learner.replay
    points = [belief.prior_weights(PROJECTED_DRAWS), belief.weights(PROJECTED_DRAWS)]
    if space == "weights":
        named = {source.name: source.weights.numpy() for source in agent.sources}
    else:
        if obs is None:
            states = replay.steps(replay.spread(PROJECTED_STATES)).obs[0]
        else:
            states = spaces.pack_many(obs).reshape(-1, spaces.size)
        # A few actions are compared in full, and otherwise the deployed one.
        actions = None if spaces.discrete and spaces.actions <= NAMED_ACTIONS else _greedy(agent, states)
        points = [belief.values(x, states[None], None if actions is None else actions[None]) for x in points]
        valued = (source for source in agent.sources if source.q is not None or source.critic is not None)
        named = {source.name: source.q_values(states, spaces, actions).ravel() for source in valued}
    prior, posterior = (x.flatten(1).cpu().numpy() for x in points)
    return prior, posterior, named


class Rollout(FuncAnimation):
    """A Matplotlib animation, which a notebook shows as a small GIF. ``save("episode.gif")`` writes one.

    Attributes:
        frames: The pictures, each of shape ``(height, width, 3)``.
        ax: The axes that they are drawn on.
    """

    def __init__(self, frames: Sequence[Array], fps: float, ax: Axes | None) -> None:
        self.frames, self.fps = frames, fps
        height, width = frames[0].shape[:2]
        self.ax = ax or Figure(figsize=(width / 100, height / 100), dpi=100).add_axes((0, 0, 1, 1))
        self.ax.set_axis_off()
        image = self.ax.imshow(frames[0])
        super().__init__(self.ax.figure.figure, image.set_data, frames, interval=1000 / fps)
        self._draw_was_started = True  # Showing it as a GIF is no reason to warn that it never ran.

    def _repr_html_(self) -> str:
        # With one palette for all, a GIF stores only what changes between frames.
        some = np.concatenate(self.frames[:: len(self.frames) // 4 + 1])
        palette = Image.fromarray(some).quantize(128, Image.Quantize.FASTOCTREE)
        first, *rest = (
            Image.fromarray(x).quantize(palette=palette, dither=Image.Dither.NONE) for x in self.frames
        )
        with io.BytesIO() as file:
            first.save(
                file,
                "GIF",
                save_all=True,
                append_images=rest,
                duration=1000 / self.fps,
                loop=0,
                optimize=False,
            )
            data = base64.b64encode(file.getvalue()).decode()
        return f'<img alt="An episode of the greedy policy" src="data:image/gif;base64,{data}">'

    def __repr__(self) -> str:
        return f"Rollout({len(self.frames) - 1} steps)"


def rollout(
    agent: BaseAgent, env: gym.Env[Any, Any] | None = None, *, max_steps: int = 200, ax: Axes | None = None
) -> Rollout:
    """Film one greedy episode. The agent and its own environment are left as they were.

    Args:
        agent: Any agent.
        env: An environment made with ``render_mode="rgb_array"``. By default the agent's is made anew.
        max_steps: Where to cut the episode off.
        ax: Where to draw. With Pyplot's axes, ``pyplot.show()`` plays the film.
    """
    if (either := env or agent.env) is not None and "rgb_array" not in either.metadata.get(
        "render_modes", ()
    ):
        raise ValueError(f'{either} draws no frames: "rgb_array" is not among its render_modes.')
    if env is None and agent.env is not None and agent.env.spec is not None:
        with gym.make(agent.env.spec, render_mode="rgb_array") as twin:
            return rollout(agent, twin, max_steps=max_steps, ax=ax)
    if env is None or env.render_mode != "rgb_array":
        raise ValueError('Pass an environment made with render_mode="rgb_array".')
    filmed: gym.Env[Any, Any] = gym.wrappers.RenderCollection(env)
    agent.evaluate(filmed, 1, max_steps=max_steps)
    return Rollout(filmed.render(), env.metadata.get("render_fps", 10), ax)  # type: ignore[arg-type]
