"""The small AGV task, where the best hierarchical and the best recursive policy differ."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .agv import PART_COLOURS, Plant, per_part
from .base import AGENT, FAINT, INK, Canvas, Point, State
from .tasks import finite

ROWS, COLUMNS, WALL_COLUMN = 6, 5, 2
DOORS = ((1, 2), (4, 2))
MACHINES = ((0, 0), (5, 0))
GOALS = ((5, 4), (0, 4))
MOVES = {"North": (-1, 0), "South": (1, 0), "West": (0, -1), "East": (0, 1)}
CELLS = [
    cell for cell in itertools.product(range(ROWS), range(COLUMNS)) if cell[1] != WALL_COLUMN or cell in DOORS
]
START = (*GOALS[0], 0)


class AGVSmall(Plant):
    """Carry parts from two machines through two doors (Ghavamzadeh & Mahadevan, 2007).

    ::

        M1 .. ## .. G2
        .. .. D1 .. ..
        .. .. ## .. ..
        .. .. ## .. ..
        .. .. D2 .. ..
        M2 .. ## .. G1

    - **Observation:** row and column, from the top left, and load: 0 for empty, else the part held.
    - **Actions:** 0 north, 1 south, 2 west, 3 east. A blocked move stays put. Entering ``Mi`` empty loads
      part ``i``, and entering ``Gi`` with part ``i`` delivers it.
    - **Reward:** ``rewards[i - 1]`` for delivering part ``i``, and -1 for any other step.
    - **Start:** at ``G1``, empty. The task never ends.

    Args:
        rewards: What delivering each part pays.
        continuous_time: Whether an action takes 6 to 14 seconds, in place of one step.
        render_mode: ``"rgb_array"`` or ``None``.

    Attributes:
        P: ``P[state][action]`` lists ``(probability, next_state, reward, terminated)``, as in Gymnasium's
            toy text environments. A state is an observation as a tuple.
        initial_state_distrib: The probability of starting in each state, shape ``(6, 5, 3)``.
    """

    metadata = Plant.metadata | {"task_graph": "agv-small"}

    def __init__(
        self,
        rewards: Sequence[float] = (20.0, 1.0),
        continuous_time: bool = False,
        render_mode: str | None = None,
    ) -> None:
        super().__init__((ROWS, COLUMNS, 3), len(MOVES), continuous_time, render_mode)
        self.rewards = per_part("rewards", rewards, 2, finite)
        self.P: dict[State, dict[int, list[tuple[float, State, float, bool]]]] = {
            (*cell, load): {
                action: [(1.0, *self._move(cell, load, move), False)]
                for action, move in enumerate(MOVES.values())
            }
            for cell, load in itertools.product(CELLS, range(3))
        }
        self.initial_state_distrib = np.zeros((ROWS, COLUMNS, 3))
        self.initial_state_distrib[START] = 1.0

    def _move(self, cell: tuple[int, int], load: int, move: tuple[int, int]) -> tuple[State, float]:
        """Return the state that a move leads to, and its reward."""
        ahead = (cell[0] + move[0], cell[1] + move[1])
        if ahead not in CELLS:
            return (*cell, load), -1.0
        if load and ahead == GOALS[load - 1]:
            return (*ahead, 0), self.rewards[load - 1]
        if not load and ahead in MACHINES:
            load = MACHINES.index(ahead) + 1
        return (*ahead, load), -1.0

    def _start(self) -> State:
        return START

    def _advance(self, action: int) -> tuple[State, float, bool]:
        _, state, reward, _ = self.P[self.state][action][0]
        self.delivered += state[2] < self.state[2]
        self._tick()
        return state, reward, False

    def _picture(self) -> NDArray[np.uint8]:
        canvas = Canvas((-0.5, 0.5 - ROWS), (COLUMNS - 0.5, 0.5))
        for row, column in itertools.product(range(ROWS), range(COLUMNS)):
            if (row, column) in CELLS:
                canvas.disc((column, -row), 0.04, FAINT)
            else:
                canvas.box(*_square(row, column, 0.5), INK)
        for machine, goal, colour in zip(MACHINES, GOALS, PART_COLOURS, strict=False):
            canvas.box(*_square(*machine, 0.45), colour)
            canvas.disc((goal[1], -goal[0]), 0.45, colour)
        row, column, load = map(int, self.state)
        canvas.disc((column, -row), 0.33, AGENT)
        if load:
            canvas.box(*_square(row, column, 0.15), PART_COLOURS[load - 1])
        return canvas.pixels


def _square(row: int, column: int, half: float) -> tuple[Point, Point]:
    return (column - half, -row - half), (column + half, -row + half)
