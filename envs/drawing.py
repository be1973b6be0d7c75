"""A small canvas, so that rendering needs nothing but NumPy."""

import numpy as np
from numpy.typing import NDArray

Colour = tuple[int, int, int]
Point = tuple[float, float]

PAPER: Colour = (250, 250, 247)
INK: Colour = (45, 50, 60)
FAINT: Colour = (190, 195, 205)
AGENT: Colour = (0, 114, 178)
GOAL: Colour = (230, 159, 0)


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
