"""The belief about returns: a run's record of trials, and the posterior that `ReturnsModel` gives it."""

from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from scipy.spatial.distance import cdist
from scipy.special import log_ndtr, softmax

from pyro_vt.algorithms.fvt.trials import Trial
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import Evidence, ReturnsModel

AS_IT_IS, CORRECTED, LOOKING_AHEAD = range(3)
"""The kinds of candidate."""
MOST_TRIALS = 48
"""The trials that are remembered."""
SPREAD = 0.3
"""The guess at how far apart the policies' returns lie, as a share of the return scale."""
LUCK = 0.6
"""How much of a trial's advantage its first and last states may still explain, in amplitudes."""
CHANGED = 3
"""So many trials in a row, each so many standard deviations from the earlier ones, show a changed plant."""
RELUCTANCE, FORGIVEN = 2.0, 0.05
"""Log odds for each stake that learning has lost beyond the first, and the stakes that a trial forgives."""
NOISES = 1.5
"""The return scale is at least this many times the noise in a trial's advantage."""
GRID = np.geomspace(2.0**-7, 2.0**5, 25)
"""Multiples of the guess at which those two are integrated."""
HUGE = 1e100
"""Stands for infinity where it may be squared."""


class Policies(NamedTuple):
    """Policies along a leading axis, described as in `Evidence`."""

    members: Array
    kind: Array
    trained: Array
    frozen: Array
    step: Array

    def take(self, rows: Any) -> Policies:
        """Select some."""
        return Policies._make(field[rows] for field in self)

    def unaided(self) -> Policies:
        """Put the blend that it improves on in each look-ahead's place."""
        looks = self.kind == LOOKING_AHEAD
        kind, trained = np.where(looks, AS_IT_IS, self.kind), np.where(looks, 1, self.trained)
        return self._replace(kind=kind, trained=trained, frozen=self.frozen & ~looks)

    def fixed(self) -> Policies:
        """Describe snapshots of them."""
        return self._replace(frozen=np.ones_like(self.frozen))

    def snapshots(self, kind: int) -> Array:
        """Say which are snapshots of one kind of policy."""
        return self.frozen & (self.kind == kind)

    def joined(self, *others: Policies) -> Policies:
        """Append others."""
        return Policies._make(map(np.concatenate, zip(self, *others, strict=True)))


def same(first: Policies, second: Policies) -> Array:
    """Say which of two sets of policies are one and the same, ``(first, second)``."""
    alike = cdist(first.members, second.members) < 1e-6
    for name in ("kind", "trained", "frozen"):
        alike &= getattr(first, name)[:, None] == getattr(second, name)
    return alike


class Outlook(NamedTuple):
    """What a model of the dynamics expects.

    Attributes:
        imagined: The return in it of each source and of the logged controller, less the best one's, and
            shrunk for its errors.
        possible: Whether there is any looking ahead.
        clarity: From 0 to 1, how far the gains that plans promise stand out from its measured errors.
        gain: What looking ahead adds to a return.
        credible: Whether that gain stands well clear of the model's errors.
    """

    imagined: Array
    possible: bool = False
    clarity: float = 0.0
    gain: float = 0.0
    credible: bool = False

    def expected(self, policies: Policies) -> Array:
        """Give what it adds to the prior mean of some policies' returns."""
        imagined = policies.members @ self.imagined * (policies.kind != CORRECTED)
        return imagined + self.gain * (policies.kind == LOOKING_AHEAD)


class Context(NamedTuple):
    """What one run's trials are read by.

    Attributes:
        step: The transitions that it has lived.
        trained: Those and its logs' rows.
        weights: Of the sources' values in the reference value.
        offset: Of that value.
        td: The log likelihood of the TD errors under each source, and under none.
        stake: The return that is at stake in an episode.
        scale: That, or more where luck alone moves a return by more.
        promised: Whether the reference value is the return that the sources expect.
        anchored: Whether a termination has also fixed its level, which is otherwise fitted to the rewards.
        ceiling: What the greatest reward so far would add up to at every step, if that is positive.
        outlook: Of its model of the dynamics.
    """

    step: int
    trained: int
    weights: Array
    offset: float
    td: Array
    stake: float
    scale: float
    promised: bool
    anchored: bool
    ceiling: float
    outlook: Outlook


