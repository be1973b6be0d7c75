"""When a checkpoint is due."""

import time
from pathlib import Path

from pyro_vt.core.settings import whole
from pyro_vt.core.storage import PathLike

SECONDS_BETWEEN = 30.0
"""How often a checkpoint is written, unless a number of steps is given."""


class Checkpoint:
    """A file to keep up to date, and how often.

    Args:
        path: The file.
        every: Steps between writes. By default they are `SECONDS_BETWEEN` apart.
    """

    def __init__(self, path: PathLike, every: int | None) -> None:
        self.path = Path(path)
        self.every = None if every is None else whole(every, "checkpoint_every")
        self._written = time.monotonic()

    def due(self, step: int) -> bool:
        """Say whether to write after this step, and if so start the next wait."""
        if self.every is not None:
            return step % self.every == 0
        if late := time.monotonic() - self._written >= SECONDS_BETWEEN:
            self._written = time.monotonic()
        return late
