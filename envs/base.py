"""What the environments share: Gymnasium's interface over scalar dynamics, and a NumPy canvas."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

Observation = NDArray[Any]
State = tuple[float, ...]
Colour = tuple[int, int, int]
Point = tuple[float, float]

PAPER: Colour = (250, 250, 247)
INK: Colour = (45, 50, 60)
FAINT: Colour = (190, 195, 205)
AGENT: Colour = (0, 114, 178)
GOAL: Colour = (230, 159, 0)


def box(low: ArrayLike, high: ArrayLike) -> gym.spaces.Box:
    """Return the space of float32 vectors between two corners."""
    return gym.spaces.Box(np.array(low, np.float32), np.array(high, np.float32))


class ScalarEnv(gym.Env[Observation, Any], ABC):
    """An environment with discrete actions whose state is a tuple of Python numbers.

    On so few numbers plain arithmetic is several times faster than NumPy's. A subclass gives its
    start, its dynamics and its picture; this class gives Gymnasium's interface.

    Args:
        observation_space: A space of vectors.
        actions: The number of actions.
        render_mode: ``"rgb_array"``, or ``None`` for no rendering.

    Attributes:
        state: The current state, empty before the first reset. Assign to it to place the agent.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, observation_space: gym.Space[Any], actions: int, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be 'rgb_array' or None, got {render_mode!r}")
        self.render_mode = render_mode
        self.observation_space = observation_space
        self.action_space = gym.spaces.Discrete(actions)
        self.state: State = ()
        self._actions = range(actions)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. A seed fixes its start and all its noise."""
        super().reset(seed=seed)
        self.state = self._start()
        return np.array(self.observation_at(self.state), self.observation_space.dtype), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Take one action. The time limit is the business of the wrapper that ``gym.make`` adds."""
        try:
            index = self._actions[action] if action >= 0 else None
        except IndexError, TypeError, ValueError:
            index = None
        if index is None:
            raise ValueError(f"action must be an integer from 0 to {self._actions[-1]}, got {action!r}")
        if not self.state:
            raise gym.error.ResetNeeded("Call reset() before step().")
        self.state, reward, terminated = self._advance(index)
        observation = np.array(self.observation_at(self.state), self.observation_space.dtype)
        return observation, reward, terminated, False, {}

    def render(self) -> Any:
        """Return the scene as bytes of shape ``(height, width, 3)``, or ``None`` without a render mode."""
        if self.render_mode is None:
            gym.logger.warn("Nothing is rendered: make the environment with render_mode='rgb_array'.")
            return None
        if not self.state:
            raise gym.error.ResetNeeded("Call reset() before render().")
        return self._picture()

    def observation_at(self, state: State) -> Sequence[float]:
        """Return what the agent sees in `state`."""
        return state

    @abstractmethod
    def _start(self) -> State:
        """Draw a first state."""

    @abstractmethod
    def _advance(self, action: int) -> tuple[State, float, bool]:
        """Return the next state, the reward, and whether the episode terminates."""

    @abstractmethod
    def _picture(self) -> NDArray[np.uint8]:
        """Draw the current state, shape ``(height, width, 3)``."""


class Canvas:
    """An RGB image drawn on in world coordinates, with y pointing up.

    Args:
        low: The lower left corner of the world.
        high: Its upper right corner.
        size: Pixels along the longer side.

    Attributes:
        pixels: The image, shape ``(height, width, 3)``.
    """

    def __init__(self, low: Point, high: Point, size: int = 400) -> None:
        width, height = high[0] - low[0], high[1] - low[1]
        pixel = max(width, height) / size
        # Video encoders want even sides.
        columns, rows = (2 * max(1, round(side / pixel / 2)) for side in (width, height))
        self._x = low[0] + pixel * (np.arange(columns) + 0.5)
        self._y = high[1] - pixel * (np.arange(rows) + 0.5)
        self.pixels: NDArray[np.uint8] = np.full((rows, columns, 3), PAPER, np.uint8)

    def box(self, low: Point, high: Point, colour: Colour) -> None:
        """Fill the rectangle between a lower left and an upper right corner."""
        self.pixels[self._window(low, high)] = colour

    def line(self, start: Point, end: Point, width: float, colour: Colour) -> None:
        """Draw a segment with round ends."""
        radius = width / 2
        (left, right), (bottom, top) = sorted((start[0], end[0])), sorted((start[1], end[1]))
        rows, columns = self._window((left - radius, bottom - radius), (right + radius, top + radius))
        x, y = self._x[columns] - start[0], self._y[rows, None] - start[1]
        dx, dy = end[0] - start[0], end[1] - start[1]
        along = np.clip((x * dx + y * dy) / (dx * dx + dy * dy or 1.0), 0, 1)
        self.pixels[rows, columns][np.hypot(x - along * dx, y - along * dy) <= radius] = colour

    def disc(self, centre: Point, radius: float, colour: Colour) -> None:
        """Fill a circle."""
        self.line(centre, centre, 2 * radius, colour)

    def _window(self, low: Point, high: Point) -> tuple[slice, slice]:
        """Return the rows and columns of the pixels whose centres lie in a rectangle."""
        rows = np.searchsorted(-self._y, (-high[1], -low[1]))
        columns = np.searchsorted(self._x, (low[0], high[0]))
        return slice(*rows), slice(*columns)
