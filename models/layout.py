"""Observations as tensors in their own structure, and as the flat inputs that Q-functions take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The structure of an observation: one array, or a tuple or dictionary of layouts.

    Attributes:
        shape: The array's shape.
        categories: For a categorical array, the range of each entry. It is encoded one-hot.
        parts: The members of a tuple or dictionary.
        keys: A dictionary's keys, in the order of `parts`.
    """

    shape: tuple[int, ...] = ()
    categories: tuple[range, ...] = ()
    parts: tuple["Layout", ...] = ()
    keys: tuple[str, ...] = ()

    @property
    def inputs(self) -> int:
        """The length of an encoded observation."""
        if self.parts:
            return sum(part.inputs for part in self.parts)
        return sum(map(len, self.categories)) or math.prod(self.shape)

    def encode(self, obs: Any) -> Tensor:
        """Flatten structured observations with any leading axes to float32 ``(..., inputs)``."""
        if self.parts:
            keys = self.keys or range(len(self.parts))
            return torch.cat([part.encode(obs[key]) for key, part in zip(keys, self.parts, strict=True)], -1)
        flat = obs.flatten(-len(self.shape)) if self.shape else obs.unsqueeze(-1)
        if self.categories:
            counts = [(flat[..., entry].long() - x.start, len(x)) for entry, x in enumerate(self.categories)]
            flat = torch.cat([torch.nn.functional.one_hot(*count) for count in counts], -1)
        return flat.float()

    def decode(self, inputs: Tensor) -> Any:
        """Rebuild structured observations from ``(n, inputs)``. Categories come as integers."""
        if self.parts:
            pieces = inputs.split([part.inputs for part in self.parts], -1)
            values = [part.decode(piece) for part, piece in zip(self.parts, pieces, strict=True)]
            return dict(zip(self.keys, values, strict=True)) if self.keys else tuple(values)
        if self.categories:
            pieces = inputs.split([len(x) for x in self.categories], -1)
            entries = [piece.argmax(-1) + x.start for x, piece in zip(self.categories, pieces, strict=True)]
            inputs = torch.stack(entries, -1)
        return inputs.reshape(-1, *self.shape)

    def spec(self) -> dict[str, Any]:
        """Describe the layout in JSON values."""
        return {
            "shape": list(self.shape),
            "categories": [[x.start, x.stop] for x in self.categories],
            "parts": [part.spec() for part in self.parts],
            "keys": list(self.keys),
        }

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> "Layout":
        """Rebuild a layout from its description."""
        categories = tuple(range(*ends) for ends in spec["categories"])
        parts = tuple(map(Layout.from_spec, spec["parts"]))
        return Layout(tuple(spec["shape"]), categories, parts, tuple(spec["keys"]))
