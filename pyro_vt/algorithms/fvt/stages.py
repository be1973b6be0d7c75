"""Long computations spread over several steps, so that no step makes a controller wait."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from pyro_vt.core.storage import State, copied

Stages = Iterator[float]
"""Yields before each stage what share of a turn that stage takes. Shares come from sizes, never a clock."""


LEAST_SHARE = 1 / 12
"""What any stage takes. Early fits, which matter most, then need only one turn."""


def share(size: int, full: int) -> float:
    """Give the share of a turn for a stage of some `size`, where one of size `full` takes a whole turn."""
    return min(max(size / full, LEAST_SHARE), 1)


def complete(stages: Stages) -> None:
    """Take all the stages at once."""
    for _ in stages:
        pass


class Staged:
    """Runs `work` a turn at a time.

    Only its last stage may change anything, and the others must depend on nothing but what it was given. Then
    those arguments and a count are all that is saved, and a loaded agent takes the earlier stages again.

    Attributes:
        given: The arguments of the work under way, or None.
    """

    def __init__(self, work: Callable[..., Stages]) -> None:
        self.work = work
        self.given: State | None = None
        self._stages: Stages | None = None
        self._taken, self._share = 0, 0.0

    def cancel(self) -> None:
        """Drop the work under way."""
        self.load_state_dict({"given": None, "taken": 0})

    def start(self, **given: Any) -> None:
        """Replace any work under way."""
        self.load_state_dict({"given": copied(given), "taken": 0})

    def turn(self, *, to_the_end: bool = False) -> None:
        """Take the stages that fit into a turn, and at least one."""
        if self.given is None:
            return
        stages, self._stages = self._stages, None  # If a stage fails, the next turn starts again.
        if stages is None:
            stages = self.work(**self.given)
            for _ in range(self._taken + 1):
                self._share = next(stages)
        left = math.inf if to_the_end else 1.0
        while True:
            left -= self._share
            if (following := next(stages, None)) is None:
                self.cancel()
                return
            self._share, self._taken = following, self._taken + 1
            if following > left:
                self._stages = stages
                return

    def state_dict(self) -> State:
        """Return the arguments, and the number of stages taken."""
        return {"given": self.given, "taken": self._taken}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.given, self._taken, self._stages = state["given"], state["taken"], None
