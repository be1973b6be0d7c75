"""A Q-function as a Torch module that needs nothing of this package."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Spaces
from pyro_vt.core.storage import PathLike
from pyro_vt.models import Layout
from pyro_vt.sources.layouts import layout_of, probes


class _Structured(nn.Module):
    """Feeds observations in their own structure, with any leading axes, to a graph over flat rows."""

    def __init__(self, graph: nn.Module, weights: Tensor, layout: Layout, actions: int) -> None:
        super().__init__()
        self.q, self.weights = graph, nn.Parameter(weights)
        self.layout, self.actions = layout, actions

    def forward(self, obs: Any) -> Tensor:
        inputs = self.layout.encode(obs)
        values = self.q(self.weights, inputs.reshape(-1, self.layout.inputs).contiguous())
        return values.reshape(inputs.shape[:-1] + (self.actions,))  # noqa: RUF005 - a traced shape cannot unpack


def export(source: Source, spaces: Spaces, path: PathLike | None, *, policy: bool) -> nn.Module:
    """Record a Q-function's operations in a `torch.fx.GraphModule` on the CPU.

    The module maps observations, as tensors in the environment's own structure with any leading
    axes, to action values ``(..., actions)``. Its one parameter is ``weights``.
    """
    q, weights, layout = (
        source.q_network.q,
        source.q_network.weights.clone(),
        layout_of(spaces.observation_space),
    )
    # The tracer takes equal sizes for one variable, so the count of rows must be unlike the others.
    obs = probes(spaces, min({5, 7, 11} - {spaces.inputs, q.size}))
    with torch.no_grad():
        expected = q(weights, obs)  # Also fills the caches, which must not come to hold traced tensors.

    def values(flat: Tensor, rows: Tensor) -> Tensor:
        return q(flat.view(q.size), rows.view(-1, spaces.inputs))

    try:
        graph = make_fx(values, tracing_mode="symbolic", _allow_non_fake_inputs=True)(weights, obs)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        module = fx.symbolic_trace(_Structured(graph, weights, layout, q.actions)).eval()
        for rows in (slice(1), slice(None), [0, 1, 2] * 5):
            torch.testing.assert_close(
                module(layout.decode(obs[rows])),
                expected[rows],
                rtol=1e-4,
                atol=1e-4 * float(expected.abs().max()),
            )
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"{q} cannot be recorded as a fixed graph, which happens when a module of yours branches on its "
            "input or leaves Torch. Use agent.save, and agent.predict after loading."
        ) from error
    return module
