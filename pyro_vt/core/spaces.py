"""A task's spaces, and its observations in the three forms that the package uses.

A *raw* observation is the environment's own. A *packed* one is a fresh float64 vector with an entry for
each raw number. An *encoded* one is a network's float32 input, in which categories are one-hot, exactly as
`gymnasium.spaces.flatten` lays them out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs

from pyro_vt.core.actions import ActionCodec, DiscreteCodec
from pyro_vt.core.actions import Array as Array

LARGEST = 1e30
"""Learners add numbers up in float32, so a larger one is as bad as an infinite one."""


class Spaces:
    """What an agent must know of a task before it acts. `Spaces.of` reads it from an environment.

    Args:
        observation_space: Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them.
        action_space: Discrete, MultiDiscrete or a bounded Box.

    Attributes:
        size: Length of a packed observation, which is flat and has one entry for each raw number.
        inputs: Length of an encoded observation, in which categories are one-hot.
        actions: Number of Discrete actions. For the other spaces, the number of a policy's outputs.
        discrete: Whether the action space is Discrete.
        first_action: The number of the first Discrete action.
        action_codec: Checks and converts actions.
        low: Lower bounds of an encoded observation, shape ``(inputs,)``; may be infinite.
        high: Upper bounds, likewise.
        entries: Each packed entry's least value, greatest value, and whether it is categorical.
        pixels: Whether each packed entry is a byte of an image.
        example: A valid packed observation.
    """

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.action_codec = ActionCodec.of(action_space)
        self.actions = self.action_codec.width
        self.discrete = isinstance(self.action_codec, DiscreteCodec)
        self.first_action: int = getattr(self.action_codec, "start", 0)
        self._description = _describe(observation_space)
        low, high, categorical = self.entries = entries(observation_space)
        self.pixels = np.concatenate(
            [np.full(_size(leaf), _is_image(leaf)) for _, leaf in leaves(observation_space)]
        )
        self._whole, self._bytes = np.flatnonzero(categorical), np.flatnonzero(self.pixels)
        self._first, self._last = low[self._whole], high[self._whole]
        widths = np.where(categorical, high - low + 1, 1).astype(int)
        self._offsets = np.cumsum(widths) - widths
        self.size, self.inputs = len(widths), int(widths.sum())
        self._few_numbers = self.size <= 32 and not self._whole.size and not self._bytes.size
        self.example = np.clip(0, low, high)
        self.low = np.repeat(np.where(categorical, 0, low), widths)
        self.high = np.repeat(np.where(categorical, 1, high), widths)

    @classmethod
    def of(cls, env: gym.Env[Any, Any] | Spaces) -> Spaces:
        """Return an environment's spaces, refusing those that reset themselves."""
        if isinstance(env, Spaces):
            return env
        if isinstance(env, gym.vector.VectorEnv) or hasattr(env, "num_envs"):
            raise ValueError(
                f"{env} is a vector environment (observations {env.observation_space}, actions "
                f"{env.action_space}). Pass one environment from gymnasium.make; vt.run does many runs."
            )
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"Expected a Gymnasium environment or vt.Spaces, got {env!r:.80}. "
                "Make the environment first, with gymnasium.make or by calling its class."
            )
        if any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env)):
            raise ValueError(f"{env} resets itself, which joins episodes. Remove the Autoreset wrapper.")
        return cls(env.observation_space, env.action_space)

    @property
    def labels(self) -> list[str]:
        """A name for each packed entry, such as ``stock`` or ``angle[1]`` in a Dict and ``[0]`` in a Box."""
        return [
            name if name and _size(leaf) == 1 else _inner(name, index)
            for name, leaf in leaves(self.observation_space)
            for index in range(_size(leaf))
        ]

    def pack(self, obs: Any) -> Array:
        """Check and copy one raw observation, giving shape ``(size,)``."""
        packed = self._pack(obs)
        if packed.ndim != 1:
            raise ValueError(f"Expected one observation from {self.observation_space}, got {len(packed)}.")
        if self._few_numbers and math.hypot(*packed.tolist()) <= LARGEST:  # Quicker than NumPy on so few.
            return packed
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
            paired = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
            cause = "it looks like the pair (obs, info) that reset returns" if paired else error
            raise ValueError(f"The observation does not fit {self.observation_space}: {cause}.") from None

    def check(self, packed: Array) -> Array:
        """Return packed observations, or raise if one is not finite or names no category."""
        outside = 0
        if self._whole.size:
            whole = packed.take(self._whole, axis=-1)
            nearest = np.minimum(np.maximum(np.rint(whole), self._first), self._last)
            outside = int(np.count_nonzero(nearest != whole))
        if (outside or self._whole.size < self.size) and packed.size and not abs(packed).max() <= LARGEST:
            raise ValueError(f"The observation is NaN or infinite, or beyond {LARGEST}: {packed}.")
        if outside:
            raise ValueError(f"The observation {packed} is outside {self.observation_space}.")
        if self._bytes.size:
            pixels = packed if self._bytes.size == self.size else packed.take(self._bytes, axis=-1)
            if (pixels.clip(0, 255).astype(np.uint8) != pixels).any():
                raise ValueError(
                    f"An image's pixels are not the bytes that {self.observation_space} declares."
                )
        return packed

    def unpack(self, packed: Array) -> Any:
        """Rebuild raw observations from ``(..., size)``. Their arrays get the leading axes."""
        return _unpack(self.observation_space, packed)[0]

    def unpack_each(self, packed: Array) -> Sequence[Any]:
        """Rebuild ``(n, size)`` as separate raw observations."""
        return self.unpack(packed) if self.observation_space.shape else list(map(self.unpack, packed))

    def encode(self, packed: Array) -> Array:
        """Turn packed observations into float32 network inputs, shape ``(..., inputs)``."""
        if not self._whole.size:
            return packed.astype(np.float32, copy=False)
        low, _, categorical = self.entries
        encoded = np.zeros((*packed.shape[:-1], self.inputs), np.float32)
        columns = self._offsets + np.where(categorical, packed - low, 0).astype(int)
        np.put_along_axis(encoded, columns, np.where(categorical, 1, packed), axis=-1)
        return encoded

    def require_match(self, other: Spaces, what: str) -> None:
        """Raise unless `other`, which belongs to `what`, has this layout. Bounds may differ."""
        ours, theirs = (layout(x.state_dict()) for x in (self, other))
        remedies = {
            "observation": "Convert the observations with gymnasium.wrappers.TransformObservation.",
            "action": "Convert the actions with a gymnasium.ActionWrapper.",
        }
        if needed := [remedy for side, remedy in remedies.items() if ours[side] != theirs[side]]:
            raise ValueError(f"The spaces of {what} are {other}, but {self} is needed. {' '.join(needed)}")

    def state_dict(self) -> dict[str, Any]:
        """Describe the spaces, with the order of any Dict's keys."""
        action = _describe(self.action_space)
        if action["kind"] == "MultiDiscrete":  # It contains no action of a wider type than its own.
            action["bounds"] = {"dtype": str(self.action_space.dtype)}
        return {"observation": self._description, "action": action}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild spaces from `state_dict`."""
        return cls(_build(state["observation"]), _build(state["action"]))

    def __repr__(self) -> str:
        return f"Spaces({self.observation_space}, {self.action_space})"


def layers(env: gym.Env[Any, Any]) -> list[gym.Env[Any, Any]]:
    """List an environment's wrappers from the outside in, then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def parts_of(space: gym.Space[Any]) -> dict[Any, gym.Space[Any]]:
    """Return the members of a Tuple or Dict by position or key. Other spaces have none."""
    if isinstance(space, gs.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, gs.Dict) else {}


