"""The task graphs of the two AGV tasks, and fixed dispatching rules for the large one."""

from typing import Any

import numpy as np

import pyro_vt.envs.agv as agv
from pyro_vt.core.learner import BatchLearner, Follower, Setup, Steps
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.envs.agv_small import MOVES, WALL_COLUMN
from pyro_vt.hierarchy.graph import Action, Subtask, TaskGraph

JOBS = range(2 * agv.PARTS)
"""Supplying each machine, then collecting from each."""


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
    jobs = [f"{job}{part + 1}" for job in ("Supply", "Collect") for part in range(agv.PARTS)]
    return TaskGraph(
        Subtask("Root", [*jobs, "Idle"]),
        _drive("ToWarehouse", agv.WAREHOUSE),
        *(node for part in range(agv.PARTS) for node in _supply(part)),
        *(node for part in range(agv.PARTS) for node in _collect(part)),
        _drive("ToDock", agv.DOCK),
        *(Action(agv.ACTIONS[move], move, ["location"]) for move in (agv.LEFT, agv.FORWARD, agv.RIGHT)),
        Action("Unload", agv.UNLOAD, ["location", "load"]),
        Action("Idle", agv.IDLE),
        variables=agv.VARIABLES,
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
            starts=lambda s: agv.can_supply(s, part),
            ends=lambda before, action, after: action == agv.PUT + part and after.load != before.load,
        ),
        Action(f"Load{i}", agv.LOAD + part, ["location", "load", f"in_stock{i}"]),
        _drive(f"ToD{i}", agv.DROP_OFFS[part]),
        Action(f"Put{i}", agv.PUT + part, ["location", "load", f"drop_off{i}"]),
    ]


def _collect(part: int) -> list[Subtask | Action]:
    i = part + 1
    variables = ["location", "load", f"pick_up{i}"]
    return [
        Subtask(
            f"Collect{i}",
            [f"ToP{i}", f"Pick{i}", "ToDock", "Unload"],
            variables=variables,
            starts=lambda s: agv.can_collect(s, part),
            ends=lambda before, action, after: action == agv.UNLOAD and after.load != before.load,
        ),
        _drive(f"ToP{i}", agv.PICK_UPS[part]),
        Action(f"Pick{i}", agv.PICK + part, variables),
    ]


class FirstComeFirstServed(BatchLearner):
    """Does the oldest job that can be done, by the shortest route.

    It sees what the learners see. An assembly joins the queue when it appears in its pick-up buffer. Stock
    counts are hidden, so raw parts are as old as the time for which their type has been in stock.
    """

    parts = ("queue", "job")

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        Spaces.of(agv.AGV()).require_match(
            setup.spaces, "this task, for a rule that knows only pyro_vt/AGV-v0,"
        )
        self.queue: list[int] = []
        self.job: int | None = None

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        return False

    def act(self, obs: Array, allowed: Array | None) -> Array:
        state = obs[0].astype(int).tolist()
        self.queue = [job for job in self.queue if _waiting(job, state)]
        self.queue += [job for job in JOBS for _ in range(_waiting(job, state) - self.queue.count(job))]
        if self.job is None or not _is_possible(self.job, state):
            possible = [job for job in [*self.queue, *JOBS] if _is_possible(job, state)]
            self.job = self._pick(possible, state[0]) if possible else None
        action = agv.IDLE if self.job is None else _next_action(self.job, state)
        if allowed is not None and not allowed[0, action]:
            return allowed.argmax(1)
        if agv.PICK <= action < agv.UNLOAD:
            self.queue.remove(agv.PARTS + action - agv.PICK)
        if action > agv.RIGHT:  # Whatever was handled, the job is done or its load now names it.
            self.job = None
        return np.array([action])

    def _pick(self, possible: list[int], location: int) -> int:
        return possible[0]

    def observe(self, steps: Steps) -> None:
        """Learn nothing."""

    def interrupt(self, run: int) -> None:
        self.queue, self.job = [], None

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        policy, starting = self.policy(), np.array([True])
        rows = range(obs.shape[1])
        return np.array(
            [[policy(obs[:, i], None if allowed is None else allowed[:, i], starting)[0] for i in rows]]
        )

    def policy(self) -> Follower:
        twin = type(self)(self.setup, self.settings)

        def act(obs: Array, allowed: Array | None, starting: Array) -> Array:
            if starting[0]:
                twin.interrupt(0)
            return twin.act(obs, allowed)

        return act


class NearbyFirst(FirstComeFirstServed):
    """First come, first served, but for saving trips: it supplies on the way past the warehouse, and
    collects from the machine that it has just supplied."""

    def _pick(self, possible: list[int], location: int) -> int:
        if location in agv.DROP_OFFS:
            nearby = [job for job in possible if job == agv.PARTS + agv.DROP_OFFS.index(location)]
        else:
            nearby = [job for job in possible if job < agv.PARTS and location in (agv.DOCK, agv.WAREHOUSE)]
        return (nearby or possible)[0]


def _waiting(job: int, state: list[int]) -> int:
    collects, part = divmod(job, agv.PARTS)
    return state[(agv.PICK_UP if collects else agv.IN_STOCK) + part]


def _is_possible(job: int, state: list[int]) -> bool:
    collects, part = divmod(job, agv.PARTS)
    return (agv.can_collect if collects else agv.can_supply)(state, part)


def _next_action(job: int, state: list[int]) -> int:
    collects, part = divmod(job, agv.PARTS)
    location, empty = state[0], state[1] == agv.EMPTY
    if collects:
        target, action = (agv.PICK_UPS[part], agv.PICK + part) if empty else (agv.DOCK, agv.UNLOAD)
    else:
        target, action = (agv.WAREHOUSE, agv.LOAD + part) if empty else (agv.DROP_OFFS[part], agv.PUT + part)
    if location == target:
        return action
    if location != agv.JUNCTION:
        return agv.FORWARD
    return agv.TURNS[part] if target not in (agv.WAREHOUSE, agv.DOCK) else agv.LEFT
