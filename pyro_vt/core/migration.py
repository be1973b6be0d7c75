"""Bringing the contents of older files up to the present format. Each step maps one state to another."""

import zlib
from typing import Any

import numpy as np

from pyro_vt.core.spaces import Array, Spaces

FORMAT_VERSION = 2
State = dict[str, Any]

_BANDIT_RULE = ("arm", "settled", "trials", "returns", "current", "moments")
_FEATURES = ("centre", "frequencies", "phases", "network_weights")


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
            _architecture_from_1(member["q"])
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
    if "as_they_are" in (settings := state["settings"]):
        del settings["groups"], settings["returns_evidence"]
        settings.update({} if settings.pop("as_they_are") else {"head_start": -10.0})
    if state["environment"] is not None:
        state["environment"].update(attributes={}, undated={})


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
            kept = {"replay": learner["replay"]} | _fvt_from_1(learner)
            learner.clear()
            learner.update(kept)


def _fvt_from_1(learner: State) -> State:
    """Keep each run's trials and its deployed policy. The rest is learned again from the replay."""
    chooser, guide, basis = learner["chooser"], learner["guide"], learner["basis"]
    selectors, snapshots, count = [], [], max(chooser["count"], 1)
    for run, record in enumerate(chooser["parts"][2:]):
        trust = chooser["trusts"][run, guide["log_shares"][run].argmax()]
        sources, corrected = len(trust) - 2, bool(trust[-1])
        tried, surplus = np.split(record["rows"][:, :-3], [len(trust)], 1)
        (weight, stalled, step), kind = record["rows"][:, -3:].T, tried[:, -1].astype(int)
        change = np.minimum(surplus[:, :sources], np.where(stalled, -chooser["stake"][run], np.inf)[:, None])
        trials = {
            "policies": [
                tried[:, :-1],
                kind,
                np.where(kind, step, 1).astype(int),
                kind < 0,
                step.astype(int),
            ],
            "trials": [np.zeros_like(weight), change, np.ones_like(weight), weight, weight > 0],
            "counts": [record["total"], float(weight @ kind)],
        }
        deployed = [trust[:-1], int(corrected), count if corrected else 1, corrected, count]
        selectors.append({"deployed": [np.array([x]) for x in deployed], "record": trials})
        correction = guide["loc"][run] - np.tensordot(trust, guide["base_fits"][run], 1)
        own = {x: None if basis[x] is None else basis[x][run, None] for x in _FEATURES} | _unscaled(sources)
        own |= {"projection": basis["projection"], "weights": np.append(trust, correction).astype(np.float32)}
        snapshots.append([own if corrected else {}, {}])
    return {"selectors": selectors, "snapshots": snapshots, "copy": None}


def _unscaled(sources: int) -> State:
    """Give the parts that a corrected Q-function of version 1 lacks, at the values that change nothing."""
    ones = np.ones((1, 1, sources, 1), np.float32)
    return {"scale": ones, "offset": 0 * ones, "length": ones[:, :, 0]}


def _architecture_from_1(spec: State) -> None:
    for inner in spec.get("members", ()):
        _architecture_from_1(inner)
    if spec["kind"] == "Corrected":
        _architecture_from_1(spec["sources"])
        spec.update(_unscaled(len(spec["sources"]["members"])))


def _replay_from_1(replay: State) -> State:
    """Unroll the ring, whose rows are obs, next_obs, action, reward, continues, duration and any mask."""
    total: int = replay["total"]
    rows: Array = replay["rows"][:, :total]
    return replay | {"rows": np.roll(rows, -(total % max(rows.shape[1], 1)), axis=1), "logged": 0}