def leaves(space: gym.Space[Any], name: str = "") -> Iterator[tuple[str, gym.Space[Any]]]:
    """Yield the arrays that make up an observation, each named by the keys that lead to it."""
    if not parts_of(space):
        yield name, space
    for key, part in parts_of(space).items():
        yield from leaves(part, _inner(name, key))


def _inner(name: str, key: Any) -> str:
    return f"{name}[{key}]" if isinstance(key, int) else f"{name}.{key}".removeprefix(".")


def _size(leaf: gym.Space[Any]) -> int:
    return math.prod(leaf.shape or ())


def _is_image(leaf: gym.Space[Any]) -> bool:
    return isinstance(leaf, gs.Box) and leaf.dtype == np.uint8 and len(leaf.shape) > 1


def entries(space: gym.Space[Any]) -> tuple[Array, Array, Array]:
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


def _pack(space: gym.Space[Any], obs: Any, name: str = "") -> Array:
    """Flatten observations with any leading axes to ``(..., size)``. Errors call them `name`."""
    shape = space.shape
    if shape is None:
        parts = parts_of(space)
        if isinstance(space, gs.Dict) and not (isinstance(obs, Mapping) and obs.keys() == parts.keys()):
            found = list(obs) if isinstance(obs, Mapping) else type(obs).__name__
            raise ValueError(f"{name or 'it'} must be a dictionary with the keys {list(parts)}, got {found}")
        if len(obs) != len(parts):
            raise ValueError(f"{name or 'it'} must have {len(parts)} parts, got {len(obs)}")
        return np.concatenate([_pack(part, obs[key], _inner(name, key)) for key, part in parts.items()], -1)
    values = np.array(obs, dtype=float)
    leading = values.ndim - len(shape)
    if leading < 0 or values.shape[leading:] != shape:
        raise ValueError(f"{name or 'it'} must have shape {shape}, got {values.shape}")
    return values if len(shape) == 1 else values.reshape(*values.shape[:leading], math.prod(shape))


