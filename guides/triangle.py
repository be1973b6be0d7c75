"""Strictly lower-triangular matrices whose gradient is applied without ever being formed.

A guide uses such a matrix L in three ways: ``noise @ L.mT``, ``directions @ L``, and its rows'
squared norms. The gradient through the first two has the rank of the draws and directions, and
through the third it rescales each row. So a step is one scaling and one thin product, in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

_dense_grad: Any = Tensor.grad
Panels = list[tuple[int, int, Tensor]]
"""The first row, the end of the rows, and the numbers ``(count, rows, end)`` of each panel."""


class Triangle(nn.Parameter):
    """A batch of strictly lower-triangular matrices, stored as panels of rows cut off at the diagonal.

    While `deferring`, `spread` and `summarise` return leaves. After ``.backward()``, their gradients are this
    parameter's gradient in parts: `descend` applies them, and reading ``.grad`` assembles them,
    so any stock optimiser still works.
    """

    count: int
    width: int
    _deferring = False
    _cut: Panels
    _spreads: list[tuple[Tensor, Tensor]]
    _summaries: list[tuple[Tensor, Tensor | None, Tensor | None]]

    @staticmethod
    def zeros(count: int, width: int, like: Tensor) -> Triangle:
        """Make `count` matrices of shape ``(width, width)``."""
        triangle = Triangle(like.new_zeros(count * Triangle.entries(width)))
        triangle.count, triangle.width, triangle._spreads, triangle._summaries = count, width, [], []
        triangle._cut = []
        return triangle

    @staticmethod
    def entries(width: int) -> int:
        """Return how many numbers one matrix stores."""
        return sum((stop - start) * stop for start, stop in _rows(width))

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Triangle:
        twin = Triangle.zeros(self.count, self.width, self.data)
        twin.data.copy_(self.data)
        return twin

    def _panels(self, storage: Tensor) -> Panels:
        rows = _rows(self.width)
        pieces = storage.split_with_sizes([self.count * (stop - start) * stop for start, stop in rows])
        return [
            (start, stop, piece.view(self.count, stop - start, stop))
            for (start, stop), piece in zip(rows, pieces, strict=True)
        ]

    def _own_panels(self) -> Panels:
        """Return views of this parameter's numbers, cut afresh only after those have moved."""
        if not self._cut or self._cut[0][2].data_ptr() != self.data_ptr():
            with torch.inference_mode(False):
                self._cut = self._panels(self.data)
        return self._cut

    def dense(self) -> Tensor:
        """Return the matrices for plain autograd, shape ``(count, width, width)``."""
        panels = [nn.functional.pad(panel, (0, self.width - stop)) for _, stop, panel in self._panels(self)]
        return torch.cat(panels, dim=1).tril(-1)

    def assign(self, index: int, matrix: Tensor) -> None:
        """Set one matrix to the part of `matrix` below its diagonal."""
        for start, stop, panel in self._own_panels():
            panel[index] = matrix[start:stop, :stop].tril(start - 1)

    def rescale(self, factors: Tensor) -> None:
        """Multiply each matrix by its entry of `factors`, ``(count, 1)``."""
        self._scale_rows(self.data, factors)

    def _scale_rows(self, storage: Tensor, factors: Tensor) -> Tensor:
        """Multiply the rows held in `storage`, in place, by what broadcasts with ``(count, width)``."""
        rows = factors.expand(self.count, self.width).unsqueeze(-1)
        for start, stop, panel in self._panels(storage):
            panel.mul_(rows[:, start:stop])
        return storage

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Keep the gradient of what is computed here in parts. Elsewhere it takes plain autograd."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def spread(self, noise: Tensor) -> Tensor:
        """Compute ``noise @ L.mT`` for `noise` of shape ``(count, draws, width)``."""
        if torch.is_grad_enabled() and not self._deferring:
            return noise @ self.dense().mT
        with torch.inference_mode():
            pieces = [torch.bmm(noise.narrow(2, 0, stop), panel.mT) for _, stop, panel in self._own_panels()]
        product = torch.cat(pieces, dim=-1)
        if torch.is_grad_enabled():
            self._spreads.append((product.requires_grad_(), noise))
        return product

    def summarise(self, directions: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Compute the rows' squared norms ``(count, width)``, and ``directions @ L`` if given any."""
        if torch.is_grad_enabled() and not self._deferring:
            dense = self.dense()
            return dense.square().sum(-1), None if directions is None else directions @ dense
        norms = []
        product = None if directions is None else torch.zeros_like(directions)
        for start, stop, panel in self._own_panels():
            norms.append(torch.linalg.vector_norm(panel, dim=-1))
            if directions is not None and product is not None:
                product[..., :stop] += torch.bmm(directions[..., start:stop], panel)
        squares = torch.cat(norms, dim=-1).square_()
        if torch.is_grad_enabled():
            leaf = None if product is None else product.requires_grad_()
            self._summaries.append((squares.requires_grad_(), directions, leaf))
        return squares, product

    def _take_parts(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """Hand over the pending gradient, ``scaling[..., None] * L + tril(left.mT @ right)``."""
        pairs = [(product.grad, noise) for product, noise in self._spreads if product.grad is not None]
        scalings = []
        for squares, directions, product in self._summaries:
            if squares.grad is not None:
                scalings.append(2 * squares.grad)
                if directions is not None and product is not None and product.grad is not None:
                    pairs.append((directions, product.grad))
        self._spreads, self._summaries = [], []
        if not pairs and not scalings:
            return None
        scaling = sum(scalings[1:], scalings[0]) if scalings else self.new_zeros(self.count, self.width)
        pairs = pairs or [(scaling.unsqueeze(1)[:, :0],) * 2]
        left, right = pairs[0] if len(pairs) == 1 else (torch.cat(x, dim=1) for x in zip(*pairs, strict=True))
        return scaling, left, right

    @staticmethod
    def _scale_and_add(panels: Panels, scaling: Tensor, left: Tensor, right: Tensor) -> None:
        scaling, left = scaling.unsqueeze(-1), left.mT
        for start, stop, panel in panels:
            panel.mul_(scaling.narrow(1, start, stop - start))
            panel.baddbmm_(left.narrow(1, start, stop - start), right.narrow(2, 0, stop)).tril_(start - 1)

    def descend(self, rate: Tensor) -> None:
        """Subtract `rate`, which broadcasts with ``(count, width)``, times each row's gradient."""
        # A stock ELBO leaves a whole gradient, and so does reading `grad`. That joins any parts to it.
        if _dense_grad.__get__(self) is not None and (whole := self.grad) is not None:
            self.data.sub_(bounded(self._scale_rows(whole, rate)))
            self.grad = None
        elif (parts := self._take_parts()) is not None:
            scaling, left, right = parts
            kept = (1 - rate * scaling).nan_to_num_(1.0).clamp_(0, 1)
            self._scale_and_add(
                self._own_panels(), kept, bounded(left * -rate.unsqueeze(1)), right.nan_to_num_(0, 0, 0)
            )

    @property
    def grad(self) -> Tensor | None:
        """The gradient, assembled from its parts when first read."""
        grad = _dense_grad.__get__(self)
        if (self._spreads or self._summaries) and (parts := self._take_parts()) is not None:
            assembled = self.data.clone()
            self._scale_and_add(self._panels(assembled), *parts)
            self.grad = grad = assembled if grad is None else grad + assembled
        return grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._spreads, self._summaries = [], []
        _dense_grad.__set__(self, value)


def bounded(step: Tensor) -> Tensor:
    """Limit a step, in place, to a size that no sound update nears and no sum of steps can overflow."""
    return step.nan_to_num_(0.0).clamp_(-1e4, 1e4)


@cache
def _rows(width: int) -> list[tuple[int, int]]:
    """Cut rows into panels of about 128, aligned for vector instructions. Each adds some overhead."""
    panels = min(max(round(width / 128), 1), 16)
    return list(pairwise([*(16 * round(width * i / panels / 16) for i in range(panels)), width]))
