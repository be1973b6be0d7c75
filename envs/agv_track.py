"""The fixed facts of the large AGV task: its track, its actions and its observed variables."""

import itertools
from collections.abc import Sequence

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
SEGMENTS = [
    (at, to) for at, move in itertools.product(range(LOCATIONS), range(3)) if (to := NEXT[at][move]) != at
]


def can_supply(state: Sequence[float], part: int) -> bool:
    """Whether the vehicle holds this raw part, or is free to fetch one that has room at its machine."""
    if state[1] == EMPTY:
        return state[IN_STOCK + part] > 0 and state[DROP_OFF + part] < CAPACITY
    return state[1] == RAW + part


def can_collect(state: Sequence[float], part: int) -> bool:
    """Whether the vehicle holds this assembly, or is free to fetch one that is waiting."""
    return state[PICK_UP + part] > 0 if state[1] == EMPTY else state[1] == ASSEMBLY + part
