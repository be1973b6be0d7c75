"""Q-functions of flat weight vectors, evaluated for many runs and weight draws at once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .features import Features

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "sigmoid": torch.sigmoid_,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "leaky_relu": functional.leaky_relu,
    "silu": functional.silu,
}


class QFunction(ABC):
    """An architecture. It holds no weights, and equal ones can share a batch."""

    actions: int

    @property
    @abstractmethod
    def blocks(self) -> dict[str, tuple[int, ...]]:
        """The named arrays that a weight vector is cut into, in order, with their shapes."""

    @cached_property
    def size(self) -> int:
        """The number of weights."""
        return sum(map(math.prod, self.blocks.values()))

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
        return self._layers(weights, obs, keep_last=False)[0]

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        values, last = self._layers(weights, obs, keep_last=True)
        return values, last

    def _layers(self, weights: Tensor, obs: Tensor, *, keep_last: bool) -> list[Tensor]:
        # Activations are (groups, units, n): with n last, reductions over actions vectorise.
        batch, n = obs.shape[:-2], obs.shape[-2]
        split = weights.dim() - 1 - len(batch)
        if split < 0 or weights.shape[split:-1] != batch:
            raise ValueError(
                f"Weights {tuple(weights.shape)} do not go with observations {tuple(obs.shape)}."
            )
        groups, draws = math.prod(batch), math.prod(weights.shape[:split])
        flat = weights.reshape(draws, groups, self.size).transpose(0, 1)
        pieces = iter(flat.split([math.prod(shape) for shape in self.blocks.values()], dim=-1))
        x = last = self.features(obs).mT.reshape(groups, self.features.size, n)
        for layer, units in enumerate((*self.hidden, self.actions)):
            if layer:
                x = last = ACTIVATIONS[self.activation](x).view(groups * draws, self.hidden[layer - 1], n)
            # The draws share the first layer's input, so there they make one tall matrix.
            rows = units if layer else draws * units
            matrix = next(pieces).reshape(len(x), rows, x.shape[1])
            x = torch.bmm(matrix, x)
            if self.bias:
                x = x.add_(next(pieces).reshape(len(x), rows, 1))
        outputs = [x.view(groups, draws, self.actions, n)]
        if keep_last:
            outputs.append(last.view(groups, len(last) // groups, last.shape[1], n).expand(-1, draws, -1, -1))
        return [y.transpose(0, 1).view(*weights.shape[:-1], y.shape[2], n).mT for y in outputs]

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
    def from_spec(spec: Mapping[str, Any]) -> "MLP":
        """Rebuild an architecture from its description."""
        features = Features.from_spec(spec["features"])
        return MLP(features, tuple(spec["hidden"]), spec["actions"], spec["activation"], spec["bias"])


def Linear(features: Features, actions: int) -> MLP:
    """Make a linear Q-function: one weight per action and feature, and no bias."""
    return MLP(features, (), actions, bias=False)
