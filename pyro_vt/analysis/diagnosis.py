"""What an agent believes and how far to credit it, in figures and then in plain words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor
from torch.distributions import biject_to

from pyro_vt.algorithms.fvt import FVTLearner
from pyro_vt.algorithms.q_learner import QLearner
from pyro_vt.analysis.belief import Belief, PosteriorLearner, value_draws
from pyro_vt.core import display as markup
from pyro_vt.core.learner import BatchLearner, Separately, Steps
from pyro_vt.core.memory import actions_of
from pyro_vt.core.spaces import Array
from pyro_vt.guides import SITE

DRAWS, TRANSITIONS = 64, 256
KHAT_DRAWS = 2_000
FLAT_RATIOS = 0.05
"""Log ratios that vary less than this have no tail to fit: the guide is all but exact."""
LATEST, LATEST_NUMBERS = 2_048, 2**22
"""Predictions are checked on this many of the latest transitions, or on those that hold this many numbers."""
MOST_GROUPS, LEAST_GROUP = 32, 8
"""They are checked in groups of like states and actions, each of at least this many transitions."""
KHAT_LIMIT, WIDTH_FACTOR, RESIDUAL_FACTOR = 0.7, 1.4, 2.0
LEAST_COVERAGE, BY_CHANCE = 0.7, 0.02
"""Intervals of 90% fail if they hold less often than this, by more than sound ones would by this chance."""
KHAT_MOST_DIMENSIONS = 100
"""Beyond this, k-hat condemns even a guide whose deviations are each just 10% too small."""
KHAT_MOST_TRANSITIONS = 2_000


class Finding(NamedTuple):
    """One answer, and whether it calls for attention."""

    text: str
    flagged: bool = False


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The outcome of `Agent.diagnose`. Print it, or let a notebook show it.

    Attributes:
        findings: Answers under ``sources``, ``dynamics``, ``movement``, ``residuals``,
            ``predictions`` and ``guide``, as far as the method has any.
        figures: The numbers behind them: ``dynamics_horizon`` and ``dynamics_error``; ``weights_moved`` and
            ``weights_spread``, in the prior's standard deviations; ``values_moved`` and ``values_std`` of
            the actions taken; the root mean square TD error ``residual``, its ``residual_ratio`` to what the
            model expects, and the ``coverage`` of its 95% interval; ``return_error``, ``return_bias`` and
            the ``return_coverage`` of 90% intervals; and the guide's ``width`` and ``khat``.
        trust: The reliance on each source, most first.
    """

    findings: Mapping[str, Finding]
    figures: Mapping[str, float]
    trust: Mapping[str, float]

    @property
    def flagged(self) -> list[str]:
        """The topics that call for attention."""
        return [topic for topic, finding in self.findings.items() if finding.flagged]

    def _rows(self) -> dict[str, str]:
        return {topic.capitalize() + " (!)" * x.flagged: x.text for topic, x in self.findings.items()}

    def __repr__(self) -> str:
        rows = self._rows().items()
        return "\n".join(
            fill(text, 100, initial_indent=f"{topic:15}", subsequent_indent=" " * 15) for topic, text in rows
        )

    def _repr_html_(self) -> str:
        return markup.card("Diagnosis", markup.facts(self._rows()))


