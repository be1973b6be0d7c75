"""What the two automated guided vehicle (AGV) tasks share."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from .drawing import GOAL, Colour
from .scalar import ScalarEnv

PART_COLOURS: tuple[Colour, ...] = (GOAL, (0, 158, 115), (204, 121, 167))
SHORTEST, LONGEST = 6.0, 14.0  # Seconds that an action takes in continuous time.


class Plant(ScalarEnv):
    """A task that never ends, with whole-number observations and actions that take time.

    Each step reports ``info["duration"]``: 1, or uniform on 6 to 14 seconds in continuous time.

    Args:
        sizes: The number of values of each observed variable.
        actions: The number of actions.
        continuous_time: Whether durations are random.
        render_mode: ``"rgb_array"`` or ``None``.

    Attributes:
        clock: Time since the last reset.
        delivered: Deliveries since the last reset.
        mean_duration: The mean duration of an action.
    """

    def __init__(
        self, sizes: Sequence[int], actions: int, continuous_time: bool, render_mode: str | None
    ) -> None:
        super().__init__(gym.spaces.MultiDiscrete(list(sizes)), actions, render_mode)
        if not isinstance(continuous_time, bool | np.bool_):
            raise ValueError(f"continuous_time must be true or false, got {continuous_time!r}")
        self.continuous_time = bool(continuous_time)
        self.mean_duration = (SHORTEST + LONGEST) / 2 if continuous_time else 1.0
        self.clock = self._duration = 0.0
        self.delivered = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Empty the plant and set its clock to zero. A seed fixes all that follows."""
        self.clock, self.delivered = 0.0, 0
        return super().reset(seed=seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one action, and let the time that it takes pass."""
        observation, reward, _, _, _ = super().step(action)
        return observation, reward, False, False, {"duration": self._duration}

    def _tick(self) -> None:
        """Advance the clock by one action."""
        random = self.continuous_time
        self._duration = SHORTEST + (LONGEST - SHORTEST) * self.np_random.random() if random else 1.0
        self.clock += self._duration


def per_part(
    name: str, values: Sequence[float], parts: int, check: Callable[[str, object], float]
) -> tuple[float, ...]:
    """Return one checked number for each type of part."""
    if np.ndim(values) != 1 or len(values) != parts:
        raise ValueError(f"{name} must be {parts} numbers, one for each type of part, got {values!r}")
    return tuple(check(name, value) for value in values)
