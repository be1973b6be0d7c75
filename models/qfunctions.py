"""Q-functions of flat weight vectors, evaluated for many runs and weight draws at once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from .features import Constants, Features

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "sigmoid": torch.sigmoid_,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "leaky_relu": functional.leaky_relu,
    "silu": functional.silu,
}

Layers = list[tuple[Tensor, Tensor | None]]
"""Each layer's matrices ``(count, outputs, inputs)`` and biases ``(count, outputs, 1)``."""


class QFunction(ABC):
    """An architecture. It holds no weights, and equal ones can share a batch."""

    actions: int

    @property
    @abstractmethod
    def blocks(self) -> dict[str, tuple[int, ...]]:
        """The named arrays that a weight vector is cut into, in order, with their shapes."""

    @cached_property
    def _lengths(self) -> list[int]:
        return [math.prod(shape) for shape in self.blocks.values()]

    @cached_property
    def size(self) -> int:
        """The number of weights."""
        return sum(self._lengths)

    @abstractmethod
    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        """Compute action values.

        Args:
            weights: Shape ``(*draws, *batch, size)``.
            obs: Encoded observations, shape ``(*batch, n, inputs)``, shared by the draws.

        Returns:
            Shape ``(*draws, *batch, n, actions)``.
        """

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action values and the input of the last layer, ``(*draws, *batch, n, width)``."""
        raise NotImplementedError(f"{type(self).__name__} has no last hidden layer.")

    def spec(self) -> dict[str, Any]:
        """Describe the architecture in JSON values."""
        raise NotImplementedError(f"{type(self).__name__} cannot be stored.")


@dataclass(frozen=True)
class MLP(QFunction):
    """A multilayer perceptron over fixed features.

    The weights are in Torch's order: each layer's matrix ``(outputs, inputs)``, then its bias.
    """

    features: Features
    hidden: tuple[int, ...]
    actions: int
    activation: str = "relu"
    bias: bool = True

    @cached_property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        blocks: dict[str, tuple[int, ...]] = {}
        for layer, (inputs, outputs) in enumerate(pairwise((self.features.size, *self.hidden, self.actions))):
            blocks[f"layer{layer}_weight"] = (outputs, inputs)
            if self.bias:
                blocks[f"layer{layer}_bias"] = (outputs,)
        return blocks

    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        if weights.dim() > 1:
            return _draws_first(self._evaluate(weights, obs)[-1], weights, obs)
        # One network is what a source is asked at every step, where the batched route costs twice as much.
        x, pieces = self.features(obs), iter(weights.split_with_sizes(self._lengths))
        for layer, units in enumerate((*self.hidden, self.actions)):
            x = ACTIVATIONS[self.activation](x) if layer else x
            x = functional.linear(x, next(pieces).view(units, -1), next(pieces) if self.bias else None)
        return x

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        *_, last, values = self._evaluate(weights, obs)
        shown = (
            _draws_first(last, weights, obs) if self.hidden else last.mT.view(*obs.shape[:-1], last.shape[1])
        )
        return _draws_first(values, weights, obs), shown.expand(*weights.shape[:-1], -1, -1)

    def _evaluate(self, weights: Tensor, obs: Tensor) -> list[Tensor]:
        batch = obs.shape[:-2]
        split = weights.dim() - 1 - len(batch)
        if split < 0 or weights.shape[split:-1] != batch:
            raise ValueError(
                f"Weights {tuple(weights.shape)} do not go with observations {tuple(obs.shape)}."
            )
        groups, draws = math.prod(batch), math.prod(weights.shape[:split])
        x = self.features(obs).mT.reshape(groups, self.features.size, obs.shape[-2])
        return self.activations(self.layers(weights.reshape(draws, groups, self.size).transpose(0, 1)), x)

    def layers(self, weights: Tensor) -> Layers:
        """Cut weights ``(groups, draws, size)`` into layers. With one draw, these are views of them."""
        groups, draws, _ = weights.shape
        pieces = iter(weights.split_with_sizes(self._lengths, -1))
        layers: Layers = []
        for inputs, units in pairwise((self.features.size, *self.hidden, self.actions)):
            # The draws share the first layer's input, so there they make one tall matrix.
            count, rows = (groups * draws, units) if layers else (groups, draws * units)
            matrix = next(pieces).reshape(count, rows, inputs)
            layers.append((matrix, next(pieces).reshape(count, rows, 1) if self.bias else None))
        return layers

    def activations(self, layers: Layers, x: Tensor) -> list[Tensor]:
        """Return features `x` ``(groups, features, n)``, then each layer's ``(groups * draws, units, n)``.

        With n last, reductions over actions vectorise.
        """
        outputs = [x]
        for layer, (matrix, bias) in enumerate(layers):
            x = torch.bmm(matrix, x) if bias is None else torch.baddbmm(bias, matrix, x)
            if layer < len(self.hidden):
                x = ACTIVATIONS[self.activation](x)
            if not layer and (units := (*self.hidden, self.actions)[0]) != x.shape[1]:
                x = x.view(x.shape[0] * x.shape[1] // units, units, x.shape[2])
            outputs.append(x)
        return outputs

    def initial(self, generator: torch.Generator) -> Tensor:
        """Draw starting weights as `torch.nn.Linear` does; a linear function starts at zero."""
        if not self.hidden:
            return torch.zeros(self.size)
        pieces, bound = [], 0.0
        for shape in self.blocks.values():
            bound = shape[1] ** -0.5 if len(shape) == 2 else bound
            pieces.append(torch.empty(math.prod(shape)).uniform_(-bound, bound, generator=generator))
        return torch.cat(pieces)

    def spec(self) -> dict[str, Any]:
        shape = {"hidden": list(self.hidden), "actions": self.actions, "activation": self.activation}
        return {"kind": "MLP", "features": self.features.spec(), **shape, "bias": self.bias}

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> MLP:
        """Rebuild an architecture from its description."""
        features = Features.from_spec(spec["features"])
        return MLP(features, tuple(spec["hidden"]), spec["actions"], spec["activation"], spec["bias"])


def _draws_first(x: Tensor, weights: Tensor, obs: Tensor) -> Tensor:
    """Turn activations ``(groups * draws, units, n)`` into ``(*draws, *batch, n, units)``."""
    groups, (count, units, n) = math.prod(obs.shape[:-2]), x.shape
    if 1 < groups < count:
        x = x.view(groups, count // groups, units, n).transpose(0, 1)
    return x.view(*weights.shape[:-1], units, n).mT


def Linear(features: Features, actions: int) -> MLP:
    """Make a linear Q-function: one weight per action and feature, and no bias."""
    return MLP(features, (), actions, bias=False)


@dataclass(frozen=True)
class Bounded(QFunction):
    """A policy over a box of actions: another network, whose outputs are kept from `low` to `high`.

    Attributes:
        squash: Whether tanh maps them there. Otherwise they are clipped.
        clip: A bound on them before tanh.
    """

    inner: QFunction
    low: tuple[float, ...]
    high: tuple[float, ...]
    squash: bool
    clip: float | None = None

    @property
    def actions(self) -> int:  # type: ignore[override]
        return self.inner.actions

    @property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        return self.inner.blocks

    @cached_property
    def _constants(self) -> Constants:
        return Constants(self.low, self.high)

    def _bound(self, outputs: Tensor) -> Tensor:
        low, high = self._constants.like(outputs)
        if not self.squash:
            return outputs.clamp(low, high)
        outputs = outputs if self.clip is None else outputs.clamp(-self.clip, self.clip)
        return torch.lerp(low, high, (2 * outputs).sigmoid())  # This is (1 + tanh) / 2.

    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        return self._bound(self.inner(weights, obs))

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        outputs, features = self.inner.forward(weights, obs)
        return self._bound(outputs), features

    def spec(self) -> dict[str, Any]:
        limits = {"low": list(self.low), "high": list(self.high), "squash": self.squash, "clip": self.clip}
        return {"kind": "Bounded", "inner": self.inner.spec(), **limits}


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
        if weights.dim() == 1 and len(self.members) == 2:  # As twin critics, which are quicker apart.
            pieces = weights.split_with_sizes([q.size for q in self.members])
            first, second = (q(own, obs) for q, own in zip(self.members, pieces, strict=True))
            return (first + second) / 2 if self.combine == "mean" else first.maximum(second)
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
