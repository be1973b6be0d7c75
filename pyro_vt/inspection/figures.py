"""The cheap figures behind a diagnosis, for all of a learner's runs at once."""

import numpy as np
import torch
from torch import Tensor

from pyro_vt.core.learner import BatchLearner
from pyro_vt.core.spaces import Array
from pyro_vt.inspection.belief import Belief
from pyro_vt.learners.posterior import PosteriorLearner

DRAWS, TRANSITIONS = 64, 256


def movement(belief: Belief) -> dict[str, Tensor]:
    """Compare the posterior's weights with the prior's, in the prior's standard deviations; by run."""
    mean, variance = _moments(*belief.learner.guide.marginals())
    figures = {}
    if (parts := belief.parts) is None:
        draws = belief.prior_weights(4 * DRAWS)
        prior_mean, prior_variance = draws.mean(0), draws.var(0)
    else:
        each = parts.variance if parts.factor is None else parts.variance + parts.factor.square().sum(-2)
        shares = parts.log_weights.exp()
        prior_mean, prior_variance = _moments(shares, parts.locs, each.sqrt())
        if shares.shape[-1] > 1:
            within = (shares.unsqueeze(-1) * each).sum(1)
            figures["weights_spread_in_component"] = (variance / within).sqrt().nanmean(-1)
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

    The Gibbs factor is a Gaussian likelihood of variance ``lam / 2`` for each TD error. So the
    model expects a mean error whose variance is that plus the error's variance under the posterior.
    """
    batch, weights = belief.learner.replay.everything(TRANSITIONS), belief.learner.sample_weights(DRAWS)
    after, before = (belief.values(x, batch.obs).flatten(2) for x in (weights, belief.prior_weights(DRAWS)))
    errors = belief.residuals(weights, batch)
    noise = torch.as_tensor(belief.model.lam).to(errors).view(-1, 1) / 2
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


def _root_mean(squares: Tensor) -> Tensor:
    return squares.mean(-1).sqrt()


@torch.no_grad()
def figures_of(learner: BatchLearner) -> dict[str, Array]:
    """Return `movement` and `evidence`, each of shape ``(runs,)``; nothing if there is no posterior."""
    if separate := getattr(learner, "learners", None):
        each = [figures_of(one) for one in separate]
        return {name: np.concatenate([one[name] for one in each]) for name in each[0]}
    if not isinstance(learner, PosteriorLearner) or not hasattr(learner, "source_weights"):
        return {}
    belief = Belief(learner)
    found = movement(belief) | (evidence(belief) if learner.replay.total else {})
    return {name: values.cpu().numpy() for name, values in found.items()}
