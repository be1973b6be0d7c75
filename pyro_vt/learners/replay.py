"""The latest transitions of each run."""

from functools import partial

import numpy as np
import torch

from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.seeds import Streams
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import Batch


class Replay:
    """A ring of `capacity` transitions per run, which takes memory only as it fills.

    Attributes:
        total: Transitions ever added to each run.
    """

    def __init__(self, setup: Setup, capacity: int) -> None:
        self.spaces, self.device, self.capacity = setup.spaces, setup.device, capacity
        self.total = 0
        self._streams = Streams(setup.seeds, "replay")
        # A row is obs, next_obs, action, reward, continues, duration, then any mask of forbidden actions.
        self._rows = np.zeros((setup.runs, 1, 2 * self.spaces.size + 4), np.float32)
        self._plain = self._rows.shape[-1]

    def __len__(self) -> int:
        return min(self.total, self.capacity)

    def add(self, steps: Steps) -> None:
        """Store one transition of each run."""
        rows = self._as_rows(steps)
        self._reserve(self.total + 1)
        self._rows[:, self.total % self.capacity] = rows
        self.total += 1

    def extend(self, log: Steps) -> None:
        """Store a sequence of transitions in every run."""
        count = len(log.reward)
        rows = self._as_rows(log)[-self.capacity :]
        self._reserve(self.total + count)
        self.total += count
        self._rows[:, np.arange(self.total - len(rows), self.total) % self.capacity] = rows

    def _as_rows(self, steps: Steps) -> Array:
        size = self.spaces.size
        if steps.next_allowed is not None and self._rows.shape[-1] == self._plain:
            self._rows = np.pad(self._rows, ((0, 0), (0, 0), (0, self.spaces.actions)))
        rows = np.zeros((len(steps.reward), self._rows.shape[-1]), np.float32)
        rows[:, :size], rows[:, size : 2 * size] = steps.obs, steps.next_obs
        rows.T[2 * size : self._plain] = steps.action, steps.reward, ~steps.terminated, steps.duration
        if steps.next_allowed is not None:
            rows[:, self._plain :] = ~steps.next_allowed
        return rows

    def _reserve(self, total: int) -> None:
        held = self._rows.shape[1]
        if held < min(total, self.capacity):
            grown = min(max(total, 2 * held), self.capacity)
            self._rows = np.pad(self._rows, ((0, 0), (0, grown - held), (0, 0)))

    def sample(self, count: int) -> Batch:
        """Draw `count` transitions per run, uniformly with replacement, giving ``(runs, count, ...)``."""
        return self.at((self._streams.uniform(count) * len(self)).astype(np.intp))

    def everything(self, most: int | None = None) -> Batch:
        """Return every stored transition, or `most` evenly spaced ones, drawing nothing."""
        slots = np.linspace(0, len(self) - 1, min(len(self), most or len(self))).round()
        return self.at(slots.astype(np.intp)[None])

    def observations(self) -> Array:
        """Return the packed observations that the stored transitions start from, ``(runs, n, size)``."""
        return self._rows[:, : len(self), : self.spaces.size]

    def at(self, slots: Array) -> Batch:
        """Return the transitions in `slots`, of shape ``(runs, n)`` or ``(1, n)``."""
        if not self.total:
            raise ValueError("The agent has seen no transitions yet. Call learn, observe or fit first.")
        runs, held, width = self._rows.shape
        return self._as_batch(self._rows.reshape(-1, width).take(slots + held * np.arange(runs)[:, None], 0))

    def example(self) -> Batch:
        """Return a batch of the right form that carries no evidence, for tracing a model."""
        rows = np.zeros((len(self._rows), 1, self._plain), np.float32)
        rows[..., : 2 * self.spaces.size] = np.tile(self.spaces.example, 2)
        rows[..., -1] = 1
        return self._as_batch(rows)._replace(total=0)

    def _as_batch(self, rows: Array) -> Batch:
        size, encode, tensor = (
            self.spaces.size,
            self.spaces.encode,
            partial(torch.as_tensor, device=self.device),
        )
        action, reward, continues, duration = rows[..., 2 * size : self._plain].transpose(2, 0, 1).copy()
        return Batch(
            tensor(encode(rows[..., :size])),
            tensor(action.astype(np.int64)),
            tensor(reward),
            tensor(encode(rows[..., size : 2 * size])),
            tensor(continues),
            self.total,
            tensor(duration),
            tensor(rows[..., self._plain :] == 0) if rows.shape[-1] > self._plain else None,
        )

    def state_dict(self) -> State:
        """Return the stored transitions and the state of the draws."""
        rows = self._rows[:, : max(len(self), 1)]
        return {"total": self.total, "rows": rows, "streams": self._streams.state_dict()}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.total, self._rows = state["total"], state["rows"].copy()
        _, held, width = self._rows.shape
        sound = width in (self._plain, self._plain + self.spaces.actions) and np.isfinite(self._rows).all()
        if not sound or self.total < 0 or held != max(len(self), 1):
            raise ValueError(f"its replay does not hold the {len(self)} transitions that it counts")
        self._streams.load_state_dict(state["streams"])
