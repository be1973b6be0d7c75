"""Gaussians with a full covariance, as in Tirinzoni et al. (2018)."""

import pyro.distributions as dist
import torch
from torch import Tensor

from .divergence import Moments
from .gaussian import GaussianGuide
from .triangle import Triangle

MOST_BYTES = 8 * 2**30
"""The most memory that one guide's factors may take."""


class CholeskyGuide(GaussianGuide):
    """A mean and a lower-triangular factor. Time and memory are quadratic in the number of weights."""

    def _setup_covariance(self, factor: Tensor | None) -> None:
        count = len(self.loc)
        needed = count * Triangle.entries(self.size) * self.loc.element_size()
        if needed > MOST_BYTES:
            raise ValueError(
                f"The Cholesky guide needs {needed / 2**30:,.1f} GiB for {count} x {self.size:,} "
                f'weights, and its limit is {MOST_BYTES / 2**30:.0f} GiB. Use guide="low-rank" or "diagonal".'
            )
        self.lower = Triangle.zeros(count, self.size, self.loc)
        for index, own in enumerate(() if factor is None else factor.double()):
            covariance = own.mT @ own
            covariance.diagonal().add_(1)
            root = torch.linalg.cholesky(covariance)
            self.diagonal.data[index] = root.diagonal()
            self.lower.assign(index, root)

    def _spread(self, noise: Tensor, fused: bool) -> Tensor:
        below = self.lower.spread(noise) if fused else noise @ self.lower.dense().mT
        return torch.addcmul(below, noise, self.diagonal.abs().unsqueeze(1))

    def _moments(self, directions: Tensor | None, fused: bool) -> Moments:
        if fused:
            squares, product = self.lower.summarise(directions)
        else:
            dense = self.lower.dense()
            squares, product = dense.square().sum(-1), None if directions is None else directions @ dense
        along = None
        if directions is not None and product is not None:
            along = torch.addcmul(product, directions, self.diagonal.abs().unsqueeze(1)).square().sum(-1)
        own = self.diagonal.square()
        return Moments(own + squares, own.log().sum(-1), along)

    def _gaussians(self, batch_shape: torch.Size) -> dist.MultivariateNormal:
        root = (self.lower.dense() + torch.diag_embed(self.diagonal.abs())) * self.unit.unsqueeze(-1)
        root = root.view(*batch_shape, self.size, self.size)
        return dist.MultivariateNormal(self.loc.view(*batch_shape, -1), scale_tril=root, validate_args=False)
