"""A chunk's environments: one may fail without disturbing the others, and all can be interrupted.

Environments are never stored. After an interruption `Repeating` brings new ones to where the old ones stood,
which takes steps again. `Journaled` takes none twice, and starts a new episode instead.
"""

import json
import math
import struct
import zlib
from collections import deque
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from pyro_vt.core.environments import Environments, Outcome
from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import FORMAT_VERSION, State, atomic


class Isolated(Environments):
    """Environments of which some may stand idle.

    An idle run keeps its place and gets empty transitions. The batch keeps its shape, so the other runs'
    arithmetic is the same to the last bit.

    Args:
        *args: As for `Environments`.
        idle: The runs to leave alone, by position.
        episodes: A run falls idle after so many.

    Attributes:
        errors: By run, what its environment raised, or why its answer was refused. That run is idle.
    """

    def __init__(self, *args: Any, idle: Iterable[int] = (), episodes: float = math.inf) -> None:
        super().__init__(*args)
        self.idle, self._most_episodes = set(idle), episodes
        self.errors: dict[int, Exception] = {}

    @property
    def active(self) -> list[int]:
        """The runs that are not idle."""
        return [run for run in range(len(self.seeds)) if run not in self.idle]

    def _reset(self, run: int) -> None:
        if self.episodes[run] >= self._most_episodes:
            self.idle.add(run)
        if run not in self.idle:
            try:
                return super()._reset(run)
            except Exception as error:
                self.idle.add(run)
                self.errors[run] = error
        self.obs[run], self.allowed[run] = self.spaces.example, None
        return None

    def step(self, obs: Array, allowed: Array | None, actions: Array) -> Steps:
        steps = super().step(obs, allowed, actions)
        if self.idle:  # A learner that has diverged chooses no valid action.
            steps = steps._replace(action=actions.copy())
            steps.action[list(self.idle)] = self.spaces.action_codec.example
        return steps

    def _step(self, run: int, action: Array) -> Outcome:
        if run not in self.idle:
            try:
                return super()._step(run, action)
            except Exception as error:
                self.idle.add(run)
                self.errors[run] = error
        outcome = (0.0, self.spaces.example, True, False, 1.0, None)
        self.follow(run, outcome)
        return outcome

    def resume(self) -> None:
        """Keep the episodes in progress: `stranded` says which cannot go on."""
        obs = list(self.obs)
        super().resume()
        self.obs = obs

    def stranded(self) -> list[int]:
        """List, once, the runs whose environments do not stand where their episodes do."""
        return []


