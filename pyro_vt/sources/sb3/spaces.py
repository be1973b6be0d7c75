"""An archive's spaces, from the text that Stable-Baselines3 writes beside their pickles."""

import math
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs

from pyro_vt.core.spaces import Array, Spaces

MOST_INPUTS = 10_000_000

_ENTRY = re.compile(r"'([^']*)'[:,] (\w+)\(((?:[^()]|\([^()]*\))*)\)")
_BOX = re.compile(r"([^,]*), ([^,]*), \(([\d, ]*)\), (\w+)")


def read_space(entry: Mapping[str, Any]) -> gym.Space[Any]:
    """Rebuild a space. Bounds that the text abbreviates become as wide as their type allows."""
    match kind := entry[":type:"].rstrip("'>").rpartition(".")[2]:
        case "Box":
            return _box(str(entry["low"]), str(entry["high"]), entry["_shape"], entry["dtype"])
        case "Discrete":
            return gs.Discrete(_counts(str(entry["n"]))[0], start=int(entry.get("start", 0)))
        case "MultiDiscrete":
            return _counted(kind, f"{entry['nvec']} {entry.get('start', '')}")
        case "MultiBinary":
            return _counted(kind, str(entry["n"]))
        case "Dict":
            return gs.Dict([(key, _part(*rest)) for key, *rest in _ENTRY.findall(entry["spaces"])])
    raise ValueError(f"it has a space of the unknown kind {kind}")


def top_parts(spaces: Spaces) -> dict[str, gym.Space[Any]]:
    """Return the observation's parts by key. Any space but a Dict is one part, with an empty key."""
    space = spaces.observation_space
    return dict(space.items()) if isinstance(space, gs.Dict) else {"": space}


def is_image(space: gym.Space[Any]) -> bool:
    """Say whether Stable-Baselines3 takes a space for an image, whose pixels it divides by 255."""
    if not isinstance(space, gs.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _part(kind: str, arguments: str) -> gym.Space[Any]:
    if kind == "Box" and (box := _BOX.fullmatch(arguments)):
        return _box(box[1], box[2], _counts(box[3]), box[4])
    return _counted(kind, arguments.partition("dtype")[0])


def _counted(kind: str, arguments: str) -> gym.Space[Any]:
    if kind == "MultiBinary":
        return gs.MultiBinary(_small(_counts(arguments)))
    counts, starts = re.split(r"\]|,|$", arguments, maxsplit=1)
    if any(_counts(starts)):
        raise ValueError("its observations count from a start other than zero, which it cannot have encoded")
    if kind not in ("Discrete", "MultiDiscrete"):
        raise ValueError(f"it has a space of the unknown kind {kind}")
    return gs.Discrete(_counts(counts)[0]) if kind == "Discrete" else gs.MultiDiscrete(_counts(counts))


def _counts(text: str) -> list[int]:
    counts = [int(number) for number in re.findall(r"\d+", text)]
    _small([sum(counts)])
    return counts


def _small(shape: list[int]) -> list[int]:
    if math.prod(shape) > MOST_INPUTS:
        raise ValueError(f"one of its spaces has more than {MOST_INPUTS:,} entries")
    return shape


def _box(low: str, high: str, shape: list[int], dtype: str) -> gs.Box:
    kind = np.dtype(dtype)
    widest = (np.iinfo(kind).min, np.iinfo(kind).max) if kind.kind in "iu" else (-np.inf, np.inf)
    ends = [
        _bound(text, _small(shape), end).astype(kind) for text, end in zip((low, high), widest, strict=True)
    ]
    return gs.Box(ends[0], ends[1], dtype=kind.type)


def _bound(text: str, shape: list[int], otherwise: float) -> Array:
    words = re.split(r"[\s\[\]]+", text.replace("True", "1").replace("False", "0"))
    numbers = np.array([float(word) for word in words if word not in ("", "...")])
    if numbers.size == math.prod(shape):
        return numbers.reshape(shape)
    return np.full(shape, numbers[0] if (numbers == numbers[0]).all() else otherwise)
