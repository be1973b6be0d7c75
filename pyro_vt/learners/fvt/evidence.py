"""What one run's experience says for each way to trust the sources, in nats."""

import numpy as np
from scipy.special import softmax

from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.learners.fvt.trials import Trial

MOST_TRIALS = 64
TAIL = 4.0
"""Evidence from returns grows with the square of a difference up to about this, and then with its log."""
BROKEN_PROMISE = 12.0
"""How heavily uncorrected sources pay for earning less than their values promised."""
MOST_STALE = 10.0
MOST_BORROWED = 2.0
"""Trials' worth that a candidate takes from others that act alike, so that its own can outweigh them."""
MATURE = 5_000
"""Transitions after which a correction is tried about as readily as it ever will be."""
UNRELATED = 0.75
"""No trials are shared below this agreement. Two unrelated groups each have 0.71 with their mean."""


def explained(trusts: Array, errors: Array, count: int, gap: float) -> Array:
    """Score candidates by the mean squared TD error of their uncorrected values, on a log scale.

    The score stays bounded as transitions accumulate, since an approximate Q-function's errors
    are not noise that averages out.

    Args:
        trusts: Their coefficients on the bases, ``(candidates, bases)``.
        errors: The sum of the outer products of the bases' TD errors, ``(bases, bases)``.
        count: The number of transitions in it.
        gap: The action gap; errors well below it make no difference.
    """
    mean_square = np.maximum(((trusts @ errors) * trusts).sum(1), 0) / max(count, 1)
    return -count / (count + 10) * np.log(mean_square / gap**2 + 0.2)


class Record:
    """One run's latest trials, and the candidate that each followed."""

    def __init__(self, bases: int) -> None:
        self._widths = np.cumsum([bases + 1, bases, bases, 1])
        self._rows = np.zeros((0, self._widths[-1] + 1))

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, trust: Array, trial: Trial, step: int) -> None:
        """Note a trial that ended at `step`, under a candidate's coefficients."""
        row = np.concatenate([trust, trial.surplus, trial.variance, [trial.kept, step]])
        self._rows = np.vstack([self._rows[1 - MOST_TRIALS :], row])

    def evidence(self, trusts: Array, cosines: Array, judges: Array, step: int) -> Array:
        """Score candidates by their returns. Those that act alike share their trials.

        A candidate loses by falling short of the best one, by as much as that is beyond chance.
        An uncorrected one also gains by keeping its own promise, and loses by breaking it: unlike
        a corrected one, it will not improve.

        Args:
            trusts: The candidates, ``(candidates, bases + 1)``; the last column marks a correction.
            cosines: The bases' `agreement`.
            judges: How much each base's values are believed.
            step: The present step.
        """
        if not self:
            return np.zeros(len(trusts))
        tried, surplus, variance, kept, ended = np.split(self._rows, self._widths, axis=1)
        surplus, variance = surplus @ judges, variance @ judges + 1e-30
        # A correction keeps learning, so its early trials say less and less about it.
        age = np.where(tried[:, -1] > 0, np.sqrt(ended[:, 0] / step), 1)
        (direct, weights), (_, own) = (_shares(each, tried, cosines, age) for each in (trusts, tried))

        scatter = surplus - own @ surplus / own.sum(1)
        noise = (np.median(variance) / 4 + scatter @ scatter) / (
            0.5 + (1 - own.diagonal() / own.sum(1)).sum()
        )
        count = weights.sum(1) + 1e-9
        mean = weights @ surplus / count
        best = (mean - np.sqrt(noise / count)).argmax()
        lag = np.maximum(mean[best] - mean, 0)
        outdone = TAIL * np.log1p(lag**2 / (2 * TAIL * noise * (1 / count + 1 / count[best])))

        kept = weights @ kept[:, 0]
        broken = -BROKEN_PROMISE * np.log((kept + 0.1) / (count + 0.1))
        # Where no correction does clearly better, the promise was probably too high.
        broken /= np.where(lag**2 * count > noise, 1, 1 + tried[:, -1].sum() / 2)
        # A young correction is the likelier to spoil sources that are doing well.
        reliable = np.minimum(kept / np.maximum(count, 1), 1) * (1 + np.log1p(MATURE / step))
        # Small shortfalls add up. They count against that candidate alone, so that others get a turn.
        short = -(direct @ surplus) / np.sqrt(noise * direct.sum(1) + 1e-30)
        stale = np.minimum(3 * np.log1p(np.maximum(short - 1, 0) ** 2), MOST_STALE)
        return (reliable - broken - stale) * (trusts[:, -1] == 0) - outdone

    def state_dict(self) -> State:
        """Return the trials."""
        return {"rows": self._rows}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self._rows = state["rows"]


def believed(trusts: Array, log_shares: Array) -> Array:
    """Average candidates' coefficients on the bases by their probabilities."""
    return softmax(log_shares) @ trusts[:, :-1]


def _shares(these: Array, tried: Array, cosines: Array, age: Array) -> tuple[Array, Array]:
    """Weigh each trial for each of `these`: those that are as good as its own, and then all."""
    alike = _likeness(these, tried, cosines)
    direct = alike * age * (alike > 0.95)
    borrowed = alike * age - direct
    return direct, direct + borrowed / np.maximum(borrowed.sum(1, keepdims=True) / MOST_BORROWED, 1)


def _likeness(these: Array, those: Array, cosines: Array) -> Array:
    """Say, from 0 to 1, how far a trial of each of `those` counts for each of `these`."""
    cosines = cosines + 1e-3 * np.eye(len(cosines))  # Sources that cancel out still resemble themselves.

    def unit(trusts: Array) -> Array:
        lengths = ((trusts[:, :-1] @ cosines) * trusts[:, :-1]).sum(1, keepdims=True)
        return trusts[:, :-1] / np.sqrt(lengths)

    alike = np.clip((unit(these) @ cosines @ unit(those).T - UNRELATED) / (1 - UNRELATED), 0, 1)
    return alike * (these[:, -1:] == those[:, -1])