def diagnose(learner: QLearner, trust: Mapping[str, float], khat: bool | None) -> Diagnosis:
    """Examine a one-run learner; see `Agent.diagnose`."""
    figures = {name: float(values[0]) for name, values in figures_of(learner).items()}
    findings = {"sources": sources_finding(trust)} if trust else {}
    if not isinstance(learner, PosteriorLearner):
        findings["predictions"] = _check_predictions(learner, figures)
        findings["guide"] = Finding("This method keeps no posterior, so it cannot say how sure it is.")
        return Diagnosis(findings, figures, trust)
    if isinstance(learner, FVTLearner):
        findings["deployed"] = Finding(f"predict, evaluate and export follow {learner.deployment.name(0)}.")
        findings["dynamics"] = _check_dynamics(learner, figures)
    findings["movement"] = movement_finding(figures)
    if not learner.replay.total:
        nothing = Finding("Nothing to judge by: the agent has seen no transitions yet.")
        return Diagnosis(
            findings | dict.fromkeys(("residuals", "predictions", "guide"), nothing), figures, trust
        )
    belief = Belief(learner)
    dimensions = sum(site["value"].numel() for site in belief.sites.latent.values())
    figures["width"] = relative_width(belief)
    skipped = ""
    if figures["width"] == 0 or khat is False:
        skipped = "PSIS k-hat was not computed."
    elif dimensions > KHAT_MOST_DIMENSIONS and not khat:
        skipped = f"PSIS k-hat is left out: in {dimensions:,} dimensions it fails even good guides."
    elif len(learner.replay) > KHAT_MOST_TRANSITIONS and not khat:
        skipped = "PSIS k-hat reads the whole replay, which is long; diagnose(khat=True) computes it."
    else:
        figures["khat"] = guide_khat(belief)
    psi = getattr(learner.model, "psi", 1.0)
    findings |= {
        "residuals": residuals_finding(figures),
        "predictions": _check_predictions(learner, figures),
        "guide": guide_finding(figures, skipped, psi, not learner.inference.closed_form),
    }
    return Diagnosis(findings, figures, trust)


def _check_dynamics(learner: FVTLearner, figures: dict[str, float]) -> Finding:
    """Add the measured errors of the model of the dynamics, and say how far ahead it can be believed."""
    if not learner.ahead:
        cause = "lookahead is 0" if not learner.settings.lookahead else "the observations are too large"
        return Finding(f"The agent does not look ahead, since {cause}.")
    ahead = learner.ahead[0]
    if ahead.sparse:
        return Finding("Rewards are too rare to plan for, so the agent corrects the sources' values instead.")
    if not ahead.dynamics.fitted:
        return Finding("There are too few transitions to model yet.")
    horizon, error, *_ = ahead.accuracy
    figures |= {"dynamics_horizon": horizon, "dynamics_error": error}
    if not ahead.useful:
        return Finding("The model cannot predict two steps ahead, so the agent does not plan in it.")
    most = ", the most that are asked of it" * (horizon == learner.settings.lookahead)
    return Finding(
        f"The model can be believed for {horizon} steps{most}, whose return it misses by about {error:.2g}."
    )


def _check_predictions(learner: QLearner, figures: dict[str, float]) -> Finding:
    """Add the figures of `predictions`, where the learner predicts discounted returns, and judge them."""
    if getattr(learner.settings, "criterion", None) == "average":
        return Finding(
            "Under the average-reward criterion, Q-values predict no return that could be checked."
        )
    if not isinstance(learner, PosteriorLearner):
        source = learner.deployed(0)
        if source.q is None and source.critic is None:
            return Finding(f"The deployed policy, {source.name}, has no Q-values to check against returns.")
    figures |= predictions(learner)
    return predictions_finding(figures)


@torch.no_grad()
def figures_of(learner: BatchLearner) -> dict[str, Array]:
    """Return `movement` and `evidence`, each of shape ``(runs,)``; nothing if there is no posterior."""
    if isinstance(learner, Separately):
        each = [figures_of(one) for one in learner.learners]
        return {name: np.concatenate([one[name] for one in each]) for name in each[0]}
    if not isinstance(learner, PosteriorLearner):
        return {}
    belief = Belief(learner)
    found = movement(belief) | (evidence(belief) if learner.replay.total else {})
    return {name: values.cpu().numpy() for name, values in found.items()}


