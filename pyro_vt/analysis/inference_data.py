"""Draws from the guide, or from NUTS, as ArviZ takes them: in a `DataTree`."""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from pyro.infer import MCMC, NUTS
from torch import Tensor
from torch.distributions import AffineTransform, ComposeTransform, Transform, biject_to

from pyro_vt.algorithms.external import Draws, drawing_from
from pyro_vt.algorithms.fvt import FVTLearner
from pyro_vt.analysis.belief import Belief
from pyro_vt.core.agent import BaseAgent
from pyro_vt.core.identity import without_code
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import FORMAT_VERSION
from pyro_vt.guides import SITE

DEFAULT_STATES, DEFAULT_TRANSITIONS = 8, 200
MOST_NUMBERS = 15_000_000
"""By default, the draws of one group hold no more weights than this."""
GUIDE_DRAWS = 100
"""Draws from the guide that give NUTS its starting points and its units."""


def to_arviz(agent: BaseAgent, belief: Belief, obs: Any, draws: int | None, transitions: int) -> Any:
    """Gather draws from the guide and the prior; see `Agent.to_arviz`."""
    if draws is None:
        draws = min(max(MOST_NUMBERS // belief.sites.size, 20), 1_000)
    if draws < 1 or transitions < 0:
        raise ValueError(
            f"draws must be positive and transitions not negative, got {draws} and {transitions}."
        )
    states, posterior = chosen_states(belief, obs), belief.posterior(draws)
    groups = {
        "posterior": variables(agent, belief, posterior, states),
        "prior": variables(agent, belief, belief.prior(draws), states),
        "constant_data": constants(agent, belief, states),
    }
    if isinstance(belief.learner, FVTLearner):
        advantage = {
            "advantage": (("source",), torch.from_numpy(belief.learner.advantage_draws(draws))[None])
        }
        groups["posterior"].update(dataset(advantage, {"source": agent.sources.names}))
    if transitions and belief.learner.replay.total:
        add_transitions(groups, belief, posterior, transitions)
    return container(agent, groups, "independent draws from the guide: R-hat and ESS say nothing of them")


def nuts(
    agent: BaseAgent,
    belief: Belief,
    obs: Any,
    draws: int,
    warmup: int,
    chains: int,
    progress: bool,
    **options: Any,
) -> Any:
    """Sample the posterior given the whole replay, with psi = 1; see `Agent.nuts`."""
    if min(draws, chains) < 1 or warmup < 0:
        raise ValueError(
            f"draws and chains must be positive and warmup not negative, got {draws}, {chains} and {warmup}."
        )
    batch, states, latent = (
        belief.learner.batch_at(belief.learner.replay.spread()),
        chosen_states(belief, obs),
        belief.sites.latent,
    )
    if discrete := [name for name, site in latent.items() if site["fn"].support.is_discrete]:
        raise ValueError(f"NUTS cannot sample the discrete site {discrete[0]!r}. Sum it out with a mixture.")
    guessed = belief.posterior(max(GUIDE_DRAWS, chains)).sites
    found, diverging = [], torch.zeros(chains, draws, dtype=torch.bool)
    for chain in range(chains):
        transforms = {name: _standardising(belief, name, guessed[name], chain) for name in latent}
        start = {name: transform(guessed[name][chain]) for name, transform in transforms.items()}
        kernel = NUTS(
            belief.inference.model, transforms=transforms, max_plate_nesting=belief.sites.nesting, **options
        )
        sampler = MCMC(kernel, draws, warmup, start, transforms=transforms, disable_progbar=not progress)
        with drawing_from(belief.generators(f"chain {chain}")[0]), belief.learner.true_gradients():
            sampler.run(batch)
        found.append(sampler.get_samples())
        diverging[chain, sampler._diagnostics[0]["divergences"]] = True
    sites = belief.completed({name: torch.cat([x[name] for x in found]) for name in latent}, chains * draws)
    groups = {
        "posterior": variables(agent, belief, sites, states, chains),
        "sample_stats": dataset({"diverging": ((), diverging)}),
        "constant_data": constants(agent, belief, states),
    }
    add_transitions(groups, belief, sites, DEFAULT_TRANSITIONS, chains)
    return container(agent, groups, "NUTS on the whole replay, with psi = 1")


def _standardising(belief: Belief, name: str, draws: Tensor, chain: int) -> Transform:
    """Unconstrain a site, in the guide's units: Pyro's adaptation expects scales near one."""
    unconstrain = biject_to(belief.sites.latent[name]["fn"].support).inv
    free = unconstrain(draws)
    centre, scale = free.mean(0), free.std(0)
    if name == SITE and belief.parts is not None:  # A chain keeps to the component that it starts in.
        own = belief.components(draws[chain, None])[0]
        _, centre, scale = (x[0, own] for x in belief.inference.guide.marginals())
    affine = AffineTransform(centre, torch.where(scale > 0, scale, 1.0), unconstrain.codomain.event_dim)
    return ComposeTransform([unconstrain, affine.inv])


def chosen_states(belief: Belief, obs: Any) -> Array:
    """Pack the user's observations, or pick some from the replay, giving ``(states, size)``."""
    spaces, replay = belief.learner.setup.spaces, belief.learner.replay
    if obs is not None:
        return spaces.pack_many(obs).reshape(-1, spaces.size)
    return replay.observations(DEFAULT_STATES)[0].astype(float) if replay.total else spaces.example[None]


def variables(agent: BaseAgent, belief: Belief, draws: Draws, states: Array, chains: int = 1) -> xr.Dataset:
    """Lay out the weights by block, any further sites, and ``q`` at `states`."""
    spaces, blocks = agent.spaces, belief.learner.blocks()
    labels: dict[str, Any] = {
        k: x for axes in blocks.values() for k, x in axes.items() if not isinstance(x, int)
    }
    shapes = [[x if isinstance(x, int) else len(x) for x in axes.values()] for axes in blocks.values()]
    pieces = draws.weights.split([math.prod(shape) for shape in shapes], dim=-1)
    found = {
        name + "_weight" * (name == "q"): (tuple(axes), piece.reshape(len(piece), *shape))
        for (name, axes), shape, piece in zip(blocks.items(), shapes, pieces, strict=True)
    }
    actions = None if spaces.discrete else agent.learner.greedy(states[None], None)
    values = belief.values(draws.weights.unsqueeze(1), states[None], actions)[:, 0]
    found["q"] = ("state", "action")[: values.dim() - 1], values
    if spaces.discrete:
        labels["action"] = np.arange(spaces.actions) + spaces.first_action
    taken = {*found, "td", "chain", "draw", *(axis for axes, _ in found.values() for axis in axes)}
    for site, values in draws.sites.items():
        if site != SITE:
            name = site.replace("/", "_") + "_site" * (site in taken)  # A slash means a group in netCDF.
            found[name] = tuple(f"{name}_dim_{axis}" for axis in range(values.dim() - 1)), values
    return dataset({name: (axes, x.unflatten(0, (chains, -1))) for name, (axes, x) in found.items()}, labels)


def add_transitions(
    groups: dict[str, xr.Dataset], belief: Belief, draws: Draws, most: int, chains: int = 1
) -> None:
    """Add what `plot_ppc_dist`, `loo` and `compare` need, for evenly spaced transitions of the replay.

    The datum ``td`` is a TD target's posterior mean. A replicate of it has a draw's TD error taken out,
    and an error from the likelihood put in.
    """
    replay, weights = belief.learner.replay, draws.weights.unsqueeze(1)
    steps = replay.steps(slots := replay.spread(most))
    errors = belief.errors(weights, slots)[:, 0]
    targets = (belief.values(weights, steps.obs, steps.action)[:, 0] + errors).mean(0)

    def by_transition(**found: Tensor) -> xr.Dataset:
        return dataset({name: (("transition",), x.unflatten(0, (chains, -1))) for name, x in found.items()})

    if (likelihood := belief.likelihood(draws, slots)) is None:
        groups["posterior_predictive"] = by_transition(td_residual=errors)
        logging.getLogger(__name__).warning(
            'This model gives no distribution for "td", so it has no log likelihood or predictive draws. '
            'Write its likelihood as pyro.sample("td", noise, obs=errors).'
        )
    else:
        groups["posterior_predictive"] = by_transition(
            td=targets - errors + likelihood[1], td_residual=errors
        )
        groups["log_likelihood"] = by_transition(td=likelihood[0].double())
    groups["observed_data"] = xr.Dataset(
        {"td": ("transition", targets.cpu().numpy())}, {"transition": np.arange(len(slots))}
    )
    groups["constant_data"]["reward"] = "transition", steps.reward[0]
    groups["constant_data"]["action_taken"] = _actions(belief, "transition", steps.action[0])


def _actions(belief: Belief, axis: str, packed: Array) -> tuple[tuple[str, ...], Array]:
    actions = belief.learner.setup.spaces.action_codec.unpack(packed).reshape(packed.shape)
    return (axis, "action_entry")[: packed.ndim], actions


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


def constants(agent: BaseAgent, belief: Belief, states: Array) -> xr.Dataset:
    """Record the states that ``q`` refers to, the action deployed in each, and the trust in each source."""
    found = {
        "observation": (("state", "entry"), states),
        "action_deployed": _actions(belief, "state", agent.learner.greedy(states[None], None)[0]),
        "trust": ("source", belief.learner.trust()[0]),
    }
    return xr.Dataset(found, {"state": np.arange(len(states)), "source": agent.sources.names})


def container(agent: BaseAgent, groups: dict[str, xr.Dataset], origin: str) -> xr.DataTree:
    """Join groups as ArviZ takes them. Attributes are text and numbers, as netCDF needs."""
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
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **groups})
