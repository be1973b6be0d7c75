"""The task graphs of the two AGV tasks (Ghavamzadeh & Mahadevan, 2007)."""

import pyro_vt.envs.agv_track as track
from pyro_vt.envs.agv_small import MOVES, WALL_COLUMN
from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.nodes import Action, Subtask


def small_graph() -> TaskGraph:
    """Return the graph of ``pyro_vt/AGVSmall-v0``. Every table uses the whole state."""
    return TaskGraph(
        Subtask("Root", ["GoToMachine", "GoToDoor", "GoToGoal"]),
        Subtask(
            "GoToMachine",
            ["North", "West", "South"],
            starts=lambda s: s.column <= WALL_COLUMN,
            until=lambda s: s.load > 0,
        ),
        Subtask("GoToDoor", ["North", "West", "South", "East"], until=lambda s: s.column == WALL_COLUMN),
        Subtask(
            "GoToGoal",
            ["North", "South", "East"],
            starts=lambda s: s.column >= WALL_COLUMN,
            until=lambda s: s.load == 0,
        ),
        *(Action(name, action) for action, name in enumerate(MOVES)),
        variables=["row", "column", "load"],
    )


def large_graph() -> TaskGraph:
    """Return the graph of ``pyro_vt/AGV-v0``.

    ``Supply1`` to ``3`` carry a raw part to its machine, and ``Collect1`` to ``3`` carry an assembly to the
    dock. The paper calls them DM and DA.
    """
    jobs = [f"{job}{part + 1}" for job in ("Supply", "Collect") for part in range(track.PARTS)]
    return TaskGraph(
        Subtask("Root", [*jobs, "Idle"]),
        _drive("ToWarehouse", track.WAREHOUSE),
        *(node for part in range(track.PARTS) for node in _supply(part)),
        *(node for part in range(track.PARTS) for node in _collect(part)),
        _drive("ToDock", track.DOCK),
        *(
            Action(track.ACTIONS[move], move, ["location"])
            for move in (track.LEFT, track.FORWARD, track.RIGHT)
        ),
        Action("Unload", track.UNLOAD, ["location", "load"]),
        Action("Idle", track.IDLE),
        variables=track.VARIABLES,
    )


def _drive(name: str, target: int) -> Subtask:
    return Subtask(
        name, ["Left", "Forward", "Right"], variables=["location"], until=lambda s: s.location == target
    )


def _supply(part: int) -> list[Subtask | Action]:
    i = part + 1
    return [
        Subtask(
            f"Supply{i}",
            ["ToWarehouse", f"Load{i}", f"ToD{i}", f"Put{i}"],
            variables=["location", "load", f"drop_off{i}", f"in_stock{i}"],
            starts=lambda s: track.can_supply(s, part),
            ends=lambda before, action, after: action == track.PUT + part and after.load != before.load,
        ),
        Action(f"Load{i}", track.LOAD + part, ["location", "load", f"in_stock{i}"]),
        _drive(f"ToD{i}", track.DROP_OFFS[part]),
        Action(f"Put{i}", track.PUT + part, ["location", "load", f"drop_off{i}"]),
    ]


def _collect(part: int) -> list[Subtask | Action]:
    i = part + 1
    variables = ["location", "load", f"pick_up{i}"]
    return [
        Subtask(
            f"Collect{i}",
            [f"ToP{i}", f"Pick{i}", "ToDock", "Unload"],
            variables=variables,
            starts=lambda s: track.can_collect(s, part),
            ends=lambda before, action, after: action == track.UNLOAD and after.load != before.load,
        ),
        _drive(f"ToP{i}", track.PICK_UPS[part]),
        Action(f"Pick{i}", track.PICK + part, variables),
    ]
