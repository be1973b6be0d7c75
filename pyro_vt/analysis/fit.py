"""How well one run's guide fits the posterior that its model defines."""

import math

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor
from torch.distributions import biject_to

from pyro_vt.analysis.belief import Belief
from pyro_vt.analysis.figures import TRANSITIONS
from pyro_vt.guides import SITE

KHAT_DRAWS = 2_000
FLAT_RATIOS = 0.05
"""Log ratios that vary less than this have no tail to fit: the guide is all but exact."""


def relative_width(belief: Belief) -> float:
    """Estimate the guide's width as a multiple of the posterior's, on average over directions.

    By Stein's identity, ``-cov(w, d log p / dw)`` is one for each weight under the posterior p. Under
    a Gaussian guide it is the guide's variance times p's curvature. It needs no density from the
    guide, and grows more precise with the dimension. NaN means that p is not curved like a peak here.
    """
    count = min(max(20_000 // belief.model.q.size, 48), 1_000)
    latent = belief.particles.latent
    sites = {name: x.clone() for name, x in belief.posterior(count).sites.items() if name in latent}
    free = {
        name: sites[name].requires_grad_()
        for name in sites
        if _unbounded(latent[name]["fn"].support, sites[name])
    }
    if not free:
        return math.nan
    with torch.enable_grad():
        slopes = torch.autograd.grad(
            belief.log_joint(sites, belief.batch(TRANSITIONS)).sum(), list(free.values())
        )
    points, slope = (
        torch.cat([x.detach().reshape(count, -1) for x in xs], 1).double() for xs in (free.values(), slopes)
    )
    # The identity holds about each component's own mean, and the gaps between them would only add noise.
    groups = belief.components(sites[SITE].detach()) if SITE in sites else torch.zeros(count)
    total = 0.0
    for group in groups.unique():
        own = points[groups == group]
        total -= float(((own - own.mean(0)) * slope[groups == group]).sum())
    square = total / max(count - len(groups.unique()), 1) / points.shape[1]
    return math.sqrt(square) if square >= 0 else math.nan


def _unbounded(support: torch.distributions.constraints.Constraint, values: Tensor) -> bool:
    return not support.is_discrete and torch.equal(biject_to(support).inv(values), values)


@torch.no_grad()
def guide_khat(belief: Belief) -> float:
    """Compute `pareto_khat` for the guide against the posterior given the whole replay."""
    draws = belief.posterior(KHAT_DRAWS, scored=True)
    assert draws.log_prob is not None
    return pareto_khat(belief.log_joint(draws.sites, belief.batch()) - draws.log_prob)


def pareto_khat(log_ratios: Tensor) -> float:
    """Fit the shape of the importance ratios' upper tail, as Pareto-smoothed importance sampling does.

    Returns:
        Minus infinity if the ratios are flat, and infinity if a handful of them carry all the weight.
    """
    if log_ratios.std() < FLAT_RATIOS:
        return -math.inf
    count = len(log_ratios)
    largest = log_ratios.double().topk(math.ceil(min(count / 5, 3 * math.sqrt(count))) + 1).values
    ratios = (largest - largest[0]).exp()
    excess = (ratios - ratios[-1])[ratios > ratios[-1]]
    shape = fit_generalized_pareto(excess.cpu())[0] if len(excess) >= 10 else math.inf
    return shape if math.isfinite(shape) else math.inf