class Record:
    """One run's latest trials.

    Attributes:
        policies: The policy of each.
        trials: What each earned.
        total: How many there have ever been.
        practice: How many whole episodes' worth there have ever been of policies that learn.
    """

    def __init__(self, example: Policies) -> None:
        self.policies, self.total, self.practice = example.take(slice(0)), 0, 0.0
        none, change = np.zeros(0), np.zeros((0, example.members.shape[1] - 1))
        self.trials = Trial(none, change, none, none, none > 0)

    def __len__(self) -> int:
        return len(self.policies.kind)

    def add(self, policy: Policies, trial: Trial, context: Context, kept: Policies) -> bool:
        """Remember a trial, and say whether it shows that the plant has changed.

        It has if the policy is a blend as it is, and its last few fresh trials lie far to one side of its
        earlier ones. What came before them is then forgotten. Otherwise the oldest trial of the most tried
        policy makes room, and all that learn count as one policy there, except `kept`.
        """
        self.total += 1
        self.practice += float(trial.weight @ (policy.kind == CORRECTED))
        self.policies = self.policies.joined(policy)
        self.trials = Trial._make(map(np.concatenate, zip(self.trials, trial, strict=True)))
        own = np.flatnonzero(same(self.policies, policy)[:, 0] & self.trials.fresh)
        rows, changed = np.arange(len(self)), False
        if policy.kind[0] == AS_IT_IS and trial.fresh[0] and len(own) > 2 * CHANGED:
            earlier, latest = np.split(
                self.trials.advantage(context.weights, context.offset)[own], [-CHANGED]
            )
            moved = (latest - earlier.mean()) / max(CHANGED * earlier.std(), SPREAD * context.scale)
            changed = bool((moved > 1).all() or (moved < -1).all())
        if changed:
            rows = rows[own[1 - CHANGED] :]  # The first of them may straddle the change.
        elif len(rows) > MOST_TRIALS:
            learned = (self.policies.kind > AS_IT_IS) & ~same(self.policies, kept)[:, 0]
            crowd = np.where(learned, learned.sum(), same(self.policies, self.policies).sum(1))
            rows = np.delete(rows, (crowd + ~self.trials.fresh / 2).argmax())
        self.keep(rows)
        return changed

    def keep(self, rows: Array) -> None:
        """Forget the other trials."""
        self.policies, self.trials = self.policies.take(rows), Trial._make(x[rows] for x in self.trials)

    def fresh(self) -> Record:
        """Give the record without the trials that took over in the middle of an episode."""
        record = copy(self)
        record.keep(self.trials.fresh)
        return record

    def _finite_advantages(self, context: Context) -> Array:
        return np.nan_to_num(self.trials.advantage(context.weights, context.offset)).clip(-HUGE, HUGE)

    def advantages(self, context: Context) -> tuple[Array, float]:
        """Give each trial's advantage, and the mean one of the best blend."""
        if not len(self):
            return np.zeros(0), 0.0
        advantage = self._finite_advantages(context)
        # One disaster must not drown the differences among ordinary trials.
        middle = np.median(advantage)
        ordinary = max(2 * context.scale, 3 * np.median(abs(advantage - middle)))
        advantage = middle + ordinary * np.arcsinh((advantage - middle) / ordinary)
        return advantage, self._best(
            advantage - context.outlook.expected(self.policies), self.policies.unaided(), 0.0
        )

    def _best(self, values: Array, policies: Policies, otherwise: float) -> float:
        """Average a value of each trial by blend, and give the highest mean."""
        counted = same(policies, policies)[policies.kind == AS_IT_IS] * self.trials.weight
        return float((counted @ values / counted.sum(1)).max()) if len(counted) else otherwise

    def headroom(self, context: Context) -> float:
        """Give how far the best blend falls short of the ceiling and of any promise, from 0 to 1.

        Sources that make a promise are taken to keep it until they have had a trial without looking ahead.
        """
        if context.promised and (self.policies.kind == LOOKING_AHEAD).all():
            return 0.0
        lead = self.trials.earned / self.trials.share - context.ceiling
        lead = np.maximum(lead, self.advantages(context)[0]) if context.anchored else lead
        return float(np.clip(-self._best(lead, self.policies, -HUGE) / (SPREAD**2 * context.scale), 0, 1))

    def reluctance(self, kind: int, context: Context) -> float:
        """Give the log odds against trying a kind of policy that learns, for what its mistakes can cost.

        They grow with what its trials have lost beside the best blend, and where luck outweighs the stake.
        """
        advantage = self._finite_advantages(context)
        lost = self.trials.share * (self._best(advantage, self.policies, -HUGE) - advantage)
        debt = lost @ (self.policies.kind == kind) / context.stake - 1 - FORGIVEN * self.total
        # Large TD errors are luck only if the blends' returns vary. Otherwise they are there to be learned.
        steady = advantage[(self.policies.kind == AS_IT_IS) & self.trials.fresh]
        luck = np.clip(NOISES * steady.std() if len(steady) > 2 else HUGE, context.stake, context.scale)
        return RELUCTANCE * float(max(debt, 0) + np.log(luck / context.stake))

    def luck(self, context: Context) -> Array:
        """Standardise each source's values at the trials' ends, which the reference may weigh wrongly."""
        ends = np.nan_to_num(self.trials.change / self.trials.share[:, None]).clip(-HUGE, HUGE)
        if not len(self):
            return ends
        ends -= np.average(ends, 0, self.trials.weight)
        variance = np.average(ends**2, 0, self.trials.weight) + (SPREAD**2 * context.scale) ** 2
        return LUCK * ends / np.sqrt(variance * ends.shape[1])

    def state_dict(self) -> State:
        """Return the trials."""
        return {
            "policies": list(self.policies),
            "trials": list(self.trials),
            "counts": [self.total, self.practice],
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.policies, self.trials = Policies(*state["policies"]), Trial(*state["trials"])
        self.total, self.practice = state["counts"]


class ReturnsPosterior(NamedTuple):
    """A Gaussian over the candidates' returns, and what else speaks for each being the best.

    Attributes:
        mean: Of their returns, measured as the trials' advantages are.
        covariance: Of the same.
        scales: The amplitude and the noise that it is conditional on: their posterior geometric means.
        log_prior: As in `Evidence`.
        td: Likewise.
    """

    mean: Array
    covariance: Array
    scales: tuple[float, float]
    log_prior: Array
    td: Array

    def leads(self) -> Array:
        """Give the lead of each candidate over each other one, in standard deviations of that lead."""
        variance = self.covariance.diagonal()
        spread = np.sqrt(np.maximum(variance + variance[:, None] - 2 * self.covariance, 1e-300))
        return (self.mean[:, None] - self.mean) / spread + np.diag(np.full(len(variance), np.inf))

    def risks(self, against: int) -> Array:
        """Give how far each candidate may credibly fall short of one of them: by its mean and a deviation."""
        variance = (
            self.covariance.diagonal() + self.covariance[against, against] - 2 * self.covariance[against]
        )
        return np.maximum(self.mean[against] - self.mean + np.sqrt(np.maximum(variance, 0)), 0)

    def log_unbeaten(self, among: Any) -> Array:
        """Approximate the log probability that each of some candidates has their highest return.

        It is that of beating its strongest rival, which stays accurate far into the tail.
        """
        return log_ndtr(self.leads()[among][:, among].min(1))

    def best(self, among: Any, greed: float = 1.0) -> Array:
        """Give the probability that each of some candidates is the best of them, if `greed` is 1."""
        return softmax(self.log_prior[among] + self.td[among] + greed * self.log_unbeaten(among))


def infer_returns(model: ReturnsModel, evidence: Evidence) -> ReturnsPosterior:
    """Condition the Gaussian sites of the model's trace in closed form, with its two scales on a grid."""
    count, one = len(evidence.log_prior), torch.ones_like(evidence.guess)
    unit = {"amplitude": one, "noise": one, "effects": torch.zeros_like(evidence.kind)}
    given = unit | {"best": torch.arange(count)}
    with pyro.validation_enabled(False), poutine.trace() as tracer, poutine.condition(data=given):
        expected = model(evidence)[:count].numpy()
    sites = tracer.trace.nodes
    kernel = sites["effects"]["fn"].covariance_matrix.numpy()
    precision = 1 / sites["trials"]["fn"].base_dist.scale.numpy()

    # In this basis the trials are independent, whatever the two scales.
    spectrum, basis = np.linalg.eigh(kernel[count:, count:] * precision * precision[:, None])
    basis *= precision[:, None]
    surprise = sites["trials"]["value"] - sites["trials"]["fn"].base_dist.loc
    observed, spectrum = surprise.numpy() @ basis, np.maximum(spectrum, 0)

    grid = evidence.guess.item() * GRID
    variance = grid[:, None, None] ** 2 * spectrum + grid[:, None] ** 2
    priors = [
        sites[name]["fn"].log_prob(torch.from_numpy(grid)).numpy() + np.log(grid) for name in list(unit)[:2]
    ]
    shares = softmax(priors[0][:, None] + priors[1] - (observed**2 / variance + np.log(variance)).sum(-1) / 2)
    amplitude, noise = (np.exp(shares.sum(axis) @ np.log(grid)) for axis in (1, 0))

    variance = amplitude**2 * spectrum + noise**2
    cross = amplitude**2 * kernel[:count, count:] @ basis
    return ReturnsPosterior(
        expected + cross @ (observed / variance),
        amplitude**2 * kernel[:count, :count] - cross / variance @ cross.T,
        (amplitude, noise),
        sites["best"]["fn"].logits.numpy(),
        sites["td"]["fn"].log_factor.numpy(),
    )
