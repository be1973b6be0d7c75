"""First come, first served on the large AGV task: the rules that a plant would use without learning."""

from typing import Any

import numpy as np

import pyro_vt.envs.agv_track as track
from pyro_vt.core.learner import BatchLearner, Follower, Setup, Steps
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.envs.agv import AGV

JOBS = range(2 * track.PARTS)
"""Supplying each machine, then collecting from each."""


class FirstComeFirstServed(BatchLearner):
    """Does the oldest job that can be done, by the shortest route.

    It sees what the learners see. An assembly joins the queue when it appears in its pick-up buffer. Stock
    counts are hidden, so raw parts are as old as the time for which their type has been in stock.
    """

    parts = ("queue", "job")

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        Spaces.of(AGV()).require_match(setup.spaces, "this task, for a rule that knows only pyro_vt/AGV-v0,")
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
        action = track.IDLE if self.job is None else _next_action(self.job, state)
        if allowed is not None and not allowed[0, action]:
            return allowed.argmax(1)
        if track.PICK <= action < track.UNLOAD:
            self.queue.remove(track.PARTS + action - track.PICK)
        if action > track.RIGHT:  # Whatever was handled, the job is done or its load now names it.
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
        if location in track.DROP_OFFS:
            nearby = [job for job in possible if job == track.PARTS + track.DROP_OFFS.index(location)]
        else:
            nearby = [
                job for job in possible if job < track.PARTS and location in (track.DOCK, track.WAREHOUSE)
            ]
        return (nearby or possible)[0]


def _waiting(job: int, state: list[int]) -> int:
    collects, part = divmod(job, track.PARTS)
    return state[(track.PICK_UP if collects else track.IN_STOCK) + part]


def _is_possible(job: int, state: list[int]) -> bool:
    collects, part = divmod(job, track.PARTS)
    return (track.can_collect if collects else track.can_supply)(state, part)


def _next_action(job: int, state: list[int]) -> int:
    collects, part = divmod(job, track.PARTS)
    location, empty = state[0], state[1] == track.EMPTY
    if collects:
        target, action = (track.PICK_UPS[part], track.PICK + part) if empty else (track.DOCK, track.UNLOAD)
    else:
        target, action = (
            (track.WAREHOUSE, track.LOAD + part) if empty else (track.DROP_OFFS[part], track.PUT + part)
        )
    if location == target:
        return action
    if location != track.JUNCTION:
        return track.FORWARD
    return track.TURNS[part] if target not in (track.WAREHOUSE, track.DOCK) else track.LEFT
