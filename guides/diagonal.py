"""Independent Gaussians over the weights."""

import pyro.distributions as dist
import torch
from torch import Tensor

from .divergence import Moments
from .gaussian import GaussianGuide


class DiagonalGuide(GaussianGuide):
    """A mean and a scale for each weight. Time and memory are linear in their number."""

    def _setup_covariance(self, factor: Tensor | None) -> None:
        if factor is not None:  # The nearest diagonal Gaussian matches the prior's precision.
            _, singular, directions = torch.linalg.svd(factor.double(), full_matrices=False)
            explained = (directions.square() / (1 + singular.unsqueeze(-1) ** -2)).sum(1)
            self.diagonal.data.copy_((1 - explained).rsqrt())

    def _spread(self, noise: Tensor, fused: bool) -> Tensor:
        return noise * self.diagonal.abs().unsqueeze(1)

    def _moments(self, directions: Tensor | None, fused: bool) -> Moments:
        variance = self.diagonal.square()
        along = None if directions is None else (directions.square() * variance.unsqueeze(1)).sum(-1)
        return Moments(variance, variance.log().sum(-1), along)

    def _gaussians(self, batch_shape: torch.Size) -> dist.Independent:
        scale = self.diagonal.abs() * self.unit
        return dist.Normal(self.loc.view(*batch_shape, -1), scale.view(*batch_shape, -1)).to_event(1)