class Repeating(Isolated):
    """For steps that cost nothing: an interrupted episode is repeated, from its seed and its actions."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._actions = [bytearray() for _ in self.seeds]  # Of each run's episode in progress.
        self._type = self.spaces.action_codec.example.dtype
        self._unrepeated: dict[int, Array] = {}

    def _reset(self, run: int) -> None:
        self._actions[run].clear()
        super()._reset(run)

    def _step(self, run: int, action: Array) -> Outcome:
        self._actions[run] += np.asarray(action, self._type).tobytes()
        return super()._step(run, action)

    def state_dict(self) -> State:
        shape = (-1, *self.spaces.action_codec.shape)
        actions = [np.frombuffer(bytes(own), self._type).reshape(shape) for own in self._actions]
        return super().state_dict() | {"actions": actions}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._unrepeated = dict(enumerate(state.get("actions", [()] * len(self.seeds))))

    def stranded(self) -> list[int]:
        """Repeat the episodes of a state just loaded, and list those that come to another observation."""
        if not self._unrepeated:
            return []
        expected = {run: obs for run in self.active if (obs := self.obs[run]) is not None}
        for run in expected:
            self.episodes[run] -= 1
            self._reset(run)
            for action in self._unrepeated[run]:
                if self.obs[run] is not None:
                    self._step(run, action)
        self._unrepeated = {}
        return [run for run, obs in expected.items() if not np.array_equal(np.asarray(self.obs[run]), obs)]


class Journal:
    """A file to which each transition is appended as soon as it is taken.

    One line of JSON names the format. Rows of a fixed size follow, each with a CRC-32 at its end, so a
    row that a crash left incomplete costs only itself.
    """

    HEADER = json.dumps({"format": "pyro-vt journal", "version": FORMAT_VERSION}).encode() + b"\n"

    def __init__(self, path: Path, spaces: Spaces) -> None:
        codec = spaces.action_codec
        self._obs_type = np.dtype("u1" if spaces.pixels.all() else "<f8")
        self._unlimited = codec.unlimited.tobytes()
        stored = np.dtype(
            [
                *((name, "<i8") for name in ("run", "step", "episode")),
                *((name, "<f8") for name in ("reward", "duration")),
                *((name, "?") for name in ("terminated", "truncated", "limited", "next_limited")),
                ("action", codec.example.dtype, codec.shape),
                *((name, self._obs_type, (spaces.size,)) for name in ("obs", "next_obs")),
                *(
                    (name, codec.unlimited.dtype, codec.unlimited.shape)
                    for name in ("allowed", "next_allowed")
                ),
                ("crc", "<u4"),
            ]
        )
        if not path.exists():
            with atomic(path) as temporary:
                temporary.write_bytes(self.HEADER)
        with path.open("r+b") as file:
            if file.readline(len(self.HEADER)) != self.HEADER:
                raise ValueError(
                    f"{path} is no journal of this release. Without it, its steps are taken again."
                )
            rows = (path.stat().st_size - len(self.HEADER)) // stored.itemsize
            file.truncate(len(self.HEADER) + rows * stored.itemsize)
        self._held = np.memmap(path, stored, "r", len(self.HEADER), (rows,)) if rows else np.zeros(0, stored)
        self._file = path.open("ab", buffering=0)

    def append(
        self, place: tuple[int, int, int], obs: Any, allowed: Array | None, action: Any, outcome: Outcome
    ) -> None:
        """Add a transition. Its `place` is the numbers of its run, its step and its episode."""
        reward, next_obs, terminated, truncated, duration, next_allowed = outcome
        flags = terminated, truncated, allowed is not None, next_allowed is not None
        row = b"".join(  # Several times quicker than filling a NumPy record.
            (
                struct.pack("<3q2d4?", *place, reward, duration, *flags),
                action,
                obs.astype(self._obs_type, copy=False).tobytes(),
                next_obs.astype(self._obs_type, copy=False).tobytes(),
                self._unlimited if allowed is None else allowed.tobytes(),
                self._unlimited if next_allowed is None else next_allowed.tobytes(),
            )
        )
        row += zlib.crc32(row).to_bytes(4, "little")
        while row:  # A write may take only a part.
            row = row[self._file.write(row) :]

    def after(self, run: int, step: int) -> deque[np.void]:
        """Return the transitions of a run that followed a step, as the file had them when it was opened."""
        own = np.flatnonzero((self._held["run"] == run) & (self._held["step"] > step))
        rows = (self._held[index] for index in own)
        whole = {int(row["step"]): row for row in rows if zlib.crc32(row.tobytes()[:-4]) == row["crc"]}
        return deque(whole[x] for x in takewhile(whole.__contains__, count(step + 1)))

    def close(self) -> None:
        """Close the file."""
        self._file.close()


class Journaled(Isolated):
    """For steps that are paid for: those that a `journal` holds are read back, and never taken again."""

    def __init__(self, *args: Any, journal: Journal, steps: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self._journal, self._steps = journal, steps
        self._recorded = {run: journal.after(self.seeds[run].run, steps) for run in self.active}

    def _reset(self, run: int) -> None:
        if run in self.idle or not self._recorded.get(run):
            self._recorded.pop(run, None)
            return super()._reset(run)
        row = self._recorded[run][0]
        self.episodes[run], self.obs[run] = int(row["episode"]), np.array(row["obs"], float)
        self.allowed[run] = np.array(row["allowed"]) if row["limited"] else None
        return None

    def step(self, obs: Array, allowed: Array | None, actions: Array) -> Steps:
        self._steps += 1
        actions = np.array(actions, self.spaces.action_codec.example.dtype, order="C")  # As they are written.
        for run, rows in self._recorded.items():
            if rows:  # A learner that is not repeatable may have chosen otherwise this time.
                actions[run] = rows[0]["action"]
        return super().step(obs, allowed, actions)

    def _step(self, run: int, action: Array) -> Outcome:
        if run in self._recorded and run not in self.idle:
            row = self._recorded[run].popleft()
            outcome = (
                float(row["reward"]),
                np.array(row["next_obs"], float),
                bool(row["terminated"]),
                bool(row["truncated"]),
                float(row["duration"]),
                np.array(row["next_allowed"]) if row["next_limited"] else None,
            )
            self.follow(run, outcome)
            return outcome
        obs, allowed = self.obs[run], self.allowed[run]
        outcome = super()._step(run, action)
        if run not in self.idle:
            place = self.seeds[run].run, self._steps, self.episodes[run]
            self._journal.append(place, obs, allowed, action, outcome)
        return outcome

    def stranded(self) -> list[int]:
        """List the runs whose episode in progress the journal does not continue."""
        return [
            run
            for run, rows in self._recorded.items()
            if (obs := self.obs[run]) is not None
            and not (
                rows and rows[0]["episode"] == self.episodes[run] and np.array_equal(rows[0]["obs"], obs)
            )
        ]
