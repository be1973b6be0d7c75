"""Balancing a pole on a cart, with the masses and the length as the task."""

import math

import numpy as np
from numpy.typing import NDArray

from .base import AGENT, GOAL, INK, Canvas, ScalarEnv, State, box
from .tasks import positive

GRAVITY = 9.8
PUSH = 10.0
SECONDS = 0.02
TRACK = 2.4
TILT = math.radians(12)


class CartPole(ScalarEnv):
    """Keep a pole upright by pushing its cart. The dynamics equal those of Gymnasium's ``CartPole-v1``.

    - **Observation:** the cart's position and velocity, the pole's angle and angular velocity.
    - **Actions:** 0 pushes left and 1 right, with 10 N for 0.02 s (one Euler step).
    - **Reward:** 1 for every step, the last included.
    - **Start:** each of the four numbers uniform in ``(-0.05, 0.05)``.
    - **End:** terminates when the cart is over 2.4 m from the centre or the pole leans over
      12 degrees. ``pyro_vt/CartPole-v0`` truncates after 100 steps.

    Args:
        cart_mass: In kilograms.
        pole_mass: In kilograms.
        pole_length: From the hinge to the pole's centre, in metres: half the pole, as in Gymnasium.
        render_mode: ``"rgb_array"`` or ``None``.
    """

    metadata = ScalarEnv.metadata | {"render_fps": 50}

    def __init__(
        self,
        cart_mass: float = 1.0,
        pole_mass: float = 0.1,
        pole_length: float = 0.5,
        render_mode: str | None = None,
    ) -> None:
        high = np.array([2 * TRACK, math.inf, 2 * TILT, math.inf])
        super().__init__(box(-high, high), 2, render_mode)
        self.cart_mass = positive("cart_mass", cart_mass)
        self.pole_mass = positive("pole_mass", pole_mass)
        self.pole_length = positive("pole_length", pole_length)

    def _start(self) -> State:
        return tuple(self.np_random.uniform(-0.05, 0.05, 4).tolist())

    def _advance(self, action: int) -> tuple[State, float, bool]:
        x, speed, angle, spin = self.state
        sin, cos = math.sin(angle), math.cos(angle)
        mass, length = self.cart_mass + self.pole_mass, self.pole_length
        share = self.pole_mass / mass
        drive = (PUSH if action else -PUSH) / mass + share * length * spin * spin * sin
        spin_rate = (GRAVITY * sin - drive * cos) / (length * (4 / 3 - share * cos * cos))
        speed_rate = drive - share * length * spin_rate * cos
        x, angle = x + SECONDS * speed, angle + SECONDS * spin
        state = x, speed + SECONDS * speed_rate, angle, spin + SECONDS * spin_rate
        return state, 1.0, abs(x) > TRACK or abs(angle) > TILT

    def _picture(self) -> NDArray[np.uint8]:
        x, _, angle, _ = self.state
        pole = 2 * self.pole_length
        canvas = Canvas((-3.0, -0.5), (3.0, max(2.5, pole + 0.5)), size=600)
        canvas.line((-TRACK, 0), (TRACK, 0), 0.03, INK)
        canvas.box((x - 0.25, -0.12), (x + 0.25, 0.12), AGENT)
        canvas.line((x, 0), (x + pole * math.sin(angle), pole * math.cos(angle)), 0.08, GOAL)
        return canvas.pixels
