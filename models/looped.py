"""Architectures that are written for one weight vector."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from .qfunctions import QFunction


class Looped(QFunction):
    """Base of the Q-functions that take runs and weight draws one after another."""

    @abstractmethod
    def _single(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``(size,)`` and ``(n, inputs)`` to values ``(n, actions)`` and features ``(n, width)``."""

    def _arrays(self, weights: Tensor) -> list[Tensor]:
        pieces = weights.split(self._lengths)
        return [piece.view(shape) for piece, shape in zip(pieces, self.blocks.values(), strict=True)]

    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        return self.forward(weights, obs)[0]

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        leading = weights.shape[:-1]
        if not leading:
            return self._single(weights, obs)
        count, rows = math.prod(leading), obs.shape[-2:]
        pairs = zip(
            weights.reshape(count, self.size), obs.expand(*leading, *rows).reshape(count, *rows), strict=True
        )
        values, features = map(torch.stack, zip(*(self._single(*pair) for pair in pairs), strict=True))
        return values.unflatten(0, leading), features.unflatten(0, leading)
