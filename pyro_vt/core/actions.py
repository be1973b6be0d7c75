"""Action spaces: checking actions and their limits, and turning a policy's outputs into valid actions.

Learners work on *packed* actions, which have a leading axis for each run or row:

| Space | Packed action | A policy's outputs | What is `allowed` |
|---|---|---|---|
| Discrete | Its position, from zero | A score for each action | A flag for each action |
| MultiDiscrete | A position for each entry | Each entry's scores, end to end | Flags, likewise |
| Box | Its numbers, flattened | The same numbers | Their least and greatest, ``(2, entries)`` |
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs
from numpy.typing import NDArray

Array = NDArray[Any]

NO_ACTION = -1
"""The position chosen where scores are not finite. No environment ever gets it. A Box has NaN instead."""

ROUNDING = 1e-4
"""A Box action may overstep its bounds by this share of their range, as a printed number can."""


class ActionCodec(ABC):
    """Converts between one space's actions and arrays. Every method takes any leading axes.

    Attributes:
        shape: Of one packed action.
        width: The number of a policy's outputs.
        unlimited: The value of ``allowed`` that forbids nothing.
        example: A valid packed action.
    """

    space: gym.Space[Any]
    shape: tuple[int, ...]
    width: int
    unlimited: Array
    example: Array

    @staticmethod
    def of(space: gym.Space[Any]) -> ActionCodec:
        """Return the codec for a space, or refuse the space."""
        if isinstance(space, gs.Discrete):
            return DiscreteCodec(space)
        if isinstance(space, gs.MultiDiscrete):
            return MultiDiscreteCodec(space)
        if isinstance(space, gs.Box):
            return BoxCodec(space)
        raise ValueError(
            f"The action space must be Discrete, MultiDiscrete or a bounded Box, got {space}. "
            "Convert it with gymnasium.wrappers.TransformAction."
        )

    def _numbers(self, actions: Any, leading: tuple[int, ...]) -> Array:
        """Read raw actions as numbers of shape ``(*leading, *shape)``."""
        try:
            values = np.asarray(actions)
            if values.dtype.kind in "biuf":
                return values.reshape((*leading, *self.shape)).astype(float)
        except ValueError, TypeError, RuntimeError:
            pass
        raise self._outside(actions)

    def _outside(self, action: Any) -> ValueError:
        return ValueError(f"The action {action!r:.80} is not in {self.space}.")

    @abstractmethod
    def pack(self, actions: Any, leading: tuple[int, ...] = ()) -> Array:
        """Check one raw action, or an array of them with `leading` axes."""

    @abstractmethod
    def unpack(self, packed: Array) -> Any:
        """Give the environment's own actions. Raise where a learner could not choose."""

    @abstractmethod
    def limits(self, allowed: Any) -> Array:
        """Check what a user or an environment says is allowed."""

    def limit(self, allowed: Any) -> Array | None:
        """Check what is allowed in one step. None allows everything."""
        if allowed is None:
            return None
        if (limits := self.limits(allowed)).size != self.unlimited.size:
            raise ValueError(f"allowed must describe one step, got {allowed!r:.80}.")
        return limits.reshape(self.unlimited.shape)

    def bounds_of(self, space: gym.Space[Any]) -> Any:
        """Say, as ``allowed``, what another task of the family takes, if its bounds are narrower."""
        return None

    @abstractmethod
    def choose(self, outputs: Array, allowed: Array | None) -> Array:
        """Give the allowed actions that a policy's `outputs` like best."""

    @abstractmethod
    def outputs_for(self, actions: Any, leading: tuple[int, ...]) -> Array:
        """Give outputs that `choose` turns into these raw actions, or into the nearest allowed ones."""

    @abstractmethod
    def encode(self, packed: Array) -> Array:
        """Turn actions into float32 inputs for a network, ``(..., width)``: one-hot, or within [-1, 1]."""

    @abstractmethod
    def levels(self, packed: Array) -> Array:
        """Place each entry of some actions in its range, from -1 to 1, ``(..., entries)``."""

    @abstractmethod
    def nearest(self, levels: Array, allowed: Array | None) -> Array:
        """Give the allowed actions that are nearest to any `levels`."""

    @abstractmethod
    def random(self, uniform: Array, allowed: Array | None) -> Array:
        """Turn draws from [0, 1), ``(..., width)``, into uniformly random allowed actions."""


