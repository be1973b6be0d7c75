"""A robot with range sensors in a maze, and the text drawings that lay mazes out."""

import codecs
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import base
from .base import ScalarEnv, State, box

STRIDE = 0.5
TURN = math.pi / 8
NOISE = 0.05
REACH = 2.0
CLEARANCE = 0.01
BEARINGS = tuple(k * math.pi / 8 for k in range(-4, 5))

FLOOR, WALL, GOAL = ".", "#", "G"
MAX_SIDE = 100
MAX_BYTES = 100_000
BUILTIN_MAZES = 20

_TILES = FLOOR + WALL + GOAL + GOAL.lower()
_LEGEND = f"draw with {FLOOR!r} for floor, {WALL!r} for wall and {GOAL!r} for the goal"


class Maze(ScalarEnv):
    """Drive a robot to the goal tile of a maze, from anywhere in it.

    - **Observation:** 22 numbers. The position ``x, y`` in metres from the lower left corner; the
      cosine and sine of the heading; the distance to a wall, up to 2, along nine rays from the
      robot's right (-pi/2) to its left (pi/2); and for each ray, 1 if it meets the goal, else 0.
    - **Actions:** 0 moves forward by 0.5, 1 turns left and 2 right by pi/8. Every step adds Gaussian
      noise of standard deviation 0.05 to x, y and the heading. The robot stops just short of a wall.
    - **Reward:** 1 for a step that ends on a goal tile, otherwise 0.
    - **Start:** uniform over the floor and over headings.
    - **End:** terminates at the goal. ``pyro_vt/Maze-v0`` truncates after 100 steps.

    Args:
        maze: The index of a built-in maze, a drawing, or the path of a file that holds one (as text, a
            path must end in ``.txt``). The 20 built-in mazes are 10 by 10, and those with equal
            ``index // 5`` share a goal. A drawing has ``.`` for floor, ``#`` for wall and ``G`` for
            the goal, is at most 100 by 100, and needs no border. Every floor tile must have a way to a
            goal. A title above, blank lines, indentation and letter case make no difference. A file has
            at most 100,000 bytes, of UTF-8 or of UTF-16 with a byte-order mark.
        render_mode: ``"rgb_array"`` or ``None``.

    Attributes:
        layout: The tiles.
        walls: The faces of the walls and the border, shape ``(segments, 2, 2)``: two ends, each ``(x, y)``.
        state: ``(x, y, heading)``.
    """

    def __init__(self, maze: int | str | os.PathLike[str] = 0, render_mode: str | None = None) -> None:
        self.layout = load_layout(maze)
        width, height = self.layout.size
        rays = len(BEARINGS)
        low, high = [0, 0, -1, -1] + [0, 0] * rays, [width, height, 1, 1] + [REACH] * rays + [1] * rays
        super().__init__(box(low, high), 3, render_mode)
        self.walls = self.layout.walls()
        self._floor = self.layout.tiles(FLOOR)
        # Indexed [y][x]. The extra row and column also answer to index -1, and so make the whole border.
        self._grid = [[*row, WALL] for row in (*self.layout.rows[::-1], WALL * width)]

    def _start(self) -> State:
        left, bottom = self._floor[self.np_random.integers(len(self._floor))]
        x, y, turns = self.np_random.random(3).tolist()
        return left + x, bottom + y, math.tau * turns

    def _advance(self, action: int) -> tuple[State, float, bool]:
        x, y, heading = self.state
        normal = self.np_random.standard_normal
        dx, dy, turn = NOISE * normal(), NOISE * normal(), NOISE * normal()
        if action == 0:
            dx, dy = dx + STRIDE * math.cos(heading), dy + STRIDE * math.sin(heading)
        else:
            turn += TURN if action == 1 else -TURN
        direction = math.atan2(dy, dx)
        (room,), _ = self._cast(x, y, direction, (0.0,))
        travel = max(0.0, min(math.hypot(dx, dy), room - CLEARANCE))
        x_next, y_next = x + travel * math.cos(direction), y + travel * math.sin(direction)
        tile = self._grid[math.floor(y_next)][math.floor(x_next)]
        if tile != WALL:  # A move that grazes a wall could round into it.
            x, y = x_next, y_next
        return (x, y, (heading + turn) % math.tau), float(tile == GOAL), tile == GOAL

    def observation_at(self, state: State) -> Sequence[float]:
        x, y, heading = state
        lengths, seen = self._cast(x, y, heading, BEARINGS)
        return [x, y, math.cos(heading), math.sin(heading), *lengths, *seen]

    def _cast(
        self, x: float, y: float, heading: float, bearings: Sequence[float]
    ) -> tuple[list[float], list[float]]:
        """Walk rays tile by tile, and return each one's length and whether it met the goal."""
        grid, left, bottom = self._grid, int(x), int(y)
        inset_x, inset_y = x - left, y - bottom
        on_goal = float(grid[bottom][left] == GOAL)
        lengths, seen = [], []
        for bearing in bearings:
            # The length of ray between two grid lines, and up to the next one, on each axis.
            pitch_x = 1.0 / math.cos(heading + bearing)
            pitch_y = 1.0 / (math.sin(heading + bearing) or 1e-300)
            if pitch_x > 0.0:
                step_x, next_x = 1, (1.0 - inset_x) * pitch_x
            else:
                step_x, next_x, pitch_x = -1, -inset_x * pitch_x, -pitch_x
            if pitch_y > 0.0:
                step_y, next_y = 1, (1.0 - inset_y) * pitch_y
            else:
                step_y, next_y, pitch_y = -1, -inset_y * pitch_y, -pitch_y
            column, row, goal = left, bottom, on_goal
            while True:
                if next_x < next_y:
                    length, next_x, column = next_x, next_x + pitch_x, column + step_x
                else:
                    length, next_y, row = next_y, next_y + pitch_y, row + step_y
                if length >= REACH:
                    length = REACH
                    break
                tile = grid[row][column]
                if tile == WALL:
                    break
                if tile == GOAL:
                    goal = 1.0
            lengths.append(length)
            seen.append(goal)
        return lengths, seen

    def _picture(self) -> NDArray[np.uint8]:
        canvas = base.Canvas((0, 0), self.layout.size)
        for kind, colour in ((WALL, base.INK), (GOAL, base.GOAL)):
            for left, bottom in self.layout.tiles(kind):
                canvas.box((left, bottom), (left + 1, bottom + 1), colour)
        x, y, heading = self.state
        lengths, _ = self._cast(x, y, heading, BEARINGS)
        for bearing, length in zip(BEARINGS, lengths, strict=True):
            end = x + length * math.cos(heading + bearing), y + length * math.sin(heading + bearing)
            canvas.line((x, y), end, 0.04, base.FAINT)
        canvas.disc((x, y), 0.2, base.AGENT)
        return canvas.pixels


