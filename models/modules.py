"""A user's own Torch module as a Q-function of flat weights, and the form in which it takes observations."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .qfunctions import Looped


@dataclass(frozen=True)
class Layout:
    """The structure of an observation: one array, or a tuple or dictionary of layouts.

    It converts in Torch alone, so that gradients pass through it and an export needs nothing else.

    Attributes:
        shape: The array's shape.
        categories: For a categorical array, the range of each entry. It is encoded one-hot.
        parts: The members of a tuple or dictionary.
        keys: A dictionary's keys, in the order of `parts`.
        order: Where each entry of the array lies in an encoded observation, if they are rearranged.
    """

    shape: tuple[int, ...] = ()
    categories: tuple[range, ...] = ()
    parts: tuple[Layout, ...] = ()
    keys: tuple[str, ...] = ()
    order: tuple[int, ...] = ()

    @property
    def inputs(self) -> int:
        """The length of an encoded observation."""
        if self.parts:
            return sum(part.inputs for part in self.parts)
        return sum(map(len, self.categories)) or math.prod(self.shape)

    def encode(self, obs: Any) -> Tensor:
        """Flatten structured observations with any leading axes to float32 ``(..., inputs)``."""
        if self.parts:
            keys = self.keys or range(len(self.parts))
            return torch.cat([part.encode(obs[key]) for key, part in zip(keys, self.parts, strict=True)], -1)
        flat = obs.flatten(-len(self.shape)) if self.shape else obs.unsqueeze(-1)
        if self.categories:
            counts = [
                (flat.select(-1, entry).long() - x.start, len(x)) for entry, x in enumerate(self.categories)
            ]
            flat = torch.cat([torch.nn.functional.one_hot(*count) for count in counts], -1)
        return flat.float()

    def decode(self, inputs: Tensor) -> Any:
        """Rebuild structured observations from ``(n, inputs)``. Categories come as integers."""
        if self.parts:
            pieces = inputs.split([part.inputs for part in self.parts], -1)
            values = [part.decode(piece) for part, piece in zip(self.parts, pieces, strict=True)]
            return dict(zip(self.keys, values, strict=True)) if self.keys else tuple(values)
        if self.categories:
            pieces = inputs.split([len(x) for x in self.categories], -1)
            entries = [piece.argmax(-1) + x.start for x, piece in zip(self.categories, pieces, strict=True)]
            inputs = torch.stack(entries, -1)
        return (inputs[:, self._order] if self.order else inputs).reshape(-1, *self.shape)

    @cached_property
    def _order(self) -> Tensor:
        return torch.tensor(self.order)

    def spec(self) -> dict[str, Any]:
        """Describe the layout in JSON values."""
        return {
            "shape": list(self.shape),
            "categories": [[x.start, x.stop] for x in self.categories],
            "parts": [part.spec() for part in self.parts],
            "keys": list(self.keys),
        } | ({"order": list(self.order)} if self.order else {})

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> Layout:
        """Rebuild a layout from its description."""
        categories = tuple(range(*ends) for ends in spec["categories"])
        parts = tuple(map(Layout.from_spec, spec["parts"]))
        return Layout(
            tuple(spec["shape"]), categories, parts, tuple(spec["keys"]), tuple(spec.get("order", ()))
        )


class MissingModuleError(ValueError):
    """A stored Q-function needs a module that was not given."""


class Recorder:
    """A forward pre-hook that notes each layer that runs, with its input."""

    def __init__(self) -> None:
        self.calls: list[tuple[nn.Module, Tensor]] = []

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.calls += [(layer, x) for x in inputs[:1]]


class ModuleQ(Looped):
    """Runs a private float32 copy of a module, in eval mode, with any weights in place of its parameters.

    Its features are the input of the last `torch.nn.Linear` that runs, or else its outputs.
    Two are equal when their layers, constants, buffers and behaviour on a fixed probe are.

    Args:
        module: Maps a batch of observations to action values ``(n, actions)``.
        layout: The structure in which the module takes observations.
        buffers: Values to replace the module's own buffers.
    """

    @torch.no_grad()
    def __init__(self, module: nn.Module, layout: Layout, buffers: Mapping[str, Any] | None = None) -> None:
        self.module = copy.deepcopy(module).cpu().float()
        for layer in self.module.modules():
            layer.training = False
        self.layout = layout
        for name, value in (buffers or {}).items():
            self.module.get_buffer(name).copy_(torch.as_tensor(value))
        self._device = torch.device("cpu")
        self._parameters = [parameter.requires_grad_(False) for parameter in self.module.parameters()]
        positions = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self._slots = [
            (layer, name, positions[id(parameter)])
            for layer in self.module.modules()
            for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._recorder = Recorder()
        for layer in self.module.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(self._recorder)
        self._response = self._respond()
        self.actions = self._response.shape[-1]

    @cached_property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.module.named_parameters()}

    @property
    def own_weights(self) -> Tensor:
        """The parameters that the module came with, shape ``(size,)``."""
        return torch.cat(
            [torch.zeros(0), *(parameter.detach().cpu().flatten() for parameter in self._parameters)]
        )

    def linear_layers(self, obs: Tensor) -> list[nn.Module]:
        """List the linear layers in the order in which they run on `obs`, of shape ``(n, inputs)``."""
        return [layer for layer, _ in self._run(self._parameters, obs)[1]]

    def _single(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        values, calls = self._run(self._arrays(weights) if self._parameters else [], obs)
        n = obs.shape[0]
        if not isinstance(values, Tensor) or (values.shape[:-1] != (n,) and n > 1):
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"it returned {found} for {n} observations")
        last = calls[-1][1] if calls and calls[-1][1].shape[0] == n else values
        return values.reshape(n, -1).float(), last.reshape(n, -1).float()

    def _run(self, arrays: Sequence[Tensor], obs: Tensor) -> tuple[Any, list[tuple[nn.Module, Tensor]]]:
        if obs.device != self._device:
            self._device = obs.device
            self.module.to(obs.device)
        self._install(arrays)
        try:
            # Cloned, since a module may work on its input in place.
            return self.module(self.layout.decode(obs.clone())), self._recorder.calls
        finally:
            self._install(self._parameters)
            self._recorder.calls = []

    def _install(self, arrays: Sequence[Tensor]) -> None:
        # torch.func.functional_call does this too, but takes twice as long.
        for layer, name, index in self._slots:
            layer._parameters[name] = arrays[index]  # type: ignore[assignment]

    @torch.no_grad()
    def _respond(self) -> Tensor:
        """Run fixed weights on fixed observations, which tells code apart where shapes do not."""
        arrays = [
            _noise(x.numel()).view(x.shape) * (2 * len(x) / x.numel()) ** 0.5
            for x in map(torch.atleast_1d, self._parameters)
        ]
        weights = torch.cat([torch.zeros(0), *(array.flatten() for array in arrays)])
        obs = _noise(5 * self.layout.inputs).view(5, -1)
        near = self._single(weights, obs.abs())[0]
        try:  # A module that looks its inputs up, or checks them, may refuse the far ones.
            return torch.cat([near, self._single(weights, obs * torch.logspace(0, 2, 5).unsqueeze(-1))[0]])
        except IndexError, ValueError, RuntimeError, AssertionError:
            return near

    @cached_property
    def _identity(self) -> bytes:
        layers = map(vars, self.module.modules())
        numbers = [value for layer in layers for value in layer.values() if isinstance(value, int | float)]
        digest = hashlib.sha256(f"{fingerprint(self.module)} {self.layout} {numbers}".encode())
        for array in (self._response, *self.module.buffers()):
            digest.update(array.cpu().numpy().tobytes())
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleQ) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"ModuleQ({type(self.module).__name__})"

    def spec(self) -> dict[str, Any]:
        return {
            "kind": "Module",
            "name": type(self.module).__name__,
            "fingerprint": fingerprint(self.module),
            "layout": self.layout.spec(),
            "buffers": dict(self.module.named_buffers()),
            "response": self._response,
        }

    @staticmethod
    def from_spec(spec: Mapping[str, Any], modules: Sequence[nn.Module]) -> ModuleQ:
        """Find among `modules` the one that `spec` describes. Its weights and buffers do not matter."""
        expected = torch.as_tensor(spec["response"])
        scale = expected.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).clamp_min(1e-6)
        fault = "none of those given has its layers and shapes" if modules else "code is never stored"
        for module in modules:
            if fingerprint(module) == spec["fingerprint"]:
                q = ModuleQ(module, Layout.from_spec(spec["layout"]), spec["buffers"])
                if q._response.shape == expected.shape and torch.allclose(
                    q._response / scale, expected / scale, rtol=0, atol=1e-3, equal_nan=True
                ):
                    return q
                fault = "the one given computes something else from the same weights"
        name = spec["name"]
        raise MissingModuleError(
            f"needs your own module {name}, and {fault}. Pass it again: load(..., modules=[{name}(...)])."
        )


def fingerprint(module: nn.Module) -> str:
    """Digest a module's kinds of layer, and the names and shapes of its parameters and buffers."""
    layers = [type(layer).__name__ for layer in module.modules()]
    arrays = [(name, tuple(x.shape)) for name, x in (*module.named_parameters(), *module.named_buffers())]
    return hashlib.sha256(repr((layers, arrays)).encode()).hexdigest()[:16]


def _noise(count: int) -> Tensor:
    """Return irregular numbers in [-1, 1] that no release of Torch will change."""
    index = torch.arange(1, count + 1) % 65_521
    return (index * (index + 12_345) * 7_919 % 65_521) / 32_760.0 - 1
