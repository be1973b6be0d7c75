"""The large AGV task: one vehicle serving three machines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from . import agv_track as track
from .agv_base import PART_COLOURS, Plant, per_part
from .agv_track import ASSEMBLY, CAPACITY, EMPTY, PARTS, POINTS, RAW
from .checks import finite, positive, within
from .drawing import AGENT, FAINT, INK, Canvas
from .scalar import State

GAMMA_SHAPES = (180, 250, 288)
STEP_REWARD, ILLEGAL_REWARD = -1.0, -5.0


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
        sizes = (track.LOCATIONS, 1 + 2 * PARTS, *[CAPACITY + 1] * 2 * PARTS, *[2] * PARTS)
        super().__init__(sizes, len(track.ACTIONS), continuous_time, render_mode)
        self.arrival_gap = within("arrival_gap", arrival_gap, 1, 1e12)
        mix = per_part("part_mix", part_mix, PARTS, lambda name, share: within(name, share, 0, math.inf))
        self.part_mix = np.divide(mix, positive("the sum of part_mix", sum(mix)))
        self.assembly_times = per_part("assembly_times", assembly_times, PARTS, positive)
        self.rewards = per_part("rewards", rewards, PARTS, finite)

    def _start(self) -> State:
        self._lines = [_Line() for _ in range(PARTS)]
        self._arrival_at = self._event_at = float(self.np_random.poisson(self.arrival_gap))
        return track.WAREHOUSE, EMPTY, *self._buffers()

    def _advance(self, action: int) -> tuple[State, float, bool]:
        location, load, reward = int(self.state[0]), int(self.state[1]), STEP_REWARD
        buffers = self.state[2:]
        if action <= track.RIGHT:
            location = track.NEXT[location][action]
        elif action == track.IDLE:
            if any(track.can_supply(self.state, i) or track.can_collect(self.state, i) for i in range(PARTS)):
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
        part = (load - ASSEMBLY if action == track.UNLOAD else action - track.LOAD) % PARTS
        line, verb = self._lines[part], action if action == track.UNLOAD else action - part
        if (verb, location, load) == (track.LOAD, track.WAREHOUSE, EMPTY) and track.can_supply(
            self.state, part
        ):
            line.stock -= 1
            load = RAW + part
        elif (verb, location, load) == (track.PUT, track.DROP_OFFS[part], RAW + part):
            line.drop_off += 1  # Loading made sure of room.
            load = EMPTY
        elif (verb, location, load) == (track.PICK, track.PICK_UPS[part], EMPTY) and line.pick_up:
            line.pick_up -= 1
            load = ASSEMBLY + part
        elif (verb, location, load) == (track.UNLOAD, track.DOCK, ASSEMBLY + part):
            self.delivered += 1
            load = EMPTY
        else:
            return load, ILLEGAL_REWARD
        self._run_machine(part, self.clock)
        return load, self.rewards[part]

    def _catch_up(self) -> None:
        """Play the arrivals and finished assemblies that are due."""
        while self._arrival_at <= self.clock:
            self._lines[self.np_random.choice(PARTS, p=self.part_mix)].stock += 1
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
        for start, end in track.SEGMENTS:
            canvas.line(POINTS[start], POINTS[end], 0.08, FAINT)
        stations = (track.WAREHOUSE, track.DOCK, *track.DROP_OFFS, *track.PICK_UPS)
        for location, point in enumerate(POINTS):
            canvas.disc(point, *((0.2, INK) if location in stations else (0.1, FAINT)))
        for part, line in enumerate(self._lines):
            (x, y), (x_out, _) = POINTS[track.DROP_OFFS[part]], POINTS[track.PICK_UPS[part]]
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
