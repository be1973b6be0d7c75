"""Sparse inference for a Gaussian process: regression on its values at some inducing points."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from pyro_vt.core.spaces import Array
from pyro_vt.models import Kernel

POINTS = 128
"""The most inducing points."""
WAVES = 16
"""Cosines that stand for the prior in each draw."""
JITTER = 1e-7
"""Added to the inducing points' correlation with themselves."""


class Functions(NamedTuple):
    """Draws from a sparse Gaussian process: a linear part, a kernel at each inducing point, and cosines.

    The cosines are the prior's own doubt, and the kernels cancel them near the data (Wilson et al., 2020).

    Attributes:
        centre: Is first taken from the inputs.
        spread: Then divides them.
        distances: Maps a 1, the inputs and their squares to each kernel's reciprocal. It needs float64.
        frequencies: Maps the inputs to each cosine's angle.
        linear: Maps the 1 and the inputs to the outputs, ``(draws, 1 + inputs, outputs)``.
        heights: Of the kernels, ``(draws, outputs, points, 1)``.
        phases: Of the cosines, ``(draws, outputs, 1, waves)``.
        ripples: Their heights, ``(draws, outputs, waves, 1)``.
    """

    centre: Array
    spread: Array
    distances: Array
    frequencies: Array
    linear: Array
    heights: Array
    phases: Array
    ripples: Array

    def take(self, draws: Any) -> Functions:
        """Select some draws."""
        return Functions(*self[:4], *(x[draws] for x in self[4:]))

    def part(self, outputs: slice, inputs: int) -> Functions:
        """Select some outputs, which depend only on the first so many inputs."""
        rows = np.r_[: 1 + inputs, len(self.centre) + 1 : len(self.centre) + 1 + inputs]
        return Functions(
            self.centre[:inputs],
            self.spread[:inputs],
            self.distances[outputs].take(rows, 1),
            self.frequencies[outputs, :inputs].copy(),
            self.linear[:, : 1 + inputs, outputs].copy(),
            *(x[:, outputs].copy() for x in self[5:]),
        )

    def __call__(self, inputs: Array) -> Array:
        """Map ``(draws, n, inputs)`` to ``(draws, n, outputs)``."""
        size = len(self.centre)
        powers = np.ones((*inputs.shape[:2], 1 + 2 * size))
        inputs = np.divide(inputs - self.centre, self.spread, out=powers[..., 1 : 1 + size])
        np.square(inputs, out=powers[..., 1 + size :])
        kernels, angles = powers[:, None] @ self.distances, np.float32(inputs[:, None]) @ self.frequencies
        angles += self.phases
        curved = (
            np.reciprocal(kernels, out=kernels) @ self.heights + np.cos(angles, out=angles) @ self.ripples
        )
        return powers[..., : 1 + size] @ self.linear + curved[..., 0].swapaxes(1, 2)


def spread_out(inputs: Array, count: int = POINTS) -> Array:
    """Choose rows that each lie as far as they can from those before, beginning with the last."""
    distances, rows = cdist(inputs, inputs, "sqeuclidean"), [len(inputs) - 1]
    nearest = distances[-1].copy()
    while len(rows) < count and nearest.max() > 0:
        rows.append(int(nearest.argmax()))
        np.minimum(nearest, distances[rows[-1]], out=nearest)
    return np.array(rows)


class Inducing:
    """Features of some functions whose weights are standard normal under the `kernel`."""

    def __init__(self, kernel: Kernel, points: Tensor) -> None:
        self.kernel, self.points = kernel, points
        own = kernel.curved(points, points) + JITTER * kernel.amplitude.square() * torch.eye(len(points))
        self._whiten = torch.linalg.solve_triangular(
            torch.linalg.cholesky(own), torch.eye(len(points), dtype=own.dtype), upper=False
        ).mT
        self.size = 1 + points.shape[1] + len(points)

    def features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Give the features ``(outputs, n, size)``, and the prior variance that they leave out."""
        curved = self.kernel.curved(inputs, self.points) @ self._whiten
        left = self.kernel.amplitude[..., 0].square() - curved.square().sum(-1)
        return torch.cat([self.kernel.linear(inputs), curved], -1), left.clamp_min(0)

    def functions(self, weights: Tensor, inputs: Array, outputs: Array, doubt: Any = None) -> Functions:
        """Turn `weights` ``(outputs, size, draws)`` into functions.

        Args:
            weights: Draws from their posterior.
            inputs: The centre and the spread by which the inputs were standardised.
            outputs: Likewise.
            doubt: A generator from which to draw what the features leave out, in opposed pairs after a
                first draw without any.
        """
        (rate, slope, amplitude), points = self.kernel, self.points
        (count, _, draws), size = weights.shape, points.shape[1]
        linear, heights = weights.split([1 + size, len(points)], 1)
        linear = linear * torch.nn.functional.pad(slope, (1, 0), value=1.0).mT
        waves, turns = np.zeros((size, 0)), np.zeros((2, count, 0, draws))
        if doubt is not None:  # This kernel is a mixture of Gaussian ones, with exponential precisions.
            waves = doubt.standard_normal((size, WAVES)) * doubt.exponential(size=WAVES) ** 0.5
            turns = opposed(doubt, (2, count, WAVES), draws) / WAVES**0.5
        frequencies, (cosines, sines) = torch.from_numpy(waves) * rate.mT, torch.from_numpy(turns) * amplitude
        angles = points @ frequencies
        heights = heights - self._whiten.mT @ (angles.cos() @ cosines + angles.sin() @ sines)
        heights, precision = self._whiten @ heights * amplitude.square(), rate.mT.square()
        constant = 1 + precision.mT @ points.T.square() / 2
        distances = torch.cat(
            [constant, -precision * points.T, (precision / 2).expand(-1, -1, len(points))], 1
        )
        scale = torch.from_numpy(outputs[1]).view(-1, 1, 1)
        linear = linear * scale
        linear[:, 0] += torch.from_numpy(outputs[0]).view(-1, 1)
        parts = (
            *inputs,
            distances,
            frequencies.float(),
            linear.permute(2, 1, 0),
            (heights * scale).permute(2, 0, 1).unsqueeze(-1),
            -sines.atan2(cosines).permute(2, 0, 1).unsqueeze(2).float(),
            (sines.hypot(cosines) * scale).permute(2, 0, 1).unsqueeze(-1).float(),
        )
        return Functions._make(np.ascontiguousarray(x) for x in parts)


def opposed(rng: np.random.Generator, shape: tuple[int, ...], draws: int) -> Array:
    """Draw standard normal noise along a last axis: first none, and then pairs of opposite sign."""
    pairs = rng.standard_normal((*shape, draws // 2, 1)) * [1, -1]
    return np.insert(pairs.reshape(*shape, -1), 0, 0, -1)
