"""What the environments with scalar dynamics share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

Observation = NDArray[Any]
State = tuple[float, ...]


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
        except (IndexError, TypeError, ValueError):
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