class MazeBatch:
    """One episode in each of many `Maze`s, stepped at once in NumPy, as `RoomsBatch` does for rooms."""

    _BORDER = math.ceil(REACH) + 1

    def __init__(self, envs: Sequence[Maze]) -> None:
        self.envs, layouts = envs, list({env.layout: None for env in envs})
        self._mazes = np.array([layouts.index(env.layout) for env in envs])
        width, height = np.max([layout.size for layout in layouts], 0) + 2 * self._BORDER
        self._tiles = np.full((len(layouts), width, height), ord(WALL), np.uint8)
        for tiles, layout in zip(self._tiles, layouts, strict=True):
            for kind in (FLOOR, GOAL):
                tiles[*np.transpose(layout.tiles(kind)) + self._BORDER] = ord(kind)

    def reset(self) -> NDArray[np.float64]:
        """Start every episode, and return the observations."""
        self.state = np.array([env._start() for env in self.envs]).T
        return self._observe(self._mazes, *self.state)

    def step(self, live: NDArray[Any], actions: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """See `RoomsBatch.step`."""
        mazes, (x, y, heading) = self._mazes[live], self.state[:, live]
        dx, dy, turn = NOISE * self.envs[0].np_random.standard_normal((len(live), 3)).T
        stride = STRIDE * (actions == 0)
        dx, dy = dx + stride * np.cos(heading), dy + stride * np.sin(heading)
        direction = np.arctan2(dy, dx)
        travel = np.minimum(np.hypot(dx, dy), self._cast(mazes, x, y, direction)[0] - CLEARANCE).clip(0)
        moved = x + travel * np.cos(direction), y + travel * np.sin(direction)
        tile = self._tile(mazes, *moved)
        heading = (heading + turn + np.take([0, TURN, -TURN], actions)) % math.tau
        self.state[:, live] = state = np.vstack([np.where(tile == ord(WALL), (x, y), moved), heading])
        arrived = tile == ord(GOAL)
        return self._observe(mazes[~arrived], *state[:, ~arrived]), arrived.astype(float), arrived

    def _observe(self, mazes: Any, x: Any, y: Any, heading: Any) -> NDArray[np.float64]:
        rays = self._cast(mazes, x, y, np.add.outer(BEARINGS, heading))
        return np.vstack([x, y, np.cos(heading), np.sin(heading), *rays]).T

    def _tile(self, mazes: Any, x: Any, y: Any) -> NDArray[np.uint8]:
        _, width, height = self._tiles.shape
        column, row = ((place + self._BORDER).astype(np.intp) for place in (x, y))
        return self._tiles.take((mazes * width + column) * height + row)

    def _cast(self, mazes: Any, x: Any, y: Any, angles: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """Look at the tile beyond each grid line that a ray crosses. Give its length, and any goal met."""
        start, towards = (x, y), (np.cos(angles), np.sin(angles) + 1e-300)
        length, to_goal = np.full((2, *angles.shape), REACH)
        for axis, lines in product(range(2), range(math.ceil(REACH))):
            sign, centre = np.sign(towards[axis]), np.floor(start[axis]) + 0.5
            far = np.minimum((centre + sign * (lines + 0.5) - start[axis]) / towards[axis], REACH)
            places = [centre + sign * (lines + 1), start[1 - axis] + far * towards[1 - axis]]
            tile = self._tile(mazes, places[axis], places[1 - axis])
            np.minimum(length, far, out=length, where=tile == ord(WALL))
            np.minimum(to_goal, far, out=to_goal, where=tile == ord(GOAL))
        return length, to_goal < length


@dataclass(frozen=True)
class Layout:
    """A rectangle of 1 m tiles, with the origin at its lower left corner.

    Attributes:
        rows: The tiles as drawn, top row first: ``.`` is floor, ``#`` wall and ``G`` goal.
    """

    rows: tuple[str, ...]

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return len(self.rows[0]), len(self.rows)

    def tiles(self, kind: str) -> list[tuple[int, int]]:
        """Return the lower left corner ``(x, y)`` of every tile of one kind."""
        return [(x, y) for y, row in enumerate(self.rows[::-1]) for x, tile in enumerate(row) if tile == kind]

    def walls(self) -> NDArray[np.float64]:
        """Return the edges between open tiles and walls or the outside, shape ``(segments, 2, 2)``."""
        free = {*self.tiles(FLOOR), *self.tiles(GOAL)}
        edges = [
            edge
            for x, y in sorted(free)
            for neighbour, edge in (
                ((x - 1, y), ((x, y), (x, y + 1))),
                ((x + 1, y), ((x + 1, y), (x + 1, y + 1))),
                ((x, y - 1), ((x, y), (x + 1, y))),
                ((x, y + 1), ((x, y + 1), (x + 1, y + 1))),
            )
            if neighbour not in free
        ]
        return np.array(edges, dtype=np.float64)


def load_layout(maze: int | str | os.PathLike[str]) -> Layout:
    """Return a built-in maze by index, a file's by path (or text ending in ``.txt``), or a drawing's."""
    if isinstance(maze, str) and ("\n" in maze or not maze.lower().endswith(".txt")):
        return parse_layout(maze)
    if isinstance(maze, str | os.PathLike):
        return read_layout(Path(maze).expanduser())
    if isinstance(maze, bool) or not isinstance(maze, Integral) or not 0 <= int(maze) < BUILTIN_MAZES:
        raise ValueError(
            f"maze must be an index from 0 to {BUILTIN_MAZES - 1}, a drawing or a drawing's path, "
            f"got {maze!r}"
        )
    return read_layout(Path(__file__).with_name("mazes") / f"{maze:02d}.txt")


def read_layout(path: Path) -> Layout:
    """Read a drawing from a file in UTF-8, or in UTF-16 with a byte-order mark."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path}: a maze's file may hold at most {MAX_BYTES:,} bytes")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    # Tiles are ASCII, so a byte of another encoding is either part of the title or refused as a tile.
    return parse_layout(data.decode(encoding, errors="replace"), name=str(path))


def parse_layout(text: str, name: str = "maze") -> Layout:
    """Read a drawing.

    A title above it, blank lines, indentation, trailing spaces, letter case, line endings and a
    byte-order mark make no difference.

    Args:
        text: One line for each row of tiles, at most 100 by 100.
        name: What errors call the drawing.

    Raises:
        ValueError: If the drawing is no maze. The message names the line and the cause.
    """
    numbered = enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), start=1)
    lines = _without_title([(number, line.strip()) for number, line in numbered if line.strip()])
    if not lines:
        raise ValueError(f"{name}: found no row of tiles; {_LEGEND}. A path must end in .txt")
    first, width = lines[0][0], len(lines[0][1])
    for count, (number, row) in enumerate(lines, start=1):
        where = f"{name}, line {number}"
        if max(count, len(row)) > MAX_SIDE:
            raise ValueError(f"{where}: a maze may be at most {MAX_SIDE} by {MAX_SIDE} tiles")
        for column, tile in enumerate(row, start=1):
            if tile not in _TILES:
                raise ValueError(f"{where}: tile {column} is {tile!r}; {_LEGEND}")
        if len(row) != width:
            raise ValueError(f"{where}: {len(row)} tiles, but line {first} has {width}; make the rows equal")
    layout = Layout(tuple(row.upper() for _, row in lines))
    for kind, purpose in ((GOAL, "goal"), (FLOOR, "floor to start on")):
        if not layout.tiles(kind):
            raise ValueError(f"{name}, lines {first} to {lines[-1][0]}: there is no {purpose}; {_LEGEND}")
    if stranded := _stranded(layout):
        x, y = min(stranded)
        raise ValueError(
            f"{name}, line {lines[-1 - y][0]}: tile {x + 1} has no way to the goal; "
            f"open a way or fill it with {WALL!r}"
        )
    return layout


def _without_title(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Drop the leading lines of prose, but keep a mistyped first row so that it is reported."""
    for index, (_, line) in enumerate(lines):
        mostly_tiles = 2 * sum(map(line.count, _TILES)) > len(line)
        shaped_like_a_row = len(line) == len(lines[-1][1]) and " " not in line and {FLOOR, WALL} & {*line}
        if mostly_tiles or shaped_like_a_row:
            return lines[index:]
    return []


def _stranded(layout: Layout) -> set[tuple[int, int]]:
    """Return the floor tiles from which no goal can be reached."""
    unreached, frontier = set(layout.tiles(FLOOR)), layout.tiles(GOAL)
    while frontier:
        x, y = frontier.pop()
        reached = unreached & {(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)}
        unreached -= reached
        frontier.extend(reached)
    return unreached
