"""Gaussians whose covariance is diagonal plus low rank."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from .diagonal import DiagonalGuide
from .divergence import Moments


class LowRankGuide(DiagonalGuide):
    """A diagonal guide with `rank` directions of shared variation.

    They start along the prior's widest directions, where it has any.

    Args:
        model: A Pyro model with a ``"weights"`` site.
        *args: Arguments to trace it with; optional.
        rank: How many directions.
        **options: As for `GaussianGuide`.
    """

    def __init__(self, model: Callable[..., object], *args: Any, rank: int = 8, **options: Any) -> None:
        if rank < 1:
            raise ValueError(f"rank must be at least 1, got {rank}.")
        self.rank = rank
        super().__init__(model, *args, **options)

    @property
    def _noise_size(self) -> int:
        return self.size + self.rank

    def _setup_covariance(self, factor: Tensor | None) -> None:
        self.factor = nn.Parameter(self.loc.new_zeros(len(self.loc), self.rank, self.size))
        if factor is not None:
            _, singular, directions = torch.linalg.svd(factor, full_matrices=False)
            widest = (singular.unsqueeze(-1) * directions)[:, : self.rank]
            self.factor.data[:, : widest.shape[1]] = widest

    def _spread(self, noise: Tensor, fused: bool) -> Tensor:
        own, shared = noise.split([self.size, self.rank], dim=-1)
        return torch.baddbmm(super()._spread(own, fused), shared, self.factor)

    def _moments(self, directions: Tensor | None, fused: bool) -> Moments:
        variance, log_det, along = super()._moments(directions, fused)
        scaled = (self.factor / self.diagonal.unsqueeze(1)).double()
        capacitance = scaled @ scaled.mT + torch.eye(self.rank, device=scaled.device)
        root = torch.linalg.cholesky_ex(capacitance).L
        log_det = log_det + 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1).to(log_det.dtype)
        if directions is not None and along is not None:
            along = along + (directions @ self.factor.mT).square().sum(-1)
        return Moments(variance + self.factor.square().sum(1), log_det, along)

    def _gaussians(self, batch_shape: torch.Size) -> dist.LowRankMultivariateNormal:
        factor = (self.factor * self.unit.unsqueeze(1)).mT.reshape(*batch_shape, self.size, self.rank)
        variance = (self.diagonal * self.unit).square().view(*batch_shape, -1)
        return dist.LowRankMultivariateNormal(self.loc.view(*batch_shape, -1), factor, variance)
