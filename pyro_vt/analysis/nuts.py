"""A second opinion: Pyro's NUTS on the agent's own model."""

from typing import TYPE_CHECKING, Any

import torch
from pyro.infer import MCMC, NUTS
from torch.distributions import AffineTransform, ComposeTransform, Transform, biject_to

from pyro_vt.algorithms.particles import drawing_from
from pyro_vt.analysis import containers
from pyro_vt.analysis.belief import Belief
from pyro_vt.guides import SITE

if TYPE_CHECKING:
    from pyro_vt.agent import Agent

GUIDE_DRAWS = 100


def nuts(
    agent: "Agent", obs: Any, draws: int, warmup: int, chains: int, progress: bool, **options: Any
) -> Any:
    """Sample the posterior given the whole replay, with psi = 1; see `Agent.nuts`."""
    if min(draws, chains) < 1 or warmup < 0:
        raise ValueError(
            f"draws and chains must be positive and warmup not negative, got {draws}, {chains} and {warmup}."
        )
    belief = Belief(agent.posterior)
    batch, states, latent = belief.batch(), containers.chosen_states(agent, obs), belief.particles.latent
    if discrete := [name for name, site in latent.items() if site["fn"].support.is_discrete]:
        raise ValueError(f"NUTS cannot sample the discrete site {discrete[0]!r}. Sum it out with a mixture.")
    guessed = belief.posterior(max(GUIDE_DRAWS, chains)).sites
    found, diverging = [], torch.zeros(chains, draws, dtype=torch.bool)
    for chain in range(chains):
        transforms = {name: _standardising(belief, name, guessed[name], chain) for name in latent}
        start = {name: transform(guessed[name][chain]) for name, transform in transforms.items()}
        kernel = NUTS(
            belief.model, transforms=transforms, max_plate_nesting=belief.particles.nesting, **options
        )
        sampler = MCMC(kernel, draws, warmup, start, transforms=transforms, disable_progbar=not progress)
        with drawing_from(belief.generators(f"chain {chain}")[0]), torch.enable_grad():
            sampler.run(batch)
        found.append(sampler.get_samples())
        diverging[chain, sampler._diagnostics[0]["divergences"]] = True
    sites = belief.completed({name: torch.cat([x[name] for x in found]) for name in latent}, chains * draws)
    groups = {
        "posterior": containers.variables(agent, belief, sites, states, chains),
        "sample_stats": containers.dataset({"diverging": ((), diverging)}),
        "constant_data": containers.constants(agent, states),
    }
    return containers.container(agent, groups, "NUTS on the whole replay, with psi = 1")


def _standardising(belief: Belief, name: str, draws: torch.Tensor, chain: int) -> Transform:
    """Unconstrain a site, in the guide's units: Pyro's adaptation expects scales near one."""
    unconstrain = biject_to(belief.particles.latent[name]["fn"].support).inv
    free = unconstrain(draws)
    centre, scale = free.mean(0), free.std(0)
    if name == SITE and belief.parts is not None:  # A chain keeps to the component that it starts in.
        own = belief.components(draws[chain, None])[0]
        _, centre, scale = (x[0, own] for x in belief.learner.guide.marginals())
    affine = AffineTransform(centre, torch.where(scale > 0, scale, 1.0), unconstrain.codomain.event_dim)
    return ComposeTransform([unconstrain, affine.inv])