def _not_finite() -> ValueError:
    return ValueError(
        "The action values here are not finite, so no action was chosen. "
        "Scale the observations and rewards down, or lower the step size."
    )


def _best(scores: Array, allowed: Array | None) -> Array:
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
    return np.where(np.isfinite(scores.max(-1)), scores.argmax(-1), NO_ACTION)


class _CategoricalCodec(ActionCodec):
    """What Discrete and MultiDiscrete spaces share.

    Attributes:
        counts: The number of choices in each entry.
        parts: Where each entry's scores lie among the outputs.
    """

    def __init__(self, space: gs.Discrete | gs.MultiDiscrete, counts: Any, shape: tuple[int, ...]) -> None:
        self.space, self.shape = space, shape
        self.counts, self._start = np.reshape(counts, shape), np.reshape(space.start, shape)
        ends = np.cumsum(self.counts).tolist()
        self.parts = [slice(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
        self.width = ends[-1]
        self.unlimited, self.example = np.ones(self.width, bool), np.zeros(shape, int)
        self._entry = np.repeat(np.arange(len(ends)), self.counts)
        self._position = np.concatenate([np.arange(count) for count in self.counts.flat])

    def pack(self, actions: Any, leading: tuple[int, ...] = ()) -> Array:
        positions = self._numbers(actions, leading) - self._start
        if (np.minimum(np.maximum(np.rint(positions), 0), self.counts - 1) != positions).any():
            raise self._outside(actions)
        return np.asarray(positions, int)

    def limits(self, allowed: Any) -> Array:
        if self.shape and isinstance(allowed, tuple | list) and list(map(np.size, allowed)) == [*self.counts]:
            allowed = np.concatenate([np.ravel(part) for part in allowed])  # Gymnasium's form.
        mask = np.asarray(allowed)
        if mask.shape[-1:] != (self.width,) or ((mask != 0) & (mask != 1)).any():
            raise ValueError(f"A mask needs one 0 or 1 for each of {self.width} actions, got {allowed!r}.")
        if not all(mask[..., part].any(-1).all() for part in self.parts):
            raise ValueError("The mask allows no action.")
        return mask.astype(bool)

    def _distances(self, packed: Array) -> Array:
        """Give how far each choice lies from the one made in its entry, ``(..., width)``."""
        return abs((packed if self.shape else packed[..., None])[..., self._entry] - self._position)

    def outputs_for(self, actions: Any, leading: tuple[int, ...]) -> Array:
        return -self._distances(self.pack(actions, leading)).astype(np.float32)

    def encode(self, packed: Array) -> Array:
        return (self._distances(packed) == 0).astype(np.float32)

    def levels(self, packed: Array) -> Array:
        return (2 * (packed if self.shape else packed[..., None]) + 1) / self.counts - 1

    def nearest(self, levels: Array, allowed: Array | None) -> Array:
        positions = ((levels + 1) * self.counts - 1) / 2
        return self.choose(-self._distances(positions if self.shape else positions[..., 0]), allowed)

    def random(self, uniform: Array, allowed: Array | None) -> Array:
        return self.choose(uniform, allowed)


class DiscreteCodec(_CategoricalCodec):
    """One choice among several."""

    def __init__(self, space: gs.Discrete) -> None:
        super().__init__(space, space.n, ())
        self.start = int(space.start)

    def pack(self, actions: Any, leading: tuple[int, ...] = ()) -> Array:
        if (
            not leading
            and isinstance(actions, int | np.integer)
            and 0 <= int(actions) - self.start < self.width
        ):
            return np.array(int(actions) - self.start)  # Ten times quicker than checking an array.
        return super().pack(actions, leading)

    def unpack(self, packed: Array) -> Any:
        if not packed.ndim:
            if (position := int(packed)) == NO_ACTION:
                raise _not_finite()
            return position + self.start
        if NO_ACTION in packed:
            raise _not_finite()
        return packed + self.start

    def choose(self, outputs: Array, allowed: Array | None) -> Array:
        return _best(outputs, allowed)


class MultiDiscreteCodec(_CategoricalCodec):
    """Several choices at once."""

    def __init__(self, space: gs.MultiDiscrete) -> None:
        super().__init__(space, space.nvec, (space.nvec.size,))

    def unpack(self, packed: Array) -> Any:
        if NO_ACTION in packed:
            raise _not_finite()
        return (packed + self._start).astype(self.space.dtype).reshape(packed.shape[:-1] + self.space.shape)  # type: ignore[operator]

    def choose(self, outputs: Array, allowed: Array | None) -> Array:
        each = [_best(outputs[..., x], None if allowed is None else allowed[..., x]) for x in self.parts]
        return np.stack(each, -1)


class BoxCodec(ActionCodec):
    """Numbers between bounds."""

    space: gs.Box

    def __init__(self, space: gs.Box) -> None:
        self.space, self.width = space, math.prod(space.shape)
        self.shape = (self.width,)
        self.unlimited = np.stack([space.low.ravel(), space.high.ravel()]).astype(float)
        if not space.is_bounded() or abs(self.unlimited).max() > 1e30:
            raise ValueError(
                f"A Box of actions needs finite bounds, got {space}. Set env.action_space to a Box with "
                "the range that the actuators really have."
            )
        self.low, self.high = self.unlimited
        self.centre, self.reach = (self.high + self.low) / 2, (self.high - self.low) / 2
        self._unit = np.where(self.reach > 0, self.reach, 1)
        self._whole = np.dtype(space.dtype).kind != "f"
        self.example = self.choose(self.centre, None)

    def pack(self, actions: Any, leading: tuple[int, ...] = ()) -> Array:
        values = self._numbers(actions, leading)
        if not (abs(values - self.centre) <= self.reach * (1 + 2 * ROUNDING)).all():
            raise self._outside(actions)
        return self.choose(values, None)

    def unpack(self, packed: Array) -> Any:
        if np.isnan(packed).any():
            raise _not_finite()
        return packed.astype(self.space.dtype).reshape(packed.shape[:-1] + self.space.shape)

    def limits(self, allowed: Any) -> Array:
        try:
            low, high, _ = np.broadcast_arrays(*(np.asarray(x, float) for x in allowed), self.space.low)
            ends = [x.reshape(*x.shape[: x.ndim - len(self.space.shape)], self.width) for x in (low, high)]
        except TypeError, ValueError:
            raise ValueError(
                f"Limits on {self.space} are a pair (low, high) of numbers or arrays, got {allowed!r:.80}."
            ) from None
        low, high = np.maximum(ends[0], self.low), np.minimum(ends[1], self.high)
        inner = self._inward(low, 1), self._inward(high, -1)
        if not (inner[0] <= inner[1] if self._whole else low <= high).all():
            raise ValueError(f"The limits {allowed!r:.80} allow no action in {self.space}.")
        return np.stack([np.where(inner[0] <= inner[1], x, self._rounded(low)) for x in inner], -2)

    def bounds_of(self, space: gym.Space[Any]) -> Any:
        assert isinstance(space, gs.Box)
        narrower = (space.low > self.space.low).any() or (space.high < self.space.high).any()
        return (space.low, space.high) if narrower else None

    def _rounded(self, values: Array) -> Array:
        return np.rint(values) if self._whole else values.astype(self.space.dtype).astype(float)

    def _inward(self, limit: Array, side: int) -> Array:
        """Round a limit to the space's type, toward `side`, so that rounding cannot break it."""
        if self._whole:
            return side * np.ceil(side * limit)
        near = limit.astype(self.space.dtype)
        return np.where(side * (near - limit) < 0, np.nextafter(near, near + side * np.inf), near).astype(
            float
        )

    def choose(self, outputs: Array, allowed: Array | None) -> Array:
        ends = self.unlimited if allowed is None else allowed
        return self._rounded(np.minimum(np.maximum(outputs, ends[..., 0, :]), ends[..., 1, :]))

    def outputs_for(self, actions: Any, leading: tuple[int, ...]) -> Array:
        if np.isnan(values := self._numbers(actions, leading)).any():
            raise self._outside(actions)
        return values

    def encode(self, packed: Array) -> Array:
        return self.levels(packed).astype(np.float32)

    def levels(self, packed: Array) -> Array:
        return (packed - self.centre) / self._unit

    def nearest(self, levels: Array, allowed: Array | None) -> Array:
        return self.choose(self.centre + self.reach * levels, allowed)

    def random(self, uniform: Array, allowed: Array | None) -> Array:
        ends, extra = self.unlimited if allowed is None else allowed, 0.5 * self._whole
        low, high = ends[..., 0, :] - extra, ends[..., 1, :] + extra
        return self.choose(low + uniform * (high - low), allowed)
