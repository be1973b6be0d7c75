"""Bringing the contents of older files up to the present format. Each step maps one state to another."""

import zlib
from typing import Any

import numpy as np

from pyro_vt.core.spaces import Array, Spaces

FORMAT_VERSION = 2
State = dict[str, Any]

_BANDIT_RULE = ("arm", "settled", "trials", "returns", "current", "moments")


def upgraded(state: State, kind: str, version: int) -> State:
    """Return a file's state as the present version would have written it."""
    if version == 1 and kind in ("agent", "hierarchical agent", "chunk checkpoint"):
        _loop_from_1(state["loop"])
    if version == 1 and kind in ("chunk", "chunk checkpoint"):
        state.update(cuts={}, windows={})
    if version == 1 and kind == "chunk checkpoint":
        state.update(evaluated=state["loop"]["history"]["steps"], endless=[], earned=0.0)
    if version == 1 and kind in ("agent", "hierarchical agent"):
        _agent_from_1(state)
    if version == 1 and kind == "hierarchical agent" and state["sources"]:
        state["sources"]["deviations"] = None
    if version == 1 and kind in ("sources", "agent") and (sources := state.get("sources", state)):
        for member in sources["members"]:
            member.update(policy=None, critic=None, value=None, gamma=None)
    return state


def _agent_from_1(state: State) -> None:
    """Version 1 kept no record of experience, so its steps get checksums that only this file has."""
    loop, spaces = state["loop"], Spaces.from_state(state["spaces"])
    history = loop["history"]
    mark = zlib.crc32(history["episodes"].tobytes() + repr((state["seed"], history["open"])).encode())
    replay, logs = loop["learner"].get("replay"), []
    if replay is not None and replay["total"] > history["steps"]:
        replay["logged"] = replay["total"] - history["steps"]
        size, rows = spaces.size, replay["rows"][0]
        obs, next_obs, outcome, continues, _ = np.split(rows, [size, 2 * size, 2 * size + 2, 2 * size + 3], 1)
        fields = np.hstack([obs, outcome, 1 - continues, next_obs * continues]) + np.float32(0)
        logs.append(np.array(list(map(zlib.crc32, fields)), np.uint32))
    state["experience"] = {"lived": np.full(history["steps"], mark, np.uint32), "logs": logs}
    if "bandwidth" in state["settings"]:
        state["settings"]["model"] = None
    if state["environment"] is not None:
        state["environment"]["attributes"] = {}


def _loop_from_1(loop: State) -> None:
    old = loop.pop("world")
    loop["environments"] = old | {"allowed": old["masks"], "positions": [], "statistics": []}
    for learner in loop["learner"].get("runs", [loop["learner"]]):
        if "replay" in learner:
            learner["replay"] = _replay_from_1(learner["replay"])
        for call in learner.get("calls", []):
            call["latest"] = []
        if "bank" in learner:
            learner["rule"] = {name: learner[name] for name in _BANDIT_RULE}
        if "window" in learner:
            total, held = learner["window"]["counts"][0], learner["window"]["rows"].shape[1]
            in_replay = np.arange(-min(total, held), 0) + learner["replay"]["rows"].shape[1]
            learner["window"]["in_replay"] = np.roll(in_replay, total % held)


def _replay_from_1(replay: State) -> State:
    """Unroll the ring, whose rows are obs, next_obs, action, reward, continues, duration and any mask."""
    total: int = replay["total"]
    rows: Array = replay["rows"][:, :total]
    return replay | {"rows": np.roll(rows, -(total % max(rows.shape[1], 1)), axis=1), "logged": 0}
