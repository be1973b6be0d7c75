"""Driving out of a valley, with the engine's strength as the task."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from .base import AGENT, GOAL, INK, Canvas, Point, ScalarEnv, State, box
from .tasks import positive

GRAVITY = 0.0025
LEFT, RIGHT, FLAG = -1.2, 0.6, 0.5
TOP_SPEED = 0.07


class MountainCar(ScalarEnv):
    """Rock a weak car up a hill. The dynamics equal those of Gymnasium's ``MountainCar-v0``.

    - **Observation:** the position, in ``[-1.2, 0.6]``, and the velocity, in ``[-0.07, 0.07]``.
    - **Actions:** 0 drives left, 1 coasts, 2 drives right. The velocity gains
      ``(action - 1) * force - 0.0025 * cos(3 * position)``. The left edge stops the car.
    - **Reward:** -1 for every step.
    - **Start:** at rest, uniform in ``(-0.9, 0)``, which is wider than Gymnasium's start.
    - **End:** terminates at position 0.5 or beyond, unless rolling back.
      ``pyro_vt/MountainCar-v0`` truncates after 200 steps.

    Args:
        force: The velocity that the engine adds in one step.
        render_mode: ``"rgb_array"`` or ``None``.
    """

    metadata = ScalarEnv.metadata | {"render_fps": 30}

    def __init__(self, force: float = 0.001, render_mode: str | None = None) -> None:
        super().__init__(box((LEFT, -TOP_SPEED), (RIGHT, TOP_SPEED)), 3, render_mode)
        self.force = positive("force", force)

    def _start(self) -> State:
        return self.np_random.uniform(-0.9, 0.0), 0.0

    def _advance(self, action: int) -> tuple[State, float, bool]:
        x, speed = self.state
        speed += (action - 1) * self.force - GRAVITY * math.cos(3 * x)
        speed = -TOP_SPEED if speed < -TOP_SPEED else TOP_SPEED if speed > TOP_SPEED else speed
        x += speed
        if x <= LEFT:
            x, speed = LEFT, 0.0
        elif x > RIGHT:
            x = RIGHT
        return (x, speed), -1.0, x >= FLAG and speed >= 0

    def _picture(self) -> NDArray[np.uint8]:
        canvas = Canvas((LEFT, 0.0), (RIGHT, 1.2), size=600)
        for start, end in itertools.pairwise(np.linspace(LEFT, RIGHT, 61)):
            canvas.line(_above_road(start), _above_road(end), 0.01, INK)
        canvas.line(_above_road(FLAG), _above_road(FLAG, 0.15), 0.02, GOAL)
        canvas.disc(_above_road(self.state[0], 0.045), 0.04, AGENT)
        return canvas.pixels


def _above_road(x: float, height: float = 0.0) -> Point:
    return x, 0.55 + 0.45 * math.sin(3 * x) + height
