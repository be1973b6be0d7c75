"""The transitions that a learner keeps: the latest of its own, and every row of its logs."""

import math
from functools import partial

import numpy as np

from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.runtime import to_device
from pyro_vt.core.seeds import Streams
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State
from pyro_vt.models import Batch

BLOCK_BYTES = 2**25
"""Observations are kept in blocks of this size, so that growing never copies more than one."""

_LIMITS = ("next_allowed", "allowed")
_NO_STEP = b"", np.zeros(0, int)


class Observations:
    """Numbered observations, each a row of bytes: its numbers as float32, and then its pixels."""

    def __init__(self, spaces: Spaces) -> None:
        self._numbers, self._pixels = np.flatnonzero(~spaces.pixels), np.flatnonzero(spaces.pixels)
        self._width = 4 * len(self._numbers) + len(self._pixels)
        self._rows = max(BLOCK_BYTES // self._width, 1)
        self._blocks = [np.zeros((0, self._width), np.uint8)]
        self._count = 0
        self.free: list[int] = []  # Numbers that are no longer in use.

    def as_bytes(self, packed: Array) -> Array:
        """Convert ``(n, size)``, as they would be kept."""
        if not len(self._pixels):
            return packed.astype(np.float32, order="C").view(np.uint8)
        numbers = packed[:, self._numbers].astype(np.float32, order="C").view(np.uint8)
        return np.hstack([numbers, packed.astype(np.uint8).take(self._pixels, 1)])

    def add(self, rows: Array) -> Array:
        """Keep rows from `as_bytes`, and return their numbers."""
        if (fresh := len(rows) - len(self.free)) > 0:
            self.free += range(self._count, self._count + fresh)
            self._count += fresh
            self._reserve()
        numbers = np.array(self.free[len(self.free) - len(rows) :], int)
        del self.free[len(self.free) - len(rows) :]
        if len(self._blocks) == 1:
            self._blocks[0][numbers] = rows
        else:
            for block, chosen in self._by_block(numbers):
                block[numbers[chosen] % self._rows] = rows[chosen]
        return numbers

    def _reserve(self) -> None:
        while (short := self._count - self._rows * (len(self._blocks) - 1) - len(self._blocks[-1])) > 0:
            if len(last := self._blocks[-1]) == self._rows:
                self._blocks.append(np.zeros((self._rows, self._width), np.uint8))
            else:
                self._blocks[-1] = _grown(last, min(max(len(last) + short, 2 * len(last)), self._rows))

    def _by_block(self, numbers: Array) -> list[tuple[Array, Array]]:
        blocks = numbers // self._rows
        return [(self._blocks[block], blocks == block) for block in np.unique(blocks)]

    def rows(self, numbers: Array) -> Array:
        """Return observations as they are kept."""
        if len(self._blocks) == 1:
            return self._blocks[0].take(numbers, 0)
        rows = np.empty((*numbers.shape, self._width), np.uint8)
        for block, chosen in self._by_block(numbers):
            rows[chosen] = block[numbers[chosen] % self._rows]
        return rows

    def __getitem__(self, numbers: Array) -> Array:
        """Return packed observations in float32, shape ``(*numbers.shape, size)``."""
        rows, split = self.rows(numbers), 4 * len(self._numbers)
        if not len(self._pixels):
            return rows.view(np.float32)
        if not split:
            return rows.astype(np.float32)
        packed = np.empty((*numbers.shape, len(self._numbers) + len(self._pixels)), np.float32)
        packed[..., self._numbers] = rows[..., :split].copy().view(np.float32)
        packed[..., self._pixels] = rows[..., split:]
        return packed

    def state_dict(self) -> State:
        """Return the rows in use, uncopied."""
        *full, last = self._blocks
        return {"blocks": [*full, last[: self._count - self._rows * len(full)]], "free": self.free}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`, taking its arrays over."""
        self._blocks, self.free = list(state["blocks"]), list(state["free"])
        self._count = sum(map(len, self._blocks))
        for block in self._blocks:
            numbers = block[:, : 4 * len(self._numbers)].copy().view(np.float32)
            if block.shape[1] != self._width or not np.isfinite(numbers).all():
                raise ValueError("its replay holds observations that do not fit its spaces")


class Replay:
    """Each run's latest `capacity` transitions, and all that were logged. It takes memory only as it fills.

    A transition keeps its *slot*, a number below ``len(replay)``, until a later step takes that over.
    An observation that ends one transition and begins the next is stored once.

    Attributes:
        lived: Steps that each run has ever added.
        logged: Rows of logs.
        newest: The slot of the last transition added.
    """

    def __init__(self, setup: Setup, capacity: int) -> None:
        self.spaces, self.device, self.capacity, self.runs = setup.spaces, setup.device, capacity, setup.runs
        self.lived = self.logged = self.newest = 0
        self._streams = Streams(setup.seeds, "replay")
        self._observations = Observations(self.spaces)
        self._action_size = math.prod(self.spaces.action_codec.shape)
        self._each_run = np.arange(self.runs)[:, None]
        # Columns start with (slots, runs). The numbers are reward, continues, duration, truncated, action.
        self._columns: dict[str, Array] = {
            "states": np.zeros((0, self.runs, 2), np.int64),
            "numbers": np.zeros((0, self.runs, 4 + self._action_size), np.float32),
        }
        self._ring: list[int] = []  # The slots of lived steps. Step n has the one at n % capacity.
        self._last = _NO_STEP  # The bytes of the latest `next_obs`, and its observations' numbers.

    @property
    def total(self) -> int:
        """Transitions ever added to each run."""
        return self.lived + self.logged

    @property
    def masked(self) -> bool:
        """Whether any transition has come with a mask over categorical actions."""
        return any(self._columns[name].dtype == bool for name in _LIMITS if name in self._columns)

    def __len__(self) -> int:
        return len(self._ring) + self.logged

    def add(self, steps: Steps) -> None:
        """Store one transition of each run."""
        observations, states = self._observations, self._columns["states"]
        last_obs, starts = self._last
        if steps.obs.tobytes() != last_obs:
            starts = self._starts(observations.as_bytes(steps.obs))
        if self.lived < self.capacity:
            self._ring.append(len(self))
            self._reserve(len(self))
        else:
            first, second = states[self._ring[self.lived % self.capacity]].T
            following = states[self._ring[(self.lived + 1) % self.capacity], :, 0]
            observations.free += first.tolist()
            observations.free += second[second != (following if self.capacity > 1 else starts)].tolist()
        self.newest = self._ring[self.lived % self.capacity]
        ends = observations.add(observations.as_bytes(steps.next_obs))
        self._write(self.newest, steps, starts, ends, (self.runs,))
        self._last = steps.next_obs.tobytes(), ends
        self.lived += 1

    def _starts(self, obs: Array) -> Array:
        """Number the observations that steps begin at, keeping those where the last step did not end."""
        if not self._ring:
            return self._observations.add(obs)
        starts = self._columns["states"][self._ring[(self.lived - 1) % self.capacity], :, 1].copy()
        elsewhere = (self._observations.rows(starts) != obs).any(-1)
        starts[elsewhere] = self._observations.add(obs[elsewhere])
        return starts

    def extend(self, log: Steps) -> None:
        """Store a sequence of transitions in every run, for good."""
        observations, count = self._observations, len(log.reward)
        obs, next_obs = observations.as_bytes(log.obs), observations.as_bytes(log.next_obs)
        ends, elsewhere = observations.add(next_obs), np.append(True, (obs[1:] != next_obs[:-1]).any(-1))
        starts = np.roll(ends, 1)
        starts[elsewhere] = observations.add(obs[elsewhere])
        self._reserve(len(self) + count)
        self._write(slice(len(self), len(self) + count), log, starts, ends, (count, 1))
        self.logged += count
        self.newest = len(self) - 1

    def _reserve(self, slots: int) -> None:
        if (held := len(self._columns["states"])) < slots:
            size = min(max(slots, 2 * held), max(self.capacity + self.logged, slots))
            self._columns = {name: _grown(column, size) for name, column in self._columns.items()}

    def _write(
        self, slots: int | slice, steps: Steps, starts: Array, ends: Array, leading: tuple[int, ...]
    ) -> None:
        """Fill one slot from a row for each run, or several slots from a row for each."""
        states, numbers = self._columns["states"][slots].T, self._columns["numbers"][slots].T
        states[0], states[1] = starts, ends
        numbers[0], numbers[1], numbers[2] = steps.reward, ~steps.terminated, steps.duration
        numbers[3], numbers[4:] = steps.truncated, steps.action.reshape(*leading, -1).T
        unlimited = self.spaces.action_codec.unlimited
        for name in _LIMITS:
            limits = getattr(steps, name)
            if limits is not None and name not in self._columns:
                self._columns[name] = np.tile(
                    unlimited, (*self._columns["states"].shape[:2], *[1] * unlimited.ndim)
                )
            if name in self._columns:
                self._columns[name][slots] = (
                    unlimited if limits is None else limits.reshape(leading + unlimited.shape)
                )

    @property
    def lived_slots(self) -> Array:
        """The slots of the lived steps that are kept, oldest first."""
        return np.roll(
            np.array(self._ring, int), -(self.lived % self.capacity) * (self.lived > self.capacity)
        )

    def latest(self, count: int) -> Array:
        """Return the last so many of those."""
        steps = range(self.lived - min(count, len(self._ring)), self.lived)
        return np.array([self._ring[step % self.capacity] for step in steps], int)

    @property
    def logged_slots(self) -> Array:
        """The slots of the logs' rows, in their order."""
        return np.setdiff1d(np.arange(len(self)), self._ring)

    def _take(self, name: str, slots: Array, run: int | None = None) -> Array:
        column, runs = self._columns[name], self._each_run if run is None else self._each_run[run, None]
        return column.reshape(-1, *column.shape[2:]).take(slots * self.runs + runs, 0)

    def steps(self, slots: Array, run: int | None = None) -> Steps:
        """Return the transitions in `slots`, ``(runs, n)`` or ``(n,)``, of every run or of just one."""
        if not self.total:
            raise ValueError("The agent has seen no transitions yet. Call learn, observe or fit first.")
        obs, next_obs = self._observations[self._take("states", slots, run).transpose(2, 0, 1)]
        numbers, example = self._take("numbers", slots, run), self.spaces.action_codec.example
        reward, continues, duration, truncated = numbers[..., :4].transpose(2, 0, 1).copy()
        action = numbers[..., 4:].reshape(reward.shape + example.shape).astype(example.dtype)
        limits = (self._take(name, slots, run) if name in self._columns else None for name in _LIMITS)
        return Steps(obs, action, reward, next_obs, continues == 0, truncated > 0, duration, *limits)

    def at(self, slots: Array) -> Batch:
        """Return the same as a model takes them."""
        return self.as_batch(self.steps(slots))

    def as_batch(self, steps: Steps) -> Batch:
        """Encode transitions as tensors that stand for the whole replay."""
        tensor = partial(to_device, device=self.device)
        return Batch(
            tensor(self.spaces.encode(steps.obs)),
            tensor(steps.action.astype(np.float32) if steps.action.dtype.kind == "f" else steps.action),
            tensor(steps.reward),
            tensor(self.spaces.encode(steps.next_obs)),
            tensor((~steps.terminated).astype(np.float32)),
            self.total,
            tensor(steps.duration),
            None if steps.next_allowed is None else tensor(steps.next_allowed),
        )

    def sample(self, count: int) -> Batch:
        """Draw `count` transitions per run, uniformly with replacement, giving ``(runs, count, ...)``."""
        return self.at((self._streams.uniform(count) * len(self)).astype(np.intp))

    def spread(self, most: int | None = None) -> Array:
        """Return every slot, or `most` evenly spaced ones."""
        return np.linspace(0, len(self) - 1, min(len(self), most or len(self))).round().astype(np.intp)

    def everything(self, most: int | None = None) -> Batch:
        """Return every stored transition, or `most` evenly spaced ones, drawing nothing."""
        return self.at(self.spread(most))

    def observations(self, most: int | None = None) -> Array:
        """Return the packed observations that those transitions start from, ``(runs, n, size)``."""
        return self._observations[self._take("states", self.spread(most))[..., 0]]

    def example_steps(self) -> Steps:
        """Return one made-up transition of each run, with a ``runs`` axis."""
        spaces, zero = self.spaces, np.zeros((self.runs, 1), np.float32)
        obs, action = (np.array([[x]] * self.runs) for x in (spaces.example, spaces.action_codec.example))
        return Steps(obs, action, zero, obs, zero == 0, zero > 0, zero + 1)

    def example(self) -> Batch:
        """Return a batch of the right form that carries no evidence, for tracing a model."""
        return self.as_batch(self.example_steps())._replace(total=0)

    def state_dict(self) -> State:
        """Return the stored transitions, uncopied, and the state of the draws."""
        return {
            "counts": [self.lived, self.logged, self.newest],
            "ring": np.array(self._ring, np.int64),
            "columns": {name: column[: len(self)] for name, column in self._columns.items()},
            "observations": self._observations.state_dict(),
            "streams": self._streams.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`, taking its arrays over."""
        self._streams.load_state_dict(state["streams"])
        self._last = _NO_STEP
        if "rows" in state:
            self._refill(state["rows"], state["total"] - state["logged"])
            return
        (self.lived, self.logged, self.newest), self._ring = state["counts"], state["ring"].tolist()
        columns, self._columns = self._columns, dict(state["columns"])
        self._observations.load_state_dict(state["observations"])
        sound = all(self._columns[name].shape == (len(self), *x.shape[1:]) for name, x in columns.items())
        if not sound or len(self._ring) != min(self.lived, self.capacity):
            raise ValueError(f"its replay does not hold the {len(self)} transitions that it counts")
        if not np.isfinite(self._columns["numbers"]).all():
            raise ValueError("its replay holds numbers that are not finite")

    def _refill(self, rows: Array, lived: int) -> None:
        """Add transitions as a migration lists them, oldest first. Any beyond `lived` count as logged."""
        size, logged = self.spaces.size, max(rows.shape[1] - lived, 0)
        obs, next_obs, numbers, forbidden = np.split(rows, [size, 2 * size, 2 * size + 4], -1)
        action, reward, continues, duration = numbers.transpose(2, 0, 1)
        allowed = forbidden == 0 if forbidden.size else None
        steps = Steps(obs, action, reward, next_obs, continues == 0, continues < 0, duration, allowed)
        if logged:
            self.extend(steps.take((0, slice(logged))))
        for row in range(logged, rows.shape[1]):
            self.add(steps.take((slice(None), row)))
        self._ring = np.roll(np.array(self._ring, int), lived - self.lived).tolist()
        self.lived = lived


def _grown(array: Array, length: int) -> Array:
    grown = np.zeros((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
