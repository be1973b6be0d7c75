"""Sources from Torch modules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor, nn

from pyro_vt.core.source import Source, chosen_names
from pyro_vt.core.spaces import Spaces, entries, parts_of
from pyro_vt.models import ACTIVATIONS, MLP, Features, Layout, ModuleQ
from pyro_vt.sources.sb3 import arrangement

Modules = nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module]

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

    The copies are in float32 and eval mode. The features that a module lends to ``fvt`` are the input of its
    last linear layer, or else its outputs.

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
    structured = layout_of(spaces.observation_space, getattr(module, "observation_space", None))
    for layout in dict.fromkeys([structured, Layout((spaces.inputs,))]):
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


def module_list(modules: Modules) -> list[nn.Module]:
    """Accept one module, several, or a mapping to them."""
    if isinstance(modules, Mapping):
        modules = modules.values()
    several = isinstance(modules, nn.ModuleList) or (
        isinstance(modules, Iterable) and not isinstance(modules, nn.Module)
    )
    found: list[Any] = list(modules) if several else [modules]  # type: ignore[arg-type]
    for module in found:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"Expected instances of torch.nn.Module, got {module!r:.80}. "
                "Of a Stable-Baselines3 DQN, pass model.q_net."
            )
    return found


def layout_of(space: gym.Space[Any], declared: Any = None) -> Layout:
    """Describe the structure of a space's observations.

    Stable-Baselines3's networks have `declared` the space that they take, whose images may be rearranged.
    """
    if parts := parts_of(space):
        each = (layout_of(part, parts_of(declared).get(key)) for key, part in parts.items())
        return Layout(parts=tuple(each), keys=tuple(parts) if isinstance(space, gs.Dict) else ())
    if (order := arrangement(space, declared)) is not None and order.shape != space.shape:
        return Layout(order.shape, order=tuple(order.ravel().tolist()))
    low, high, categorical = entries(space)
    categories = tuple(
        map(range, low[categorical].astype(int), high[categorical].astype(int) + 1, strict=True)
    )
    return Layout(tuple(map(int, space.shape or ())), categories)


def probes(spaces: Spaces, count: int, scale: float | None = None) -> Tensor:
    """Draw encoded observations ``(count, inputs)``, the same ones on every call.

    They lie within the bounds, or if `scale` is given, within that of zero whatever the bounds.
    """
    layout = layout_of(spaces.observation_space)
    if scale is None:
        low = np.where(spaces.low > -1e6, spaces.low, np.minimum(spaces.high, 1) - 2)
        high = np.where(spaces.high < 1e6, spaces.high, np.maximum(low, -1) + 2)
    else:
        low, high = np.full(spaces.inputs, -scale), np.full(spaces.inputs, scale)
    draws = np.random.default_rng(0).uniform(low, high, (count, spaces.inputs))
    return layout.encode(layout.decode(torch.as_tensor(draws)))