def movement(belief: Belief) -> dict[str, Tensor]:
    """Compare the posterior's weights with the prior's, in the prior's standard deviations; by run."""
    own_shares, locs, scales = belief.inference.guide.marginals()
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
    """Measure the values of the actions taken, and their TD errors, on a sample of the replay; by run.

    The model expects a mean error to have its likelihood's variance, plus its own under the posterior.
    """
    learner, weights = belief.learner, belief.weights(DRAWS)
    steps = learner.replay.steps(slots := learner.replay.spread(TRANSITIONS))
    after, before = (
        belief.values(x, steps.obs, steps.action) for x in (weights, belief.prior_weights(DRAWS))
    )
    errors, noise = belief.errors(weights, slots), learner.td_noise(learner.batch_at(slots)).square()
    if belief.inference.model is not learner.model and (
        own := belief.likelihood(belief.posterior(DRAWS), slots)
    ):
        noise = own[1].var()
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


def predictions(learner: Any) -> dict[str, float]:
    """Compare one run's Q-values with the discounted returns that followed; nothing if those are too few.

    A return is completed by the agent's own values where its episode was cut short, and where a later action
    was not the greedy one. What it then exceeds its Q-value by is the discounted sum of the TD errors after
    it, whose expectation under the true values is zero, whoever acted. One return is too noisy to judge by,
    so like states and actions are averaged, and the interval is widened by the noise that remains.
    """
    replay, setup = learner.replay, learner.setup
    latest = min(LATEST, max(LATEST_NUMBERS // (setup.spaces.inputs + setup.spaces.actions), 4 * LEAST_GROUP))
    slots = np.concatenate([replay.logged_slots, replay.lived_slots])[-latest:]
    if len(slots) < 4 * LEAST_GROUP:
        return {}
    steps = replay.steps(slots).take(0)
    now, later = np.split(
        value_draws(
            learner,
            np.concatenate([steps.obs, steps.next_obs]),
            np.concatenate([steps.action, _best_next(learner, steps)]),
            DRAWS,
        ),
        2,
        axis=1,
    )
    errors = steps.reward + setup.gamma * ~steps.terminated * later - now
    # How much each TD error adds to each group's mean excess of return over Q-value, (n, groups).
    shares = _groups(
        np.hstack([setup.spaces.encode(steps.obs), setup.spaces.action_codec.encode(steps.action)])
    )
    follows = ~(steps.terminated | steps.truncated)[:-1] & (steps.next_obs[:-1] == steps.obs[1:]).all(-1)
    for row in np.flatnonzero(follows).tolist():
        shares[row + 1] += setup.gamma * shares[row]
    excess = errors @ shares
    mean, variance, noise = excess.mean(0), excess.var(0), errors.mean(0) ** 2 @ shares**2
    figures = {"return_bias": mean.mean(), "return_error": np.sqrt(np.mean(mean**2))}
    if isinstance(learner, PosteriorLearner):
        figures["return_std"], figures["return_noise"] = np.sqrt(variance.mean()), np.sqrt(noise.mean())
        figures["return_coverage"] = np.mean(mean**2 <= 1.645**2 * (variance + noise))
    return {name: float(x) for name, x in figures.items()} | {"return_groups": shares.shape[1]}


def _best_next(learner: Any, steps: Steps) -> Array:
    """Return the action of highest value after each transition, or where none is known the deployed one."""
    allowed = None if steps.next_allowed is None else steps.next_allowed[None]
    spaces = learner.setup.spaces
    if isinstance(learner, FVTLearner) and not spaces.discrete:  # Its values know nothing of a look-ahead.
        return actions_of(learner.deployment.policies[0], spaces, steps.next_obs, steps.next_allowed, None)
    if not isinstance(learner, PosteriorLearner) or not spaces.discrete:
        return learner.greedy(steps.next_obs[None], allowed)[0]
    values = Belief(learner).mean_values(steps.next_obs[None])[None]
    return spaces.action_codec.choose(values, allowed)[0]


def _groups(points: Array) -> Array:
    """Gather rows round evenly spaced ones. Give ``(n, groups)`` weights that average each sizeable group."""
    spread = points.std(0)
    points = (points - points.mean(0)) / np.where(spread > 0, spread, 1)
    count = min(len(points) // (2 * LEAST_GROUP), MOST_GROUPS)
    centres = points[np.linspace(0, len(points) - 1, count).astype(int)]
    members = np.eye(count)[((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)]
    members = members[:, members.sum(0) >= LEAST_GROUP]
    return members / members.sum(0)


def relative_width(belief: Belief) -> float:
    """Estimate the guide's width as a multiple of the posterior's, on average over directions.

    By Stein's identity, ``-cov(w, d log p / dw)`` is one for each weight under the posterior p. Under
    a Gaussian guide it is the guide's variance times p's curvature. It needs no density from the
    guide, and grows more precise with the dimension. NaN means that p is not curved like a peak here.
    """
    count = min(max(20_000 // belief.sites.size, 48), 1_000)
    latent = belief.sites.latent
    sites = {name: x for name, x in belief.posterior(count).sites.items() if name in latent}
    free = [name for name in sites if _unbounded(latent[name]["fn"].support, sites[name])]
    if not free:
        return math.nan
    slots, slopes = belief.learner.replay.spread(TRANSITIONS), []
    for piece in belief.pieces(sites, len(slots)):
        leaves = {name: piece[name].clone().requires_grad_() for name in free}
        slopes.append(
            _side_by_side(
                torch.autograd.grad(belief.log_joint(piece | leaves, slots).sum(), [*leaves.values()])
            )
        )
    points, slope = _side_by_side([sites[name] for name in free]), torch.cat(slopes)
    # The identity holds about each component's own mean, and the gaps between them would only add noise.
    groups = belief.components(sites[SITE]) if SITE in sites else torch.zeros(count)
    total = 0.0
    for group in groups.unique():
        own = points[groups == group]
        total -= float(((own - own.mean(0)) * slope[groups == group]).sum())
    square = total / max(count - len(groups.unique()), 1) / points.shape[1]
    return math.sqrt(square) if square >= 0 else math.nan


def _side_by_side(draws: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(len(x), -1) for x in draws], dim=1).double()


def _unbounded(support: torch.distributions.constraints.Constraint, values: Tensor) -> bool:
    return not support.is_discrete and torch.equal(biject_to(support).inv(values), values)


@torch.no_grad()
def guide_khat(belief: Belief) -> float:
    """Compute `pareto_khat` for the guide against the posterior given the whole replay."""
    draws = belief.posterior(KHAT_DRAWS, scored=True)
    return pareto_khat(belief.log_joint(draws.sites, belief.learner.replay.spread()) - draws.log_prob)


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


def sources_finding(trust: Mapping[str, float]) -> Finding:
    """Name the sources relied on, given their shares in falling order."""
    shares, unspent = list(trust.values()), max(1 - sum(trust.values()), 0)
    rest = f" {unspent:.0%} of its trust goes to no source." if unspent >= 0.005 else ""
    if len(shares) > 1 and max(shares) < 1.25 * min(shares) and unspent < 0.5:
        return Finding(f"The agent relies on all {len(shares)} sources about alike.{rest}")
    leaders = ", ".join(f"{name} ({share:.0%})" for name, share in list(trust.items())[:3] if share >= 0.005)
    if unspent >= 0.5:
        return Finding(
            f"The agent has mostly let go of its sources.{rest}" + (leaders and f" It keeps {leaders}.")
        )
    return Finding(f"The agent relies most on {leaders or 'no single source'}.{rest}")


def movement_finding(figures: Mapping[str, float]) -> Finding:
    """Say how far the posterior has moved and contracted."""
    text = (
        f"The weights have moved {figures['weights_moved']:.2f} prior standard deviations from the prior's "
        f"mean, and their spread is {_percent(figures['weights_spread'])} of the prior's"
    )
    within = figures.get("weights_spread_in_component")
    text += "." if within is None else f" ({_percent(within)} within the leading component)."
    if within is not None and within <= 1 < figures["weights_spread"]:
        text += " The spread has grown because the posterior's components disagree."
    if "values_moved" in figures:
        text += (
            f" At visited states, Q-values have moved by {figures['values_moved']:.2g}, and their standard "
            f"deviation is {figures['values_std']:.2g}, against {figures['values_prior_std']:.2g} "
            "under the prior."
        )
    return Finding(text)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def residuals_finding(figures: Mapping[str, float]) -> Finding:
    """Judge the TD errors against the size that the model expects of them."""
    ratio = figures["residual_ratio"]
    text = (
        f"TD errors (root mean square {figures['residual']:.2g}) are {ratio:.2g} times the size that the "
        f"model expects, and {figures['coverage']:.0%} lie within its 95% interval."
    )
    if not ratio <= RESIDUAL_FACTOR:
        advice = "The agent is overconfident: its standard deviations understate its errors."
        return Finding(f"{text} {advice} Noisy transitions cause this, as does a task not yet learned.", True)
    if ratio < 1 / RESIDUAL_FACTOR:
        return Finding(f"{text} The agent is more cautious than its errors call for.")
    return Finding(
        f"{text} That size is within a factor of {RESIDUAL_FACTOR:g}, which is no cause for alarm."
    )


def predictions_finding(figures: Mapping[str, float]) -> Finding:
    """Judge the Q-values, and their intervals if they have any, by the returns that followed."""
    if "return_error" not in figures:
        return Finding("Too few transitions to check the Q-values against returns.")
    groups, bias = round(figures["return_groups"]), figures["return_bias"]
    text = (
        f"The returns that followed differ from the Q-values by {figures['return_error']:.2g} (root mean "
        f"square over {groups} {'group' if groups == 1 else 'groups'} of like states and actions), and on "
        f"average lie {abs(bias):.2g} {'above' if bias > 0 else 'below'} them."
    )
    if (coverage := figures.get("return_coverage")) is None:
        return Finding(f"{text} This method gives no intervals to check.")
    text += f" The 90% intervals, widened by the returns' noise, hold them in {coverage:.0%} of the groups."
    held = round(coverage * groups)
    chance = sum(math.comb(groups, k) * 0.9**k * 0.1 ** (groups - k) for k in range(held + 1))
    if coverage < LEAST_COVERAGE and (chance < BY_CHANCE or not held):
        return Finding(
            f"{text} The intervals fail: do not rely on the standard deviations of q_values.", True
        )
    if figures["return_noise"] > 2 * figures["return_std"]:
        text += (
            " That noise is most of their width, so this says little of intervals as narrow as the agent's."
        )
    return Finding(text)


def guide_finding(figures: Mapping[str, float], skipped: str, psi: float, sampled: bool) -> Finding:
    """Judge the guide by its width and k-hat. `skipped` says why k-hat is missing, if it is."""
    width = figures["width"]
    flagged = not 1 / WIDTH_FACTOR <= width <= WIDTH_FACTOR
    if width == 0:
        sentences = ["The guide is too narrow: it is a single point, and says nothing of uncertainty."]
    elif math.isnan(width):
        sentences = ["The guide's width cannot be judged, as it does not sit on a peak of the posterior."]
    else:
        verdict = (
            "has about the right width" if not flagged else "is too narrow" if width < 1 else "is too wide"
        )
        sentences = [f"The guide {verdict}: {width:.2f} times what the posterior's curvature calls for."]
        if flagged:
            sentences.append("More updates, or larger steps on its covariance, would bring it nearer.")
    if (khat := figures.get("khat")) is None:
        sentences.append(skipped)
    elif khat == -math.inf:
        sentences.append(
            "Its density matches the posterior's wherever it draws, so PSIS k-hat has no tail to fit."
        )
    elif khat <= KHAT_LIMIT:
        sentences.append(f"PSIS k-hat is {khat:.2f}, within the limit of {KHAT_LIMIT}.")
    else:
        flagged = True
        sentences.append(
            f"PSIS k-hat is {khat:.2f}, above the limit of {KHAT_LIMIT}: it misses part of the posterior."
        )
    if flagged and psi < 1:
        sentences.append(f"With psi = {psi:g} the updates do not aim at exactly this posterior.")
    if sampled:
        sentences.append(
            "It is trained by sampled SVI, as its KL divergence from the prior has no closed form."
        )
    sentences.append("No check here can see a mode that the guide never visits.")
    return Finding(" ".join(sentences), flagged)
