"""Reading weights as a blend of the sources' weights."""

import torch
from torch import Tensor


class Blend:
    """The least-squares blend of sources that sums to one, with negative parts cut off.

    So the sources' mean has equal shares, and a source has all of its own.

    Args:
        sources: Their weights, shape ``(runs, sources, size)``.
    """

    def __init__(self, sources: Tensor) -> None:
        sources = sources.to(torch.float64, copy=True)
        centre = sources.mean(1, keepdim=True)
        # Through the Gram matrix, since decomposing the weights themselves is slow for a large network.
        inverse = torch.linalg.pinv(sources.sub_(centre) @ sources.mT, rtol=1e-10, hermitian=True)
        self._centre, self._projection = centre.float(), (inverse @ sources).float().mT

    def __call__(self, weights: Tensor) -> Tensor:
        """Give the sources' shares ``(runs, k, sources)`` in `weights` of shape ``(runs, k, size)``."""
        offsets = torch.bmm(weights - self._centre, self._projection)
        shares = (offsets + 1 / offsets.shape[-1]).clamp_(min=0)
        return shares / shares.sum(-1, keepdim=True)
