"""Fixed maps from observations to the inputs of a Q-function's first layer."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MOST_FEATURES = 1_000_000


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

    def spec(self) -> dict[str, Any]:
        """Describe the map in JSON values, for `from_spec`."""
        return {"kind": type(self).__name__, **asdict(self)}

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> "Features":
        """Rebuild a map from its description."""
        kinds = {kind.__name__: kind for kind in (Features, Standardised, RadialGrid)}
        fields = {key: tuple(x) if isinstance(x, list) else x for key, x in spec.items() if key != "kind"}
        return kinds[spec["kind"]](**fields)


@dataclass(frozen=True)
class Standardised(Features):
    """``(obs - centre) / scale``, clipped to ``[-clip, clip]`` if `clip` is given."""

    centre: tuple[float, ...]
    scale: tuple[float, ...]
    clip: float | None = None

    @cached_property
    def _moments(self) -> Tensor:
        return torch.tensor([self.centre, self.scale], dtype=torch.float64)

    def __call__(self, obs: Tensor) -> Tensor:
        centre, scale = self._moments.to(obs)
        features = (obs - centre) / scale
        return features if self.clip is None else features.clamp(-self.clip, self.clip)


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

    @cached_property
    def _corner_and_spacing(self) -> Tensor:
        low, high = torch.tensor([self.low, self.high], dtype=torch.float64)
        return torch.stack([low, (high - low) / (self.points - 1)])

    def __call__(self, obs: Tensor) -> Tensor:
        # The bumps factorise over axes. Keeping n last lets every operation run along it.
        corner, spacing = self._corner_and_spacing.to(obs)
        position = ((obs - corner) / spacing).mT.contiguous().unsqueeze(-2)
        centres = torch.arange(self.points, dtype=obs.dtype, device=obs.device).unsqueeze(-1)
        bumps = ((position - centres).square() * (-0.5 / self.width**2)).softmax(-2)
        bumps = torch.threshold(bumps, 1e-9, 0.0)  # Their products would be denormal, and slow.
        features, *others = bumps.unbind(-3)
        for axis in others:
            features = (features.unsqueeze(-2) * axis.unsqueeze(-3)).flatten(-3, -2)
        return features.mT
