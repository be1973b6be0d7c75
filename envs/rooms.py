"""Rooms joined by doors whose places the agent does not know."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import AGENT, GOAL, INK, Canvas, ScalarEnv, State, box
from .tasks import within

SIZE = 10.0
HALF_DOOR = 0.5
GOAL_RADIUS = 1.0
NOISE = 0.2
MOVES = ((0.0, 1.0), (1.0, 0.0), (0.0, -1.0), (-1.0, 0.0))


class Rooms(ScalarEnv):
    """Cross the square ``[0, 10]^2`` from corner to corner, through a door in each wall.

    - **Observation:** the position ``(x, y)``. Walls and doors are not seen.
    - **Actions:** 0 up, 1 right, 2 down, 3 left. Each moves by 1, plus Gaussian noise of standard
      deviation 0.2 on both axes, clipped to the square. A move that crosses a wall is undone.
    - **Reward:** 1 on coming within distance 1 of ``(10, 10)``, otherwise 0.
    - **Start:** ``(0, 0)``.
    - **End:** terminates at the goal. ``pyro_vt/Rooms-v0`` truncates after 50 steps.

    Args:
        doors: The x of each door's centre, lower wall first, from 0.5 to 9.5. Doors are 1 wide.
            Two give walls at y = 10/3 and 20/3; one gives a wall at y = 5.
        random_start: The probability that an episode starts at a uniformly random position
            outside the goal instead, which helps to train sources.
        render_mode: ``"rgb_array"`` or ``None``.

    Attributes:
        walls: The inner walls' segments, shape ``(segments, 2, 2)``: two ends, each ``(x, y)``.
    """

    def __init__(
        self,
        doors: Sequence[float] | float = (5.0, 5.0),
        random_start: float = 0.0,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(box((0, 0), (SIZE, SIZE)), len(MOVES), render_mode)
        centres = np.atleast_1d(np.array(doors, dtype=object))
        if len(centres) not in (1, 2):
            raise ValueError(f"doors must hold one or two door centres, such as (2.0, 8.0), got {doors!r}")
        self.doors = tuple(within("each of doors", x, HALF_DOOR, SIZE - HALF_DOOR) for x in centres)
        self.random_start = within("random_start", random_start, 0, 1)
        self._gaps = [(x, SIZE * k / (len(centres) + 1)) for k, x in enumerate(self.doors, start=1)]
        self.walls: NDArray[np.float64] = np.array(
            [
                ((left, y), (right, y))
                for x, y in self._gaps
                for left, right in ((0.0, x - HALF_DOOR), (x + HALF_DOOR, SIZE))
                if left < right
            ]
        )

    def _start(self) -> State:
        if self.random_start and self.np_random.random() < self.random_start:
            while True:
                x, y = self.np_random.uniform(0, SIZE, 2).tolist()
                if not _at_goal(x, y):
                    return x, y
        return 0.0, 0.0

    def _advance(self, action: int) -> tuple[State, float, bool]:
        x, y = self.state
        dx, dy = MOVES[action]
        normal = self.np_random.standard_normal
        x_next, y_next = x + dx + NOISE * normal(), y + dy + NOISE * normal()
        x_next = 0.0 if x_next < 0.0 else SIZE if x_next > SIZE else x_next
        y_next = 0.0 if y_next < 0.0 else SIZE if y_next > SIZE else y_next
        for door, wall in self._gaps:
            if (y < wall) != (y_next < wall):
                crossing = x + (x_next - x) * (wall - y) / (y_next - y)
                if abs(crossing - door) > HALF_DOOR:
                    return self.state, 0.0, False
        arrived = _at_goal(x_next, y_next)
        return (x_next, y_next), float(arrived), arrived

    def _picture(self) -> NDArray[np.uint8]:
        canvas = Canvas((0, 0), (SIZE, SIZE))
        canvas.disc((SIZE, SIZE), GOAL_RADIUS, GOAL)
        for start, end in self.walls:
            canvas.line(start, end, 0.12, INK)
        x, y = self.state
        canvas.disc((x, y), 0.25, AGENT)
        return canvas.pixels


class RoomsBatch:
    """One episode in each of many `Rooms`, stepped at once in NumPy. The caller keeps the time limit.

    Args:
        envs: They give the doors and the starts, and the first gives the noise. One may be listed often.
    """

    def __init__(self, envs: Sequence[Rooms]) -> None:
        self.envs = envs
        # Shape (2, episodes) each. A task with one wall has it twice.
        self._doors, self._walls = np.array([(env._gaps[0], env._gaps[-1]) for env in envs]).T

    def reset(self) -> NDArray[np.float64]:
        """Start every episode, and return the positions ``(episodes, 2)``."""
        self.state = np.array([env._start() for env in self.envs])
        return self.state.copy()

    def step(self, live: NDArray[Any], actions: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """Take an action in each of the episodes numbered `live`.

        Returns:
            The positions in those that go on; each one's reward; and whether it has terminated.
        """
        old, doors, walls = self.state[live], self._doors[:, live], self._walls[:, live]
        noise = NOISE * self.envs[0].np_random.standard_normal(old.shape)
        new = (old + np.take(MOVES, actions, axis=0) + noise).clip(0, SIZE)
        (x, y), (x_next, y_next) = old.T, new.T
        crosses = (y < walls) != (y_next < walls)
        crossing = x + (x_next - x) * (walls - y) / np.where(crosses, y_next - y, 1)
        blocked = (crosses & (abs(crossing - doors) > HALF_DOOR)).any(0)
        self.state[live] = new = np.where(blocked[:, None], old, new)
        arrived = _at_goal(*new.T)
        return new[~arrived], arrived.astype(float), arrived


def _at_goal(x: Any, y: Any) -> Any:
    return (SIZE - x) * (SIZE - x) + (SIZE - y) * (SIZE - y) < GOAL_RADIUS * GOAL_RADIUS
