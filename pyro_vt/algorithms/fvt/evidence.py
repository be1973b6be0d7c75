"""What one run's experience says for each way to trust the sources, in nats."""

import numpy as np
from scipy.special import softmax

from pyro_vt.algorithms.fvt.trials import Trial
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

MOST_TRIALS = 64
"""The latest trials that are remembered."""
OUTLYING = 3.0
"""A surplus counts in full up to about this many stakes, and beyond that by its log."""
SPREAD, SPREAD_TRIALS = 0.3, 2.0
"""The standard deviation expected of a surplus, in stakes, and the trials that this guess is worth."""
POOLING = 2
"""The usual variance is the guess, as one trial, and the average candidate's trials this many times."""
CAUTION = 1.5
"""The best candidate is the one whose mean surplus, less this many standard errors, is highest."""
HOPE_TRIALS, HOPE_MARGIN = 0.5, 0.1
"""An untried candidate is credited with this many trials, at this many stakes below the promise."""
PATIENCE = 40.0
"""Corrected trials after which a promise that none has kept is half forgotten."""
SHARPNESS, TAIL = 3.0, 4.0
"""Evidence grows as the first times half a squared z-score, up to about the second, and then by its log."""
RELIABLE = 5.0
"""What uncorrected sources gain by keeping their promise, since a correction can then mostly spoil them."""
RESTLESS = 30
"""That gain falls by twice the log of one plus the trials over this, so that the correction gets its turn."""
BROKEN = -0.5
"""The expected surplus, in stakes, at which nothing is left of that gain."""
MOST_BORROWED = 2.0
"""Trials' worth that a candidate takes from others that act alike, so that its own can outweigh them."""
UNRELATED = 0.75
"""No trials are shared below this agreement. Two unrelated groups each have 0.71 with their mean."""
SAME = 0.95
"""A trial counts as a candidate's own above this share of the way from `UNRELATED` to full agreement."""
TRANSITIONS_TO_TELL = 30
"""Transitions at which TD errors are half believed."""
NEGLIGIBLE = 0.2
"""A mean squared TD error well below this many squared action gaps is as good as none."""


def explained(trusts: Array, errors: Array, count: int, gap: float) -> Array:
    """Score candidates by the mean squared TD error of their uncorrected values, on a log scale.

    The score stays bounded as transitions accumulate, since an approximate Q-function's errors
    are not noise that averages out.

    Args:
        trusts: Their coefficients on the bases, ``(candidates, bases)``.
        errors: The sum of the outer products of the bases' TD errors, ``(bases, bases)``.
        count: The number of transitions in it.
        gap: The action gap.
    """
    mean_square = np.maximum(((trusts @ errors) * trusts).sum(1), 0) / max(count, 1)
    return -count / (count + TRANSITIONS_TO_TELL) * np.log(mean_square / gap**2 + NEGLIGIBLE)


def outdone(surplus: Array, weights: Array, faith: float) -> tuple[Array, Array]:
    """Score candidates by how surely their mean surplus falls short of the best one's, or of the promise.

    Args:
        surplus: Of each trial, in stakes.
        weights: How much each trial counts for each candidate, ``(candidates, trials)``.
        faith: From 0 to 1, how far the promise is still believed where every candidate breaks it.

    Returns:
        The evidence, at most zero, and each candidate's expected surplus.
    """
    seen = weights.sum(1) + 1e-9
    mean = weights @ surplus / seen
    scatter = (weights * (surplus - mean[:, None]) ** 2).sum(1)
    usual = (SPREAD**2 + scatter.mean() * POOLING) / (1 + seen.mean() * POOLING)
    # A candidate's own scatter is shrunk toward a point midway between the guess and the usual variance.
    variance = (scatter + SPREAD_TRIALS * (SPREAD**2 + usual) / 2) / (seen + SPREAD_TRIALS)

    best = mean[(mean - CAUTION * np.sqrt(variance / seen)).argmax()]
    hope, count = max(best, best * (1 - faith)) - HOPE_MARGIN, seen + HOPE_TRIALS
    expected = (seen * mean + HOPE_TRIALS * hope) / count
    squared_score = np.maximum(max(best, hope) - expected, 0) ** 2 * count / variance
    return -TAIL * np.log1p(SHARPNESS * squared_score / (2 * TAIL)), expected


class Record:
    """One run's latest trials, and the candidate that each followed."""

    def __init__(self, bases: int) -> None:
        self._rows = np.zeros((0, 2 * bases + 4))
        self._total = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, trust: Array, trial: Trial, step: int) -> None:
        """Note a trial that ended at `step`, under a candidate's coefficients."""
        row = np.concatenate([trust, trial.surplus, [trial.weight, trial.stalled, step]])
        self._rows = np.vstack([self._rows[1 - MOST_TRIALS :], row])
        self._total += 1

    def evidence(self, trusts: Array, cosines: Array, judges: Array, stake: float, step: int) -> Array:
        """Score candidates by their returns. Those that act alike share their trials.

        Args:
            trusts: The candidates, ``(candidates, bases + 1)``; the last column marks a correction.
            cosines: The bases' `agreement`.
            judges: How much each base's values are believed.
            stake: What a trial loses if it achieves nothing.
            step: The present step.
        """
        if not self:
            return np.zeros(len(trusts))
        tried, surplus = np.split(self._rows[:, :-3], [trusts.shape[1]], axis=1)
        weight, stalled, ended = self._rows[:, -3:].T
        surplus = np.minimum(surplus @ judges / stake, np.where(stalled, -1, np.inf))
        # A correction keeps learning, so its trials say less about it, and less still as they age.
        corrected = tried[:, -1] > 0
        weights = _shared(trusts, tried, cosines, weight * np.where(corrected, ended / step / 2, 1))
        faith = PATIENCE / (PATIENCE + weight @ corrected)
        evidence, expected = outdone(OUTLYING * np.arcsinh(surplus / OUTLYING), weights, faith)
        kept, seen = np.interp(expected, [BROKEN, -HOPE_MARGIN], [0, 1]), weights.sum(1)
        gain = max(RELIABLE - 2 * np.log1p(self._total / RESTLESS), 0)
        return evidence + gain * kept * seen / (seen + HOPE_TRIALS) * (trusts[:, -1] == 0)

    def state_dict(self) -> State:
        """Return the trials."""
        return {"rows": self._rows, "total": self._total}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self._rows, self._total = state["rows"], state["total"]


def believed(trusts: Array, log_shares: Array) -> Array:
    """Average candidates' coefficients on the bases by their probabilities."""
    return softmax(log_shares) @ trusts[:, :-1]


def _shared(trusts: Array, tried: Array, cosines: Array, weight: Array) -> Array:
    """Weigh each trial for each candidate: in full if it is as good as its own, and otherwise in part."""
    cosines = cosines + 1e-3 * np.eye(len(cosines))  # Sources that cancel out still resemble themselves.

    def unit(rows: Array) -> Array:
        return rows[:, :-1] / np.sqrt(((rows[:, :-1] @ cosines) * rows[:, :-1]).sum(1, keepdims=True))

    alike = np.clip((unit(trusts) @ cosines @ unit(tried).T - UNRELATED) / (1 - UNRELATED), 0, 1)
    weights = alike * weight * (trusts[:, -1:] == tried[:, -1])
    borrowed = (weights * (alike <= SAME)).sum(1, keepdims=True)
    return np.where(alike > SAME, weights, weights / np.maximum(borrowed / MOST_BORROWED, 1))
