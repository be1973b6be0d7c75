"""Observations of any structure as flat vectors, and back.

A *packed* observation is a fresh float64 vector with one entry per number in the raw observation.
A categorical value takes one entry there; `Spaces.encode` widens it to one-hot for networks.
"""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs
from numpy.typing import NDArray


def parts_of(space: gym.Space[Any]) -> dict[Any, gym.Space[Any]]:
    """Return the members of a Tuple or Dict by position or key. Other spaces have none."""
    if isinstance(space, gs.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, gs.Dict) else {}


def entries(space: gym.Space[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return each packed entry's least value, greatest value, and whether it is categorical."""
    if parts := parts_of(space):
        low, high, categorical = map(np.concatenate, zip(*map(entries, parts.values()), strict=True))
        return low, high, categorical
    if isinstance(space, gs.Discrete | gs.MultiDiscrete):
        first = np.ravel(space.start).astype(float)
        count = np.ravel(space.n if isinstance(space, gs.Discrete) else space.nvec)
        return first, first + count - 1, np.ones(first.size, bool)
    box = gs.flatten_space(space)
    assert isinstance(box, gs.Box)
    return box.low.astype(float), box.high.astype(float), np.zeros(box.shape, bool)


def labels(space: gym.Space[Any], name: str = "") -> list[str]:
    """Name each packed entry by the keys and positions that lead to it, such as ``arm.angle[1]``."""
    if parts := parts_of(space):
        return [label for key, part in parts.items() for label in labels(part, _inner(name, key))]
    size = math.prod(space.shape or ())
    return [name] if name and size == 1 else [_inner(name, index) for index in range(size)]


def _inner(name: str, key: Any) -> str:
    return f"{name}[{key}]" if isinstance(key, int) else f"{name}.{key}".removeprefix(".")


def pack(space: gym.Space[Any], obs: Any, name: str = "") -> NDArray[Any]:
    """Flatten observations with any leading axes to ``(..., size)``. Errors call them `name`."""
    shape = space.shape
    if shape is None:
        parts = parts_of(space)
        if isinstance(space, gs.Dict) and not (isinstance(obs, Mapping) and obs.keys() == parts.keys()):
            found = list(obs) if isinstance(obs, Mapping) else type(obs).__name__
            raise ValueError(f"{name or 'it'} must be a dictionary with the keys {list(parts)}, got {found}")
        if len(obs) != len(parts):
            raise ValueError(f"{name or 'it'} must have {len(parts)} parts, got {len(obs)}")
        return np.concatenate([pack(part, obs[key], _inner(name, key)) for key, part in parts.items()], -1)
    values = np.array(obs, dtype=float)
    leading = values.ndim - len(shape)
    if leading < 0 or values.shape[leading:] != shape:
        raise ValueError(f"{name or 'it'} must have shape {shape}, got {values.shape}")
    return values if len(shape) == 1 else values.reshape(*values.shape[:leading], math.prod(shape))


def unpack(space: gym.Space[Any], packed: NDArray[Any]) -> tuple[Any, NDArray[Any]]:
    """Return the value at the front of `packed`, and the rest."""
    if space.shape is None:
        values = {}
        for key, part in parts_of(space).items():
            values[key], packed = unpack(part, packed)
        return tuple(values.values()) if isinstance(space, gs.Tuple) else values, packed
    if isinstance(space, gs.Discrete):
        return int(packed[0]), packed[1:]
    size = math.prod(space.shape)
    return packed[:size].astype(space.dtype).reshape(space.shape), packed[size:]