def _unpack(space: gym.Space[Any], packed: Array, start: int = 0) -> tuple[Any, int]:
    """Return the value that begins at entry `start` of `packed`, and where the next one begins."""
    if (shape := space.shape) is None:
        values = {}
        for key, part in parts_of(space).items():
            values[key], start = _unpack(part, packed, start)
        return tuple(values.values()) if isinstance(space, gs.Tuple) else values, start
    stop = start + math.prod(shape)
    value = packed[..., start:stop]
    value = (value if np.dtype(space.dtype).kind == "f" else value.round()).astype(space.dtype)
    if len(shape) != 1:
        value = value.reshape(packed.shape[:-1] + shape)
    return int(value) if not value.ndim and isinstance(space, gs.Discrete) else value, stop


def layout(description: Any) -> Any:
    """Drop the bounds, in which tasks of one family may differ, from `Spaces.state_dict`."""
    if isinstance(description, Mapping):
        return {key: layout(value) for key, value in description.items() if key != "bounds"}
    return list(map(layout, description)) if isinstance(description, list) else description


def _describe(space: gym.Space[Any]) -> dict[str, Any]:
    """Describe a space in arrays and JSON values, or refuse one of a kind that no learner can take."""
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
        "Observations must be Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them, "
        f"got {space}. Convert them with gymnasium.wrappers.TransformObservation."
    )


def _build(description: Mapping[str, Any]) -> gym.Space[Any]:
    parts = [_build(part) for part in description.get("parts", [])]
    match description["kind"]:
        case "Box":
            low, high = description["bounds"]["low"], description["bounds"]["high"]
            return gs.Box(low, high, dtype=low.dtype)
        case "Discrete":
            return gs.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            dtype = description.get("bounds", {}).get("dtype", "int64")
            return gs.MultiDiscrete(description["nvec"], dtype, start=description["start"])
        case "MultiBinary":
            return gs.MultiBinary(description["shape"])
        case "Tuple":
            return gs.Tuple(parts)
    return gs.Dict(list(zip(description["keys"], parts, strict=True)))
