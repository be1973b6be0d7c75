"""A robot with range sensors in a maze."""

import math
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from . import drawing
from .layout import FLOOR, GOAL, WALL, load_layout
from .scalar import ScalarEnv, State, box

STRIDE = 0.5
TURN = math.pi / 8
NOISE = 0.05
REACH = 2.0
CLEARANCE = 0.01
BEARINGS = tuple(k * math.pi / 8 for k in range(-4, 5))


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
            the goal, is at most 100 by 100, and needs no border.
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
        canvas = drawing.Canvas((0, 0), self.layout.size)
        for kind, colour in ((WALL, drawing.INK), (GOAL, drawing.GOAL)):
            for left, bottom in self.layout.tiles(kind):
                canvas.box((left, bottom), (left + 1, bottom + 1), colour)
        x, y, heading = self.state
        lengths, _ = self._cast(x, y, heading, BEARINGS)
        for bearing, length in zip(BEARINGS, lengths, strict=True):
            end = x + length * math.cos(heading + bearing), y + length * math.sin(heading + bearing)
            canvas.line((x, y), end, 0.04, drawing.FAINT)
        canvas.disc((x, y), 0.2, drawing.AGENT)
        return canvas.pixels
