"""Draws as ArviZ takes them: `arviz.InferenceData` before 1.0, and `xarray.DataTree` from then on."""

import json
import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pyro_vt.algorithms.particles import Draws
from pyro_vt.analysis.belief import Belief, weights_of
from pyro_vt.core.identity import without_code
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import FORMAT_VERSION
from pyro_vt.guides import SITE
from pyro_vt.models import MLP, CorrectedQ, QFunction

if TYPE_CHECKING:
    from pyro_vt.agent import Agent

DEFAULT_STATES = 8
MOST_NUMBERS = 15_000_000
"""By default, the draws of one group hold no more weights than this."""


def to_arviz(agent: "Agent", obs: Any, draws: int | None, transitions: int) -> Any:
    """Gather draws from the guide and the prior; see `Agent.to_arviz`."""
    belief = Belief(agent.posterior)
    if draws is None:
        draws = min(max(MOST_NUMBERS // belief.model.q.size, 20), 1_000)
    if draws < 1 or transitions < 0:
        raise ValueError(
            f"draws must be positive and transitions not negative, got {draws} and {transitions}."
        )
    states, posterior = chosen_states(agent, obs), belief.posterior(draws)
    groups = {
        "posterior": variables(agent, belief, posterior, states),
        "prior": variables(agent, belief, belief.prior(draws), states),
        "constant_data": constants(agent, states),
    }
    if transitions and belief.learner.replay.total:
        batch = belief.learner.replay.everything(transitions)
        errors = belief.residuals(weights_of(posterior).unsqueeze(1), batch).transpose(0, 1)
        groups["posterior_predictive"] = dataset({"td_residual": (("transition",), errors)})
        groups["constant_data"]["reward"] = "transition", batch.reward[0].cpu().numpy()
        groups["constant_data"]["action_taken"] = (
            "transition",
            batch.action[0].cpu().numpy() + agent.spaces.first_action,
        )
    return container(agent, groups, "independent draws from the guide: R-hat and ESS say nothing of them")


def chosen_states(agent: "Agent", obs: Any) -> Array:
    """Pack the user's observations, or pick some from the replay, giving ``(states, size)``."""
    if obs is not None:
        return agent.spaces.pack_many(obs).reshape(-1, agent.spaces.size)
    visited = agent.posterior.replay.observations()[0]
    if not len(visited):
        return agent.spaces.example[None]
    return visited[np.unique(np.linspace(0, len(visited) - 1, DEFAULT_STATES).astype(int))].astype(float)


def block_dimensions(q: QFunction) -> dict[str, tuple[str, ...]]:
    """Name the axes of each block of weights. Layers that meet share the name of their units."""
    if not isinstance(q, MLP):
        named = {"trust": ("base",), "correction": ("action", "feature")} if isinstance(q, CorrectedQ) else {}
        return {name: named.get(name, _numbered(name, len(shape))) for name, shape in q.blocks.items()}
    sides = ["feature", *(f"layer{layer}_unit" for layer in range(len(q.hidden))), "action"]
    layers = {name: int(name.partition("_")[0].removeprefix("layer")) for name in q.blocks}
    return {name: (sides[layer + 1], sides[layer])[: len(q.blocks[name])] for name, layer in layers.items()}


def _bases(agent: "Agent") -> list[str]:
    """Label what ``fvt`` blends: each source, their mean state value, and the network that it may learn."""
    return [*agent.sources.names, "(state value)", "(network)"]


def _numbered(name: str, axes: int) -> tuple[str, ...]:
    return tuple(f"{name}_dim_{axis}" for axis in range(axes))


def variables(agent: "Agent", belief: Belief, draws: Draws, states: Array, chains: int = 1) -> xr.Dataset:
    """Lay out the weights by block, any further sites, and ``q`` at `states`."""
    q, weights = belief.model.q, weights_of(draws)
    blocks = weights.split([math.prod(shape) for shape in q.blocks.values()], dim=-1)
    found = {
        name + "_weight" * (name == "q"): (axes, block.reshape(-1, *q.blocks[name]))
        for (name, axes), block in zip(block_dimensions(q).items(), blocks, strict=True)
    }
    found["q"] = (
        ("state", "action"),
        belief.values(weights.unsqueeze(1), belief.learner.encode(states[None]))[:, 0],
    )
    taken = {*found, "chain", "draw", *(axis for axes, _ in found.values() for axis in axes)}
    for site, values in draws.sites.items():
        if site != SITE:
            name = site.replace("/", "_") + "_site" * (site in taken)  # A slash means a group in netCDF.
            found[name] = _numbered(name, values.dim() - 1), values
    labels = {"action": np.arange(q.actions) + agent.spaces.first_action, "base": _bases(agent)}
    return dataset({name: (axes, x.unflatten(0, (chains, -1))) for name, (axes, x) in found.items()}, labels)


def dataset(
    found: Mapping[str, tuple[tuple[str, ...], Tensor]], labels: Mapping[str, Any] | None = None
) -> xr.Dataset:
    """Make a dataset of tensors that start with ``(chain, draw)``. Axes without `labels` count from zero."""
    data = xr.Dataset(
        {name: (("chain", "draw", *axes), x.cpu().numpy()) for name, (axes, x) in found.items()}
    )
    return data.assign_coords(
        {axis: (labels or {}).get(str(axis), np.arange(n)) for axis, n in data.sizes.items()}
    )


def constants(agent: "Agent", states: Array) -> xr.Dataset:
    """Record the states that ``q`` refers to, and the trust in each source."""
    found = {"observation": (("state", "entry"), states), "trust": ("source", agent.posterior.trust()[0])}
    return xr.Dataset(found, {"state": np.arange(len(states)), "source": agent.sources.names})


def container(agent: "Agent", groups: dict[str, xr.Dataset], origin: str) -> Any:
    """Join groups in the installed ArviZ's own type. Attributes are text and numbers, as netCDF needs."""
    attributes = {
        "inference_library": "pyro-vt",
        "format_version": FORMAT_VERSION,
        "draws": origin,
        "method": agent.history.method,
        "seed": agent.seed if agent.seed < torch.iinfo(torch.int64).max else str(agent.seed),
        "gamma": agent.gamma,
        "steps": agent.history.steps,
        "settings": json.dumps(without_code(agent.settings)),
    }
    groups["posterior"].attrs.update(attributes)
    if not version("arviz").startswith("0."):
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **groups})
    import arviz

    return arviz.InferenceData(attrs=attributes, **groups)
