"""The mean or the maximum of several Q-functions."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from .qfunctions import MLP, QFunction


@dataclass(frozen=True)
class Ensemble(QFunction):
    """Combines the values of members whose weights lie end to end. Its features are all of theirs."""

    members: tuple[QFunction, ...]
    combine: Literal["mean", "max"]

    @property
    def actions(self) -> int:  # type: ignore[override]
        return self.members[0].actions

    @cached_property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        return {
            f"member{number}_{name}": shape
            for number, member in enumerate(self.members)
            for name, shape in member.blocks.items()
        }

    @cached_property
    def _groups(self) -> list[tuple[QFunction, int]]:
        return [(q, len(list(alike))) for q, alike in groupby(self.members)]

    def _as_draws(self, weights: Tensor) -> list[tuple[QFunction, Tensor]]:
        """Put neighbours of one architecture along a leading axis, so that they are computed together."""
        pieces = weights.split([q.size * count for q, count in self._groups], -1)
        return [
            (q, piece.unflatten(-1, (count, q.size)).movedim(-2, 0))
            for (q, count), piece in zip(self._groups, pieces, strict=True)
        ]

    def _combined(self, groups: list[Tensor]) -> Tensor:
        # Transposed, because the members' values have the observations' axis last in memory.
        values = groups[0].mT if len(groups) == 1 else torch.cat([group.mT for group in groups])
        return (values.mean(0) if self.combine == "mean" else values.amax(0)).mT

    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        return self._combined([q(own, obs) for q, own in self._as_draws(weights)])

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [q.forward(own, obs) for q, own in self._as_draws(weights)]
        features = torch.cat([member for _, group in outputs for member in group], -1)
        return self._combined([values for values, _ in outputs]), features

    def each(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Give every member's values ``(..., n, members, actions)``, and their features side by side.

        Members that are linear in the same features contribute those once.
        """
        values, features = [], dict[object, Tensor]()
        for group, (q, own) in enumerate(self._as_draws(weights)):
            outputs, last = q.forward(own, obs)
            values.append(outputs.movedim(0, -2))
            if isinstance(q, MLP) and not q.hidden:
                features[q.features] = last[0]
            else:
                features[group] = last.movedim(0, -2).flatten(-2)
        return _joined(values, -2), _joined(list(features.values()), -1)

    def spec(self) -> dict[str, Any]:
        return {"kind": "Ensemble", "members": [q.spec() for q in self.members], "combine": self.combine}


def _joined(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
