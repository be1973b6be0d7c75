"""The cheap figures behind a diagnosis, for all of a learner's runs at once."""

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from pyro_vt.algorithms.posterior import PosteriorLearner
from pyro_vt.analysis.belief import Belief
from pyro_vt.core.learner import BatchLearner
from pyro_vt.core.runtime import Scope
from pyro_vt.core.spaces import Array
from pyro_vt.models import Batch

DRAWS, TRANSITIONS = 64, 256


def movement(belief: Belief) -> dict[str, Tensor]:
    """Compare the posterior's weights with the prior's, in the prior's standard deviations; by run."""
    own_shares, locs, scales = belief.learner.guide.marginals()
    mean, variance = _moments(own_shares, locs, scales)
    figures = {}
    if (parts := belief.parts) is None:
        draws = belief.prior_weights(4 * DRAWS)
        prior_mean, prior_variance = draws.mean(0), draws.var(0)
    else:
        each = parts.variance if parts.factor is None else parts.variance + parts.factor.square().sum(-2)
        shares = parts.log_weights.exp()
        prior_mean, prior_variance = _moments(shares, parts.locs, each.sqrt())
        if shares.shape[-1] > 1:
            runs = torch.arange(len(locs))
            top, each = (runs, own_shares.argmax(-1)), each.expand_as(parts.locs)
            nearest = ((locs[top].unsqueeze(1) - parts.locs).square() / each).sum(-1).argmin(-1)
            figures["weights_spread_in_component"] = (scales[top] / each[runs, nearest].sqrt()).nanmean(-1)
    return figures | {
        "weights_moved": ((mean - prior_mean).square() / prior_variance).nanmean(-1).sqrt(),
        "weights_spread": (variance / prior_variance).sqrt().nanmean(-1),
    }


def _moments(shares: Tensor, locs: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    shares = shares.unsqueeze(-1)
    mean = (shares * locs).sum(1)
    return mean, (shares * (scales.square() + (locs - mean.unsqueeze(1)).square())).sum(1)


def evidence(belief: Belief) -> dict[str, Tensor]:
    """Measure values and TD errors on a sample of the replay; by run.

    The Gibbs factor is a Gaussian likelihood for each TD error. So the model expects a mean error
    whose variance is that likelihood's, plus the error's own under the posterior.
    """
    batch, weights = belief.learner.replay.everything(TRANSITIONS), belief.learner.sample_weights(DRAWS)
    prior = belief.prior_weights(DRAWS)
    after, before = (belief.values(x, batch.obs).flatten(2) for x in (weights, prior))
    errors, noise = belief.residuals(weights, batch), _noise_variance(belief, prior[:1], batch)
    residual, expected = errors.mean(0), errors.var(0) + noise
    return {
        "values_moved": _root_mean((after.mean(0) - before.mean(0)).square()),
        "values_std": _root_mean(after.var(0)),
        "values_prior_std": _root_mean(before.var(0)),
        "residual": _root_mean(residual.square()),
        "residual_expected": _root_mean(expected),
        "residual_ratio": _root_mean(residual.square()) / _root_mean(expected),
        "coverage": (residual.square() <= 1.96**2 * expected).float().mean(-1),
    }


def _noise_variance(belief: Belief, weights: Tensor, batch: Batch) -> Tensor:
    """Read the likelihood's variance ``(runs, 1)`` off the ``"td"`` factor, whatever the units of lambda."""
    with Scope()(), poutine.block(), poutine.trace() as tracer:
        belief.model.score(weights, batch)
    factor = tracer.trace.nodes["td"]["fn"].log_factor.view(-1, 1)
    return belief.residuals(weights, batch)[0].square().mean(-1, keepdim=True) * batch.total / (-2 * factor)


def _root_mean(squares: Tensor) -> Tensor:
    return squares.mean(-1).sqrt()


@torch.no_grad()
def figures_of(learner: BatchLearner) -> dict[str, Array]:
    """Return `movement` and `evidence`, each of shape ``(runs,)``; nothing if there is no posterior."""
    if separate := getattr(learner, "learners", None):
        each = [figures_of(one) for one in separate]
        return {name: np.concatenate([one[name] for one in each]) for name in each[0]}
    if not isinstance(learner, PosteriorLearner):
        return {}
    belief = Belief(learner)
    found = movement(belief) | (evidence(belief) if learner.replay.total else {})
    return {name: values.cpu().numpy() for name, values in found.items()}
