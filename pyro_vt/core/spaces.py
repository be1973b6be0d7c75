"""Observation and action spaces, and the flat form in which learners see observations.

A *packed* observation is a fresh float64 vector with one entry per number in the raw observation.
A categorical value takes one entry there; `Spaces.encode` widens it to one-hot for networks.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

LARGEST = 1e30
"""Learners add numbers up in float32, so a larger one is as bad as an infinite one."""

_SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them"


class Spaces:
    """What an agent must know of a task before it acts.

    Args:
        observation_space: Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them.
        action_space: Discrete, with any start.

    Attributes:
        size: Length of a packed observation.
        inputs: Length of an encoded observation.
        actions: Number of actions.
        low: Lower bounds of an encoded observation, shape ``(inputs,)``; may be infinite.
        high: Upper bounds, likewise.
        example: A valid packed observation.
    """

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        if not isinstance(action_space, gs.Discrete):
            raise ValueError(
                f"The action space must be Discrete, got {action_space}. Wrap the environment in a "
                "gymnasium.ActionWrapper that offers a finite list of actions."
            )
        self.observation_space = observation_space
        self.action_space = action_space
        self.actions = int(action_space.n)
        self.first_action = int(action_space.start)
        self._layout = _describe(observation_space)
        self._low, self._high, self._categorical = _entries(observation_space)
        self._whole = np.flatnonzero(self._categorical)
        self._first, self._last = self._low[self._whole], self._high[self._whole]
        widths = np.where(self._categorical, self._high - self._low + 1, 1).astype(int)
        self._offsets = np.cumsum(widths) - widths
        self.size = len(widths)
        self.inputs = int(widths.sum())
        self.example = np.clip(0, self._low, self._high)
        self.low = np.repeat(np.where(self._categorical, 0, self._low), widths)
        self.high = np.repeat(np.where(self._categorical, 1, self._high), widths)

    @classmethod
    def of(cls, env: "gym.Env[Any, Any] | Spaces") -> "Spaces":
        """Return an environment's spaces, refusing those that reset themselves."""
        if isinstance(env, Spaces):
            return env
        if isinstance(env, gym.vector.VectorEnv) or hasattr(env, "num_envs"):
            raise ValueError(
                f"{env} is a vector environment (observations {env.observation_space}, actions "
                f"{env.action_space}). Pass one environment from gymnasium.make; vt.run does many runs."
            )
        if not isinstance(env, gym.Env):
            raise TypeError(f"Expected a Gymnasium environment or vt.Spaces, got {env!r}.")
        if any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env)):
            raise ValueError(f"{env} resets itself, which joins episodes. Remove the Autoreset wrapper.")
        return cls(env.observation_space, env.action_space)

    @property
    def entries(self) -> tuple[Array, Array, Array]:
        """Each packed entry's least value, greatest value, and whether it is categorical."""
        return self._low, self._high, self._categorical

    def pack(self, obs: Any) -> Array:
        """Check and copy one raw observation, giving shape ``(size,)``."""
        packed = self._pack(obs)
        if packed.ndim != 1:
            raise ValueError(f"Expected one observation from {self.observation_space}, got {len(packed)}.")
        return self.check(packed)

    def pack_many(self, obs: Any) -> Array:
        """Pack observations that have any leading axes, or a list of them, giving ``(..., size)``."""
        if isinstance(obs, list) and obs and isinstance(obs[0], tuple | Mapping):
            return np.stack([self.pack(one) for one in obs])
        return self.check(self._pack(obs))

    def _pack(self, obs: Any) -> Array:
        try:
            return _pack(self.observation_space, obs)
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise ValueError(f"The observation does not fit {self.observation_space}: {error}") from None

    def check(self, packed: Array) -> Array:
        """Return packed observations, or raise if one is not finite or names no category."""
        if packed.size and not abs(packed).max() <= LARGEST:
            raise ValueError(f"The observation is NaN or infinite, or beyond {LARGEST}: {packed}.")
        if self._whole.size:
            whole = packed.take(self._whole, axis=-1)
            if (np.minimum(np.maximum(np.rint(whole), self._first), self._last) != whole).any():
                raise ValueError(f"The observation {packed} is outside {self.observation_space}.")
        return packed

    def unpack(self, packed: Array) -> Any:
        """Rebuild one raw observation."""
        return _unpack(self.observation_space, packed)[0]

    def encode(self, packed: Array) -> Array:
        """Turn packed observations into float32 network inputs, shape ``(..., inputs)``."""
        if not self._whole.size:
            return packed.astype(np.float32, copy=False)
        encoded = np.zeros((*packed.shape[:-1], self.inputs), np.float32)
        columns = self._offsets + np.where(self._categorical, packed - self._low, 0).astype(int)
        np.put_along_axis(encoded, columns, np.where(self._categorical, 1, packed), axis=-1)
        return encoded

    def action_index(self, action: Any) -> int:
        """Return an action's position in the space, counting from zero."""
        value = np.asarray(action)
        numeric = value.size == 1 and value.dtype.kind in "iuf"
        if not numeric or value.item() - self.first_action not in range(self.actions):
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        return int(value.item()) - self.first_action

    def mask(self, allowed: ArrayLike) -> Array:
        """Check masks of allowed actions, shape ``(..., actions)``, and return them as booleans."""
        mask = np.asarray(allowed)
        if mask.shape[-1:] != (self.actions,) or ((mask != 0) & (mask != 1)).any():
            raise ValueError(f"A mask needs one 0 or 1 for each of {self.actions} actions, got {allowed!r}.")
        if not mask.any(-1).all():
            raise ValueError("The mask allows no action.")
        return mask.astype(bool)

    def require_match(self, other: "Spaces", what: str) -> None:
        """Raise unless `other`, which belongs to `what`, has this layout. Bounds may differ."""
        if self.action_space.n != other.action_space.n or self.first_action != other.first_action:
            remedy = "Renumber the actions with a gymnasium.ActionWrapper"
        elif _without_bounds(self._layout) != _without_bounds(other._layout):
            remedy = "Convert the observations with gymnasium.wrappers.TransformObservation"
        else:
            return
        raise ValueError(f"The spaces of {what} are {other}, but {self} is needed. {remedy}.")

    def state_dict(self) -> dict[str, Any]:
        """Describe the spaces, with the order of any Dict's keys."""
        return {"observation": self._layout, "action": _describe(self.action_space)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild spaces from `state_dict`."""
        return cls(_build(state["observation"]), _build(state["action"]))

    def __repr__(self) -> str:
        return f"Spaces({self.observation_space}, {self.action_space})"


def layers(env: gym.Env[Any, Any]) -> list[gym.Env[Any, Any]]:
    """List an environment's wrappers from the outside in, then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _parts(space: gym.Space[Any]) -> dict[Any, gym.Space[Any]] | None:
    if isinstance(space, gs.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, gs.Dict) else None


def _entries(space: gym.Space[Any]) -> tuple[Array, Array, Array]:
    """Return each packed entry's least value, greatest value, and whether it is categorical."""
    if (parts := _parts(space)) is not None:
        low, high, categorical = map(np.concatenate, zip(*map(_entries, parts.values()), strict=True))
        return low, high, categorical
    if isinstance(space, gs.Discrete | gs.MultiDiscrete):
        first = np.ravel(space.start).astype(float)
        count = np.ravel(space.n if isinstance(space, gs.Discrete) else space.nvec)
        return first, first + count - 1, np.ones(first.size, bool)
    box = gs.flatten_space(space)
    assert isinstance(box, gs.Box)
    return box.low.astype(float), box.high.astype(float), np.zeros(box.shape, bool)


def _pack(space: gym.Space[Any], obs: Any) -> Array:
    shape = space.shape
    if shape is None:
        parts = _parts(space) or {}
        if len(obs) != len(parts):
            raise ValueError(f"expected {len(parts)} parts, got {len(obs)}")
        return np.concatenate([_pack(part, obs[key]) for key, part in parts.items()], axis=-1)
    values = np.array(obs, dtype=float)
    leading = values.ndim - len(shape)
    if leading < 0 or values.shape[leading:] != shape:
        raise ValueError(f"its shape is {values.shape}")
    return values if len(shape) == 1 else values.reshape(*values.shape[:leading], math.prod(shape))


def _unpack(space: gym.Space[Any], packed: Array) -> tuple[Any, Array]:
    """Return the value at the front of `packed`, and the rest."""
    if space.shape is None:
        values = {}
        for key, part in (_parts(space) or {}).items():
            values[key], packed = _unpack(part, packed)
        return tuple(values.values()) if isinstance(space, gs.Tuple) else values, packed
    if isinstance(space, gs.Discrete):
        return int(packed[0]), packed[1:]
    size = math.prod(space.shape)
    return packed[:size].astype(space.dtype).reshape(space.shape), packed[size:]


def _describe(space: gym.Space[Any]) -> dict[str, Any]:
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
            return {"kind": "Tuple", "parts": [_describe(part) for part in space.spaces]}
        case gs.Dict():
            return {"kind": "Dict", "keys": list(space), "parts": list(map(_describe, space.values()))}
    raise ValueError(
        f"Observations must be {_SUPPORTED}, got {space}. "
        "Convert them with gymnasium.wrappers.TransformObservation."
    )


def _without_bounds(layout: Mapping[str, Any]) -> dict[str, Any]:
    return {**layout, "bounds": None, "parts": [_without_bounds(part) for part in layout.get("parts", [])]}


def _build(layout: Mapping[str, Any]) -> gym.Space[Any]:
    parts = [_build(part) for part in layout.get("parts", [])]
    match layout["kind"]:
        case "Box":
            low, high = layout["bounds"]["low"], layout["bounds"]["high"]
            return gs.Box(low, high, dtype=low.dtype)
        case "Discrete":
            return gs.Discrete(layout["n"], start=layout["start"])
        case "MultiDiscrete":
            return gs.MultiDiscrete(layout["nvec"], start=layout["start"])
        case "MultiBinary":
            return gs.MultiBinary(layout["shape"])
        case "Tuple":
            return gs.Tuple(parts)
    return gs.Dict(list(zip(layout["keys"], parts, strict=True)))
