"""The large automated guided vehicle (AGV) task, and the base class that the small one shares."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from .base import AGENT, FAINT, GOAL, INK, Canvas, Colour, ScalarEnv, State
from .tasks import finite, positive, within

PARTS = 3
CAPACITY = 2  # Of each buffer.

WAREHOUSE, JUNCTION, DOCK = 0, 6, 28
DROP_OFFS = (8, 15, 22)
PICK_UPS = (10, 17, 24)
LOCATIONS = 33

ACTIONS = (
    "Left",
    "Forward",
    "Right",
    *(f"{verb}{part + 1}" for verb in ("Load", "Put", "Pick") for part in range(PARTS)),
    "Unload",
    "Idle",
)
LEFT, FORWARD, RIGHT, LOAD, PUT, PICK, UNLOAD, IDLE = 0, 1, 2, 3, 6, 9, 12, 13  # Add the part to 3, 6 or 9.

VARIABLES = (
    "location",
    "load",
    *(f"{name}{part + 1}" for name in ("drop_off", "pick_up", "in_stock") for part in range(PARTS)),
)
DROP_OFF, PICK_UP, IN_STOCK = 2, 5, 8  # Positions in an observation; add the part.
EMPTY, RAW, ASSEMBLY = 0, 1, 4  # Values of the load; add the part to 1 or 4.

TURNS = (RIGHT, LEFT, FORWARD)  # From the junction to each machine. Left is also the shortest way home.
_BRANCHES = (14, 20, 7)  # Where left, forward and right lead from the junction.
_MERGES = {13: 25, 19: 25, 24: 9, 32: 0}
#: ``NEXT[location][move]`` is where a move leads.
NEXT = [_BRANCHES if at == JUNCTION else (at, _MERGES.get(at, at + 1), at) for at in range(LOCATIONS)]

# Where to draw each location.
POINTS = [
    *((x, 0) for x in range(7)),
    *[(7, -2), (9, -2), (11, -2), (12, -2), (13, -2), (14, -2), (14, 1)],
    *((x, 2) for x in range(7, 13)),
    *((x, 0) for x in range(7, 12)),
    *[(14, 5), (11, 5), (8, 5), (5, 5), (2, 5), (0, 5), (0, 3.3), (0, 1.7)],
]
PART_COLOURS: tuple[Colour, ...] = (GOAL, (0, 158, 115), (204, 121, 167))

SHORTEST, LONGEST = 6.0, 14.0  # Seconds that an action takes in continuous time.
GAMMA_SHAPES = (180, 250, 288)
STEP_REWARD, ILLEGAL_REWARD = -1.0, -5.0


class Plant(ScalarEnv):
    """A task that never ends, with whole-number observations and actions that take time.

    Each step reports ``info["duration"]``: 1, or uniform on 6 to 14 seconds in continuous time.

    Args:
        sizes: The number of values of each observed variable.
        actions: The number of actions.
        continuous_time: Whether durations are random.
        render_mode: ``"rgb_array"`` or ``None``.

    Attributes:
        clock: Time since the last reset.
        delivered: Deliveries since the last reset.
        mean_duration: The mean duration of an action.
    """

    def __init__(
        self, sizes: Sequence[int], actions: int, continuous_time: bool, render_mode: str | None
    ) -> None:
        super().__init__(gym.spaces.MultiDiscrete(list(sizes)), actions, render_mode)
        if not isinstance(continuous_time, bool | np.bool_):
            raise ValueError(f"continuous_time must be true or false, got {continuous_time!r}")
        self.continuous_time = bool(continuous_time)
        self.mean_duration = (SHORTEST + LONGEST) / 2 if continuous_time else 1.0
        self.clock = self._duration = 0.0
        self.delivered = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Empty the plant and set its clock to zero. A seed fixes all that follows."""
        self.clock, self.delivered = 0.0, 0
        return super().reset(seed=seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one action, and let the time that it takes pass."""
        observation, reward, _, _, _ = super().step(action)
        return observation, reward, False, False, {"duration": self._duration}

    def _tick(self) -> None:
        """Advance the clock by one action."""
        random = self.continuous_time
        self._duration = SHORTEST + (LONGEST - SHORTEST) * self.np_random.random() if random else 1.0
        self.clock += self._duration


def per_part(
    name: str, values: Sequence[float], parts: int, check: Callable[[str, object], float]
) -> tuple[float, ...]:
    """Return one checked number for each type of part."""
    if np.ndim(values) != 1 or len(values) != parts:
        raise ValueError(f"{name} must be {parts} numbers, one for each type of part, got {values!r}")
    return tuple(check(name, value) for value in values)


def can_supply(state: Sequence[float], part: int) -> bool:
    """Whether the vehicle holds this raw part, or is free to fetch one that has room at its machine."""
    if state[1] == EMPTY:
        return state[IN_STOCK + part] > 0 and state[DROP_OFF + part] < CAPACITY
    return state[1] == RAW + part


def can_collect(state: Sequence[float], part: int) -> bool:
    """Whether the vehicle holds this assembly, or is free to fetch one that is waiting."""
    return state[PICK_UP + part] > 0 if state[1] == EMPTY else state[1] == ASSEMBLY + part


@dataclass(slots=True)
class _Line:
    """One type of part on its way from the warehouse through its machine."""

    stock: int = 0
    drop_off: int = 0
    pick_up: int = 0
    done_at: float = math.inf  # Infinite while the machine is free or blocked.
    blocked: bool = False


class AGV(Plant):
    """Carry raw parts to three machines and their assemblies back (Ghavamzadeh & Mahadevan, 2007).

    ::

        outbound:      0 (warehouse) > 1 > ... > 6 (junction)
        right at 6:    7, 8 (D1), 9, 10 (P1), 11, 12, 13 > 25
        left at 6:     14, 15 (D2), 16, 17 (P2), 18, 19 > 25
        forward at 6:  20, 21, 22 (D3), 23, 24 (P3) > 9
        return:        25, 26, 27, 28 (dock), 29, ..., 32 > 0

    A free machine takes a part from its drop-off buffer ``Di``, and holds the finished assembly until its
    pick-up buffer ``Pi`` has room. Each buffer holds two.

    - **Observation:** the location; the load (0 empty, 1 to 3 a raw part, 4 to 6 an assembly); the three
      drop-off buffers; the three pick-up buffers; and whether each part is in stock. That makes 1,347,192
      states. Stock counts and the machines' timers are hidden.
    - **Actions:** left, forward, right, load 1 to 3, put 1 to 3, pick 1 to 3, unload, idle. Away from the
      junction only forward moves. Loading also needs room in the part's drop-off buffer. Idling is legal
      only when there is nothing to carry.
    - **Reward:** ``rewards[i - 1]`` for loading, putting, picking or unloading a part of type ``i``, -5 for
      an illegal action, which only takes time, and otherwise -1.
    - **Start:** at the warehouse, with everything empty. The task never ends.

    Args:
        arrival_gap: The mean time between arrivals of raw parts, at least 1. Gaps are Poisson variates.
        part_mix: The relative frequency of each type among arrivals.
        assembly_times: Each machine's mean time for one part. Times are Gamma variates, within about 7%
            of the mean, and rounded down in discrete time.
        rewards: What handling each type of part pays.
        continuous_time: Whether an action takes 6 to 14 seconds, in place of one step.
        render_mode: ``"rgb_array"`` or ``None``.
    """

    metadata = Plant.metadata | {"task_graph": "agv"}

    def __init__(
        self,
        arrival_gap: float = 80.0,
        part_mix: Sequence[float] = (0.40, 0.35, 0.25),
        assembly_times: Sequence[float] = (60.0, 100.0, 120.0),
        rewards: Sequence[float] = (20.0, 20.0, 20.0),
        continuous_time: bool = False,
        render_mode: str | None = None,
    ) -> None:
        sizes = (LOCATIONS, 1 + 2 * PARTS, *[CAPACITY + 1] * 2 * PARTS, *[2] * PARTS)
        super().__init__(sizes, len(ACTIONS), continuous_time, render_mode)
        self.arrival_gap = within("arrival_gap", arrival_gap, 1, 1e12)
        mix = per_part("part_mix", part_mix, PARTS, lambda name, share: within(name, share, 0, math.inf))
        self.part_mix = np.divide(mix, positive("the sum of part_mix", sum(mix)))
        self._mix_bounds = tuple(np.cumsum(self.part_mix)[:-1].tolist())
        self.assembly_times = per_part("assembly_times", assembly_times, PARTS, positive)
        self.rewards = per_part("rewards", rewards, PARTS, finite)

    def _start(self) -> State:
        self._lines = [_Line() for _ in range(PARTS)]
        self._arrival_at = self._event_at = float(self.np_random.poisson(self.arrival_gap))
        return WAREHOUSE, EMPTY, *self._buffers()

    def _advance(self, action: int) -> tuple[State, float, bool]:
        location, load, reward = int(self.state[0]), int(self.state[1]), STEP_REWARD
        buffers = self.state[2:]
        if action <= RIGHT:
            location = NEXT[location][action]
        elif action == IDLE:
            if any(can_supply(self.state, i) or can_collect(self.state, i) for i in range(PARTS)):
                reward = ILLEGAL_REWARD
        else:
            load, reward = self._handle(action, location, load)
            buffers = self._buffers()
        self._tick()
        if self._event_at <= self.clock:
            self._catch_up()
            buffers = self._buffers()
        return (location, load, *buffers), reward, False

    def _handle(self, action: int, location: int, load: int) -> tuple[int, float]:
        """Try to load, put, pick or unload. Return the load afterwards and the reward."""
        part = (load - ASSEMBLY if action == UNLOAD else action - LOAD) % PARTS
        line, verb = self._lines[part], action if action == UNLOAD else action - part
        if (verb, location, load) == (LOAD, WAREHOUSE, EMPTY) and can_supply(self.state, part):
            line.stock -= 1
            load = RAW + part
        elif (verb, location, load) == (PUT, DROP_OFFS[part], RAW + part):
            line.drop_off += 1  # Loading made sure of room.
            load = EMPTY
        elif (verb, location, load) == (PICK, PICK_UPS[part], EMPTY) and line.pick_up:
            line.pick_up -= 1
            load = ASSEMBLY + part
        elif (verb, location, load) == (UNLOAD, DOCK, ASSEMBLY + part):
            self.delivered += 1
            load = EMPTY
        else:
            return load, ILLEGAL_REWARD
        self._run_machine(part, self.clock)
        return load, self.rewards[part]

    def _catch_up(self) -> None:
        """Play the arrivals and finished assemblies that are due."""
        while self._arrival_at <= self.clock:
            self._lines[bisect(self._mix_bounds, self.np_random.random())].stock += 1
            self._arrival_at += self.np_random.poisson(self.arrival_gap)
        for part, line in enumerate(self._lines):
            while line.done_at <= self.clock:
                now, line.done_at, line.blocked = line.done_at, math.inf, True
                self._run_machine(part, now)
        self._event_at = min(self._arrival_at, *(line.done_at for line in self._lines))

    def _run_machine(self, part: int, now: float) -> None:
        """Release a finished assembly if there is room, and start the next part if the machine is free."""
        line = self._lines[part]
        if line.blocked and line.pick_up < CAPACITY:
            line.pick_up += 1
            line.blocked = False
        if line.drop_off and not line.blocked and line.done_at == math.inf:
            line.drop_off -= 1
            time = self.np_random.gamma(GAMMA_SHAPES[part], self.assembly_times[part] / GAMMA_SHAPES[part])
            line.done_at = now + (time if self.continuous_time else math.floor(time))
            self._event_at = min(self._event_at, line.done_at)

    def _buffers(self) -> State:
        lines = self._lines
        return (*[x.drop_off for x in lines], *[x.pick_up for x in lines], *[min(x.stock, 1) for x in lines])

    def _picture(self) -> NDArray[np.uint8]:
        """Raw parts are squares and assemblies discs, in the colour of their type."""
        canvas = Canvas((-1.0, -4.0), (15.0, 6.0), size=640)
        for start, ends in enumerate(NEXT):
            for end in set(ends) - {start}:
                canvas.line(POINTS[start], POINTS[end], 0.08, FAINT)
        stations = (WAREHOUSE, DOCK, *DROP_OFFS, *PICK_UPS)
        for location, point in enumerate(POINTS):
            canvas.disc(point, *((0.2, INK) if location in stations else (0.1, FAINT)))
        for part, line in enumerate(self._lines):
            (x, y), (x_out, _) = POINTS[DROP_OFFS[part]], POINTS[PICK_UPS[part]]
            side = -1 if y < 0 else 1
            busy = line.blocked or line.done_at < math.inf
            middle = y + 0.9 * side
            canvas.box(
                (x + 0.4, middle - 0.45), (x_out - 0.4, middle + 0.45), PART_COLOURS[part] if busy else FAINT
            )
            for slot in range(line.drop_off):
                _draw_load(canvas, x, y + side * (0.7 + 0.45 * slot), RAW + part)
            for slot in range(line.pick_up):
                _draw_load(canvas, x_out, y + side * (0.7 + 0.45 * slot), ASSEMBLY + part)
            for slot in range(min(line.stock, 10)):
                _draw_load(canvas, 0.45 * slot, -0.9 - 0.5 * part, RAW + part)
        canvas.disc(POINTS[int(self.state[0])], 0.42, AGENT)
        _draw_load(canvas, *POINTS[int(self.state[0])], int(self.state[1]))
        return canvas.pixels


def _draw_load(canvas: Canvas, x: float, y: float, load: int) -> None:
    if load >= ASSEMBLY:
        canvas.disc((x, y), 0.2, PART_COLOURS[load - ASSEMBLY])
    elif load >= RAW:
        canvas.box((x - 0.18, y - 0.18), (x + 0.18, y + 0.18), PART_COLOURS[load - RAW])
