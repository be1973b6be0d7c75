"""The file that `learn` keeps up to date, and from which the same script continues."""

import json
import operator
import time
from pathlib import Path
from typing import Any

import numpy as np

from pyro_vt.core.storage import PathLike, State, checksum, load_state, reading

SECONDS_BETWEEN = 30.0
"""How often a checkpoint is written, unless a number of steps is given."""


class Checkpoint:
    """Knows when a checkpoint is due, and whose an existing one is.

    Args:
        path: The file.
        every: Steps between writes. By default they are `SECONDS_BETWEEN` apart.
    """

    def __init__(self, path: PathLike, every: int | None) -> None:
        if every is not None and operator.index(every) < 1:
            raise ValueError(f"checkpoint_every must be at least 1, got {every}.")
        self.path, self.every = Path(path), every
        self._written = time.monotonic()

    def due(self, step: int) -> bool:
        """Say whether to write after this step, and if so start the next wait."""
        if self.every is not None:
            return step % self.every == 0
        if late := time.monotonic() - self._written >= SECONDS_BETWEEN:
            self._written = time.monotonic()
        return late

    def ahead_of(self, kind: str, identity: State, steps: int) -> State | None:
        """Return the stored agent if it has taken more than `steps` steps. Refuse any other agent's file.

        Args:
            kind: The kind of agent.
            identity: The entries that the file must share with the agent.
            steps: The steps that the agent has taken.
        """
        if not self.path.exists():
            return None
        state = load_state(self.path, kind)
        with reading(self.path, kind):
            ahead = state["loop"]["history"]["steps"] > steps
            # A loaded agent may go on in another environment, but a script must not adopt another task's.
            names = [name for name in identity if ahead or name != "environment"]
            differing = [name for name in names if _text(state[name]) != _text(identity[name])]
        if differing:
            raise ValueError(
                f"{self.path} holds another agent (differing in {', '.join(differing)}). "
                "Choose another checkpoint, or delete that one."
            )
        return state if ahead else None


def _text(value: Any) -> str:
    def plain(leaf: Any) -> Any:
        array = np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
        return checksum("", {"": array}) if array.ndim else array.item()

    return json.dumps(value, default=plain, sort_keys=True)
