"""Gymnasium spaces as arrays and JSON values, to store and to compare."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium import spaces as gs


def describe(space: gym.Space[Any]) -> dict[str, Any]:
    """Describe a space, or refuse one of a kind that no learner can take."""
    match space:
        case gs.Box():
            bounds = {"low": space.low, "high": space.high}
            return {"kind": "Box", "shape": list(space.shape), "bounds": bounds}
        case gs.Discrete():
            return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
        case gs.MultiDiscrete():
            return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case gs.MultiBinary():
            return {"kind": "MultiBinary", "shape": list(space.shape)}
        case gs.Tuple():
            return {"kind": "Tuple", "parts": [describe(part) for part in space.spaces]}
        case gs.Dict():
            return {"kind": "Dict", "keys": list(space), "parts": list(map(describe, space.values()))}
    raise ValueError(
        "Observations must be Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them, "
        f"got {space}. Convert them with gymnasium.wrappers.TransformObservation."
    )


def without_bounds(description: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the bounds, in which tasks of one family may differ."""
    return {
        **description,
        "bounds": None,
        "parts": [without_bounds(part) for part in description.get("parts", [])],
    }


def build(description: Mapping[str, Any]) -> gym.Space[Any]:
    """Make the space that `describe` described."""
    parts = [build(part) for part in description.get("parts", [])]
    match description["kind"]:
        case "Box":
            low, high = description["bounds"]["low"], description["bounds"]["high"]
            return gs.Box(low, high, dtype=low.dtype)
        case "Discrete":
            return gs.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            return gs.MultiDiscrete(description["nvec"], start=description["start"])
        case "MultiBinary":
            return gs.MultiBinary(description["shape"])
        case "Tuple":
            return gs.Tuple(parts)
    return gs.Dict(list(zip(description["keys"], parts, strict=True)))
