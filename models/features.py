"""Fixed maps from observations to the inputs of a Q-function's first layer."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MOST_FEATURES = 1_000_000


class Constants:
    """Fixed numbers as tensors, which are made once for each type and device."""

    def __init__(self, *arrays: Any) -> None:
        self._arrays = arrays
        self._made: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}

    def like(self, other: Tensor) -> list[Tensor]:
        """Return them with the type and device of `other`."""
        if (key := (other.dtype, other.device)) not in self._made:
            with torch.inference_mode(False):
                self._made[key] = [torch.tensor(x, dtype=key[0], device=key[1]) for x in self._arrays]
        return self._made[key]


@dataclass(frozen=True)
class Features:
    """The identity on `inputs` numbers, and the base of the other maps."""

    inputs: int

    @property
    def size(self) -> int:
        """The number of features."""
        return self.inputs

    def __call__(self, obs: Tensor) -> Tensor:
        """Map ``(..., n, inputs)`` to ``(..., n, size)``."""
        return obs

    def _numbers(self) -> list[Any]:
        """List the map's constant arrays."""
        return []

    @cached_property
    def _constants(self) -> Constants:
        return Constants(*self._numbers())

    def spec(self) -> dict[str, Any]:
        """Describe the map in JSON values, for `from_spec`."""
        return {"kind": type(self).__name__, **asdict(self)}

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> Features:
        """Rebuild a map from its description."""
        kinds = {kind.__name__: kind for kind in (Features, Standardised, RadialGrid)}
        fields: dict[str, Any] = {
            key: tuple(x) if isinstance(x, list) else x for key, x in spec.items() if key != "kind"
        }
        return kinds[spec["kind"]](**fields)


@dataclass(frozen=True)
class Standardised(Features):
    """``(obs - centre) / scale``, clipped to ``[-clip, clip]`` if one bound, or one for each, is given."""

    centre: tuple[float, ...]
    scale: tuple[float, ...]
    clip: float | tuple[float, ...] | None = None

    def __call__(self, obs: Tensor) -> Tensor:
        centre, scale, *bounds = self._constants.like(obs)
        features = (obs - centre) / scale
        return features.clamp(*bounds) if bounds else features

    def _numbers(self) -> list[Any]:
        if self.clip is None:
            return [self.centre, self.scale]
        bounds = self.clip if isinstance(self.clip, tuple) else (self.clip,)
        return [self.centre, self.scale, [-bound for bound in bounds], bounds]


@dataclass(frozen=True)
class RadialGrid(Features):
    """Gaussian bumps on a regular grid over a box, normalised to sum to one.

    Attributes:
        low: The box's lower corner.
        high: Its upper corner.
        points: Grid points along each axis. The last axis varies fastest among the features.
        width: The bumps' standard deviation, in grid spacings.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    points: int
    width: float = 1 / 3

    def __post_init__(self) -> None:
        if self.size > MOST_FEATURES:
            raise ValueError(f"A grid of {self.points}^{self.inputs} features exceeds {MOST_FEATURES:,}.")

    @property
    def size(self) -> int:
        return self.points**self.inputs

    def _numbers(self) -> list[Any]:
        spacing = [[(high - low) / (self.points - 1)] for low, high in zip(self.low, self.high, strict=True)]
        return [[[low] for low in self.low], spacing, [[point] for point in range(self.points)]]

    def __call__(self, obs: Tensor) -> Tensor:
        # The bumps factorise over axes. Keeping n last lets every operation run along it.
        corner, spacing, centres = self._constants.like(obs)
        position = ((obs.mT.contiguous() - corner) / spacing).unsqueeze(-2)
        bumps = ((position - centres).square() * (-0.5 / self.width**2)).softmax(-2)
        bumps = torch.threshold(bumps, 1e-9, 0.0)  # Their products would be denormal, and slow.
        features, *others = bumps.unbind(-3)
        for axis in others:
            features = (features.unsqueeze(-2) * axis.unsqueeze(-3)).flatten(-3, -2)
        return features.mT
