"""Sources from Torch modules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Spaces
from pyro_vt.models import ACTIVATIONS, MLP, Features, Layout, ModuleQ
from pyro_vt.sources.arguments import Modules, chosen_names, module_list
from pyro_vt.sources.layouts import layout_of, probes

PROBE_SCALES = (None, 1e-2, 1.0, 1e2, 1e4)
"""A module counts as a plain network only if it acts like one within the bounds and far outside them."""


def from_modules(
    modules: Modules,
    env: gym.Env[Any, Any] | Spaces,
    *,
    names: Sequence[str] | None = None,
    gamma: float | None = None,
    origin: str | None = None,
) -> tuple[list[Source], Spaces]:
    """Copy modules that map a batch of observations to action values. The originals stay as they are.

    Args:
        modules: One module, several, or a mapping from names to modules.
        env: An environment with their spaces, or those spaces.
        names: A name for each.
        gamma: The discount that they were trained with.
        origin: Any name for their initial weights, if they were all trained from the same ones.
    """
    spaces, given = Spaces.of(env), module_list(modules)
    numbered = [f"module-{index}" for index in range(len(given))]
    names = chosen_names(names, list(modules) if isinstance(modules, Mapping) else numbered)
    members = [_source(name, module, spaces) for name, module in zip(names, given, strict=True)]
    return [replace(member, origin=origin, gamma=gamma) for member in members], spaces


@torch.no_grad()
def _source(name: str, module: nn.Module, spaces: Spaces) -> Source:
    q = _wrapped(name, module, spaces)
    source, obs = Source(name, q, q.own_weights), probes(spaces, 8)
    values = q(q.own_weights, obs)
    if q.actions != spaces.actions:
        raise ValueError(
            f"Module {name!r} gives {q.actions} values, but the actions are {spaces.action_space}."
        )
    if not values.isfinite().all():
        raise ValueError(f"Module {name!r} gives NaN or infinite values within {spaces.observation_space}.")
    if not _close(torch.cat([q(q.own_weights, obs[:1]), q(q.own_weights, obs[1:])]), values, 1e-3):
        raise ValueError(
            f"Module {name!r} gives different values for the same observation, even in eval mode. "
            "Switch off its dropout, noise or batch statistics."
        )
    plain = _as_mlp(q, spaces)
    return source if plain is None else Source(name, *plain)


def _wrapped(name: str, module: nn.Module, spaces: Spaces) -> ModuleQ:
    """Find whether a module takes observations as the environment gives them, or flat and one-hot."""
    faults = []
    for layout in dict.fromkeys([layout_of(spaces.observation_space), Layout((spaces.inputs,))]):
        try:
            return ModuleQ(module, layout)
        except Exception as error:  # The user's code can fail in any way.
            faults.append(error)
    raise ValueError(
        f"Module {name!r} must map n observations from {spaces.observation_space}, as they are or flattened "
        f"to (n, {spaces.inputs}), to one tensor (n, {spaces.actions}), but: "
        f"{'; flattened: '.join(map(str, faults))}. Wrap it in a module that converts its input and output, "
        "or of a Stable-Baselines3 DQN pass model.q_net."
    ) from faults[0]


def _as_mlp(q: ModuleQ, spaces: Spaces) -> tuple[MLP, Tensor] | None:
    """Chain the module's linear layers, if some activation between them reproduces it."""
    layers: list[Any] = q.linear_layers(probes(spaces, 2))
    widths = [spaces.inputs, *(layer.out_features for layer in layers)]
    if not layers or [*(layer.in_features for layer in layers), spaces.actions] != widths:
        return None
    bias = any(layer.bias is not None for layer in layers)
    pieces = []
    for layer in layers:
        pieces.append(layer.weight.flatten())
        if bias:
            pieces.append(torch.zeros(layer.out_features) if layer.bias is None else layer.bias)
    weights, obs = torch.cat(pieces), [probes(spaces, 64, scale) for scale in PROBE_SCALES]
    try:
        expected = [q(q.own_weights, piece) for piece in obs]
    except Exception:  # It checks its input, which a plain network would not.
        return None
    for activation in ACTIVATIONS:
        mlp = MLP(Features(spaces.inputs), tuple(widths[1:-1]), spaces.actions, activation, bias)
        if all(_close(mlp(weights, x), y, 2e-5) for x, y in zip(obs, expected, strict=True)):
            return mlp, weights
    return None


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
