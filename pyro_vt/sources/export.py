"""A source as a Torch module or an ONNX file, which need nothing of this package."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from pyro_vt.core.actions import BoxCodec
from pyro_vt.core.settings import import_extra
from pyro_vt.core.source import Function, Network, Source
from pyro_vt.core.spaces import Spaces, entries, leaves
from pyro_vt.core.storage import PathLike, atomic
from pyro_vt.models import Layout
from pyro_vt.sources.modules import layout_of, probes


def export(source: Source, spaces: Spaces, path: PathLike | None, *, policy: bool, masked: bool) -> nn.Module:
    """Record a source's operations in a `torch.fx.GraphModule` on the CPU, and write any ONNX file.

    The module takes observations as tensors in the environment's own structure, with any leading axes.
    It gives action values, or actions if asked to or if there are none. Its one parameter is ``weights``.
    If it gives actions and they are `masked`, it also takes what is ``allowed``.
    """
    if path is not None and Path(path).suffix != ".onnx":
        raise ValueError(
            f"export writes .onnx files, not {path}. Save the module that it returns with Torch."
        )
    acts = policy or path is not None or source.q is None
    network = source.actor if acts else source.q_network
    if isinstance(network, Function):
        raise ValueError(
            f"The deployed policy is your own function {network.name!r}, which cannot be exported. "
            "Deploy that function itself."
        )
    if not isinstance(network, Network):
        raise ValueError(
            f"The deployed policy is {source.name!r}, which is not a Torch network. Deploy the file that it "
            "came from, or use agent.save, and agent.predict after loading."
        )
    layout = layout_of(spaces.observation_space)
    # The tracer takes equal sizes for one variable, so the count of rows must be unlike the others.
    inputs = probes(spaces, min({5, 7, 11} - {spaces.inputs, network.q.size}))
    try:
        graph = _recorded(network, inputs)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"{network.q} cannot be recorded as a fixed graph, which happens when a module of yours branches "
            "on its input or leaves Torch. Use agent.save, and agent.predict after loading."
        ) from error
    weights = nn.Parameter(network.weights.clone(), requires_grad=not acts)
    kind = _Masked if (masked := masked and acts) else _Structured
    module = fx.symbolic_trace(kind(graph, weights, layout, _Actions(spaces) if acts else nn.Identity()))
    module.eval()
    if path is not None:
        allowed = {"allowed": torch.ones(len(inputs), spaces.actions, dtype=torch.bool)} if masked else {}
        _write_onnx(module, {"obs": layout.decode(inputs)} | allowed, spaces, path)
    return module


def _recorded(network: Network, inputs: Tensor) -> fx.GraphModule:
    """Record a map from weights and any number of rows like `inputs` to outputs, and check it."""
    with torch.no_grad():
        expected = network(inputs)  # Also fills the caches, which must not come to hold traced tensors.

    def outputs(weights: Tensor, rows: Tensor) -> Tensor:
        return network.q(weights.view(network.q.size), rows.view(-1, inputs.shape[1]))

    graph = make_fx(outputs, tracing_mode="symbolic", _allow_non_fake_inputs=True)(network.weights, inputs)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    for rows in (slice(1), slice(None), [0, 1, 2] * 5):
        found, tolerance = graph(network.weights, inputs[rows]), 1e-4 * float(expected.abs().max())
        torch.testing.assert_close(found, expected[rows], rtol=1e-4, atol=tolerance)
    return graph


class _Structured(nn.Module):
    """Feeds observations in their own structure, with any leading axes, to a graph over flat rows."""

    def __init__(self, graph: nn.Module, weights: nn.Parameter, layout: Layout, finish: nn.Module) -> None:
        super().__init__()
        self.q, self.weights, self.layout, self.finish = graph, weights, layout, finish

    def forward(self, obs: Any) -> Tensor:
        return self._answer(obs, None)

    def _answer(self, obs: Any, allowed: Tensor | None) -> Tensor:
        inputs = self.layout.encode(obs).unsqueeze(0)
        outputs = self.q(self.weights, inputs.flatten(0, -2).contiguous())
        if allowed is not None:
            outputs = outputs.masked_fill(allowed.unsqueeze(0).flatten(0, -2).logical_not(), -torch.inf)
        return self.finish(outputs).unflatten(0, inputs.shape[:-1]).squeeze(0)


class _Masked(_Structured):
    """Also takes a mask, so that it never gives a forbidden action."""

    def forward(self, obs: Any, allowed: Tensor) -> Tensor:  # type: ignore[override]
        return self._answer(obs, allowed)


class _Actions(nn.Module):
    """Turns a policy's outputs ``(n, width)`` into the environment's own actions, as `ActionCodec` does."""

    low: Tensor
    high: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.codec: Any = spaces.action_codec
        self.shape = list(spaces.action_space.shape or ())
        for name, end in zip(("low", "high"), entries(spaces.action_space), strict=False):
            self.register_buffer(name, torch.as_tensor(end.astype(spaces.action_space.dtype)))
        self.dtype = self.low.dtype

    def forward(self, outputs: Tensor) -> Tensor:
        if isinstance(self.codec, BoxCodec):
            exact = outputs.to(self.dtype) if self.dtype.is_floating_point else outputs.round()
            actions = exact.maximum(self.low).minimum(self.high)
        else:
            actions = torch.stack([outputs[:, part].argmax(-1) for part in self.codec.parts], -1) + self.low
        return actions.to(self.dtype).reshape([-1, *self.shape])


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporter's remarks on its own workings."""
    before = logging.root.manager.disable
    logging.disable(max(logging.WARNING, before))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _write_onnx(module: nn.Module, example: dict[str, Any], spaces: Spaces, path: PathLike) -> None:
    """Write a model with a batch axis. Its output is ``action``, and its inputs are named by their keys."""
    import_extra("onnxscript", "onnx")
    names = [name or "obs" for name, _ in leaves(spaces.observation_space)]
    batch = torch.export.Dim("batch")
    with atomic(path) as temporary, _quietly():
        torch.onnx.export(
            module,
            (),
            temporary,
            kwargs=example,
            input_names=names + list(example)[1:],
            output_names=["action"],
            dynamic_shapes=tree_map(lambda _: {0: batch}, example),
            external_data=False,
            dynamo=True,
            verbose=False,
        )
