"""The convolutional network of DQN (Mnih et al., 2015), over observations that hold images."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .features import Features
from .qfunctions import MLP, Looped

CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
"""Channels, kernel size and stride of each layer."""


@dataclass(frozen=True)
class Image:
    """One image among the inputs.

    Attributes:
        start: Where it begins in an encoded observation.
        channels: Its depth.
        height: Its rows.
        width: Its columns.
        channels_last: Whether it is laid out as ``(height, width, channels)``.
        divisor: What its pixels are divided by.
        features: How many features stand for it.
        frames: With `channels_last`, the length of a leading axis of frames that share its channels.
    """

    start: int
    channels: int
    height: int
    width: int
    channels_last: bool
    divisor: float
    features: int
    frames: int = 1

    @property
    def stop(self) -> int:
        """Where it ends in an encoded observation."""
        return self.start + self.channels * self.height * self.width

    def layers(self) -> list[tuple[int, ...]]:
        """List the shapes of the kernels, then of the dense layer's matrix."""
        shapes: list[tuple[int, ...]] = []
        depth, height, width = self.channels, self.height, self.width
        for channels, kernel, stride in CONVOLUTIONS:
            shapes.append((channels, depth, kernel, kernel))
            depth, height, width = channels, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        return [*shapes, (self.features, depth * height * width)]

    def pixels(self, obs: Tensor) -> Tensor:
        """Cut ``(n, channels, height, width)`` out of ``(n, inputs)``."""
        flat = obs[:, self.start : self.stop] / self.divisor
        if self.channels_last:
            frames = flat.unflatten(1, (self.frames, self.height, self.width, self.channels // self.frames))
            return frames.movedim(-1, 2).flatten(1, 2)
        return flat.unflatten(1, (self.channels, self.height, self.width))


@dataclass(frozen=True)
class ConvNet(Looped):
    """Replaces each image by its features, leaves the other inputs in place, and applies `head`.

    Any `scaling` comes before all that.
    """

    images: tuple[Image, ...]
    head: MLP
    scaling: Features | None = None

    @property
    def actions(self) -> int:  # type: ignore[override]
        return self.head.actions

    @cached_property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        blocks: dict[str, tuple[int, ...]] = {}
        for number, image in enumerate(self.images):
            for layer, shape in enumerate(image.layers()):
                name = f"image{number}_layer{layer}"
                blocks |= {f"{name}_weight": shape, f"{name}_bias": shape[:1]}
        return blocks | self.head.blocks

    def _single(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        arrays, pieces, done = iter(self._arrays(weights)), [], 0
        obs = obs if self.scaling is None else self.scaling(obs)
        for image in self.images:
            x = image.pixels(obs)
            for _, _, stride in CONVOLUTIONS:
                x = functional.conv2d(x, next(arrays), next(arrays), stride).relu()
            x = functional.linear(x.flatten(1), next(arrays), next(arrays)).relu()
            pieces += [obs[:, done : image.start], x]
            done = image.stop
        return self.head.forward(weights[-self.head.size :], torch.cat([*pieces, obs[:, done:]], -1))

    def spec(self) -> dict[str, Any]:
        images = [
            {k: x for k, x in asdict(image).items() if (k, x) != ("frames", 1)} for image in self.images
        ]
        spec = {"kind": "ConvNet", "images": images, "head": self.head.spec()}
        return spec if self.scaling is None else spec | {"scaling": self.scaling.spec()}

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> ConvNet:
        """Rebuild an architecture from its description."""
        scaling = Features.from_spec(spec["scaling"]) if "scaling" in spec else None
        return ConvNet(tuple(Image(**x) for x in spec["images"]), MLP.from_spec(spec["head"]), scaling)
