"""Runs that drop out of a batch while the others go on.

A run that has dropped out keeps its place and gets empty transitions in place of its environment's.
The batch keeps its shape, so the other runs' arithmetic is the same to the last bit.
"""

import traceback
import warnings
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from pyro_vt.core.environments import Environments
from pyro_vt.core.history import History
from pyro_vt.core.storage import State


class Roster:
    """Which runs of a batch are still going. Runs are known by their positions in it.

    Attributes:
        idle: The runs whose environments are no longer stepped.
        unfinished: For those that ended early: ``run, step, failed, cause, traceback``.
    """

    def __init__(self, history: History, idle: Iterable[int] = ()) -> None:
        self.history = history
        self.idle = set(idle)
        self.unfinished: list[dict[str, Any]] = []

    @property
    def active(self) -> list[int]:
        """The runs that are still going."""
        return [index for index in range(len(self.history.runs)) if index not in self.idle]

    def stop(self, index: int) -> None:
        """End a run after the step just taken, keeping what it has done."""
        self.history.close(index)
        self._note(index, self.history.steps, "Stopped by the callback.", "")

    def fail(self, index: int, error: Exception, purpose: str) -> None:
        """End a run whose environment raised `error`, or returned something unusable."""
        where, step = ("In evaluation: ", 0) if purpose == "evaluation" else ("", 1)
        trace = "".join(traceback.format_exception(error))
        self._note(index, self.history.steps + step, f"{where}{type(error).__name__}: {error}", trace)

    def _note(self, index: int, step: int, cause: str, trace: str) -> None:
        self.idle.add(index)
        entry = {"run": self.history.runs[index], "step": step, "failed": bool(trace), "cause": cause}
        self.unfinished.append(entry | {"traceback": trace})


class TolerantWorld(Environments):
    """A `World` in which a faulty environment ends only its own run, and whose episodes can be retraced."""

    def __init__(self, roster: Roster, *args: Any) -> None:
        super().__init__(*args)
        self.roster = roster
        self._actions = [array("i") for _ in self.seeds]  # Of each run's episode in progress.

    def _reset(self, run: int) -> None:
        del self._actions[run][:]
        if run not in self.roster.idle:
            try:
                return super()._reset(run)
            except Exception as error:
                self.roster.fail(run, error, self.purpose)
        self.obs[run], self.allowed[run] = self.spaces.example, None
        return None

    def step(self, obs: Any, allowed: Any, actions: Any) -> Any:
        return super().step(obs, allowed, actions)._replace(action=np.maximum(actions, 0))

    def _step(self, run: int, action: Any) -> Any:
        if run not in self.roster.idle:
            self._actions[run].append(int(action))
            try:
                return super()._step(run, action)
            except Exception as error:
                self.roster.fail(run, error, self.purpose)
        outcome = (0.0, self.spaces.example, True, False, 1.0, None)
        self.follow(run, outcome)
        return outcome

    def state_dict(self) -> State:
        return super().state_dict() | {"actions": [np.array(actions) for actions in self._actions]}

    def retrace(self, state: State) -> None:
        """Bring new environments to a loaded `state_dict`, by repeating each episode's reset and actions.

        An episode that does not come to the same observation is dropped.
        """
        for run in self.roster.active:
            if (expected := self.obs[run]) is None:
                continue
            self.episodes[run] -= 1
            self._reset(run)
            for action in state["actions"][run]:
                if self.obs[run] is not None:
                    self._step(run, action)
            if run not in self.roster.idle and not np.array_equal(np.asarray(self.obs[run]), expected):
                self.obs[run] = None
                warnings.warn(
                    f"Run {self.seeds[run].run}'s environment did not repeat the episode that was "
                    "interrupted, so that episode ends there and the run goes on with a new one.",
                    stacklevel=1,
                )
        self.pause()
