"""A task's spaces, and the checks on what is said to come from them."""

from collections.abc import Mapping
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs
from numpy.typing import ArrayLike, NDArray

from pyro_vt.core import packing
from pyro_vt.core.descriptions import build, describe, without_bounds
from pyro_vt.core.environments import layers

Array = NDArray[Any]

LARGEST = 1e30
"""Learners add numbers up in float32, so a larger one is as bad as an infinite one."""


class Spaces:
    """What an agent must know of a task before it acts. `Spaces.of` reads it from an environment.

    Args:
        observation_space: Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them.
        action_space: Discrete, with any start.

    Attributes:
        size: Length of a packed observation, which is flat and has one entry for each raw number.
        inputs: Length of an encoded observation, in which categories are one-hot.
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
        self._description = describe(observation_space)
        self._low, self._high, self._categorical = packing.entries(observation_space)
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
            raise TypeError(
                f"Expected a Gymnasium environment or vt.Spaces, got {env!r:.80}. "
                "Make the environment first, with gymnasium.make or by calling its class."
            )
        if any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env)):
            raise ValueError(f"{env} resets itself, which joins episodes. Remove the Autoreset wrapper.")
        return cls(env.observation_space, env.action_space)

    @property
    def entries(self) -> tuple[Array, Array, Array]:
        """Each packed entry's least value, greatest value, and whether it is categorical."""
        return self._low, self._high, self._categorical

    @property
    def labels(self) -> list[str]:
        """A name for each packed entry, such as ``stock`` or ``angle[1]`` in a Dict and ``[0]`` in a Box."""
        return packing.labels(self.observation_space)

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
            return packing.pack(self.observation_space, obs)
        except (TypeError, ValueError, KeyError, IndexError) as error:
            paired = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
            cause = "it looks like the pair (obs, info) that reset returns" if paired else error
            raise ValueError(f"The observation does not fit {self.observation_space}: {cause}.") from None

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
        return packing.unpack(self.observation_space, packed)[0]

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
        remedies = []
        if without_bounds(self._description) != without_bounds(other._description):
            remedies.append("Convert the observations with gymnasium.wrappers.TransformObservation.")
        if (self.actions, self.first_action) != (other.actions, other.first_action):
            remedies.append("Renumber the actions with a gymnasium.ActionWrapper.")
        if remedies:
            raise ValueError(f"The spaces of {what} are {other}, but {self} is needed. {' '.join(remedies)}")

    def state_dict(self) -> dict[str, Any]:
        """Describe the spaces, with the order of any Dict's keys."""
        return {"observation": self._description, "action": describe(self.action_space)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild spaces from `state_dict`."""
        return cls(build(state["observation"]), build(state["action"]))

    def __repr__(self) -> str:
        return f"Spaces({self.observation_space}, {self.action_space})"
