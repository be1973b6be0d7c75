"""Whom each run trusts: its candidates, the evidence for them, and the one that it is following."""

import numpy as np
from scipy.special import softmax

from pyro_vt.algorithms.fvt.candidates import agreement, candidates
from pyro_vt.algorithms.fvt.evidence import Record, believed, explained
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.fvt.trials import LONGEST, Trials
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.seeds import Streams
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State


class Trust:
    """The discrete half of the posterior. Arrays have a leading ``runs`` axis.

    *Bases* here are the sources and their mean state value. The constructor's arrays are as in `regroup`.

    Attributes:
        trusts: The candidates' coefficients, ``(runs, candidates, bases + 1)``.
        log_prior: Their prior log probabilities, up to a constant.
        evidence: What experience adds to those.
        acting: The candidate drawn for the trial in progress.
        fitted: The corrected candidate that the targets follow.
        stake: What a trial loses if it achieves nothing: the values' size, or half a gap at each step.
    """

    def __init__(
        self, setup: Setup, settings: FVTSettings, values: Array, novelty: Array, gap: Array
    ) -> None:
        runs, bases = setup.runs, values.shape[2]
        self.settings, self.gamma = settings, setup.gamma
        self.trials = Trials(runs, bases, setup.gamma)
        self.records = [Record(bases) for _ in range(runs)]
        self.streams = Streams(setup.seeds, "trust")
        self.count, self.logged = 0, False
        self.errors = np.zeros((runs, bases, bases))
        self.rewards = np.tile([np.inf, -np.inf], (runs, 1))  # The least and the greatest.
        self._survey(values, novelty, gap, np.ones(runs, bool))
        self.evidence, self.judges = np.zeros_like(self.log_prior), np.zeros((runs, bases))
        self.acting, self.fitted = np.zeros(runs, int), np.zeros(runs, int)
        self.follow_the_mode()

    def _survey(self, values: Array, novelty: Array, gap: Array, usable: Array) -> None:
        size = np.sqrt(np.square(values[:, :, :-1].max(-1), dtype=float).mean((1, 2)))
        self.gap = gap.astype(float)
        self.stake = np.clip(size, self.gap, self.gap * self.trials.horizon / 2)
        self.cosines = np.stack(list(map(agreement, values, novelty)))
        # Experience that has put no candidate on trial came from another controller, as a log's does.
        overruled = self.count > LONGEST * self.trials.horizon
        logged = [self.logged or (overruled and not record) for record in self.records]
        listed = [
            candidates(cosines, values.shape[1], self.settings, logged=logged[run], usable=usable[run])
            for run, cosines in enumerate(self.cosines)
        ]
        self.trusts, self.log_prior = map(np.stack, zip(*listed, strict=True))

    def _of(self, chosen: Array) -> Array:
        return self.trusts[np.arange(len(chosen)), chosen]

    @property
    def corrected(self) -> Array:
        """Whether each run's present draw has a correction."""
        return self.acting >= self.trusts.shape[1] // 2

    def uncorrected_share(self, run: int) -> float:
        """Return the probability that a run's sources are best taken as they are."""
        return float(softmax(self.log_prior[run] + self.evidence[run]) @ (1 - self.trusts[run, :, -1]))

    def note_errors(self, reward: Array, continues: Array, taken: Array, next_value: Array) -> None:
        """Count the bases' TD errors on transitions ``(runs, n)``, whoever chose their actions."""
        errors = (reward[..., None] + self.gamma * continues[..., None] * next_value - taken).astype(float)
        self.errors += errors.transpose(0, 2, 1) @ errors
        self.count += reward.shape[1]
        self.rewards[:, 0] = np.minimum(self.rewards[:, 0], np.where(continues, reward, -np.inf).min(1))
        self.rewards[:, 1] = np.maximum(self.rewards[:, 1], reward.max(1))

    def step(self, steps: Steps, value: Array, next_value: Array, followed: Array) -> list[int]:
        """Advance each run's trial, and draw again where it ends. Return those runs."""
        trust = self._of(self.acting)
        ended = self.trials.step(steps, value, next_value, followed, self.judges, trust)
        for run, trial in ended.items():
            if trial is not None:
                self.records[run].add(trust[run], trial, self.count)
            self._choose(run, self.streams.generators[run].gumbel(size=self.trusts.shape[1]))
        return list(ended)

    def follow_the_mode(self) -> None:
        """Begin a trial of each run's most probable candidate."""
        for run in range(len(self.acting)):
            self._choose(run, 0.0)
            self.trials.restart(run, with_episode=True)

    def _choose(self, run: int, noise: Array | float) -> None:
        self._weigh(run)
        scores = self.log_prior[run] + self.evidence[run]
        self.acting[run], first = (scores + noise).argmax(), len(scores) // 2
        self.fitted[run] = self.acting[run] if self.acting[run] >= first else first + scores[first:].argmax()

    def _weigh(self, run: int) -> None:
        trusts, log_prior, fit = self.trusts[run], self.log_prior[run], np.zeros(self.trusts.shape[1])
        # Until rewards vary or an episode ends, small TD errors show only that a source is self-consistent.
        if self.rewards[run, 0] < self.rewards[run, 1]:
            fit = explained(trusts[:, :-1], self.errors[run], self.count, self.gap[run])
            fit *= self.settings.td_evidence
            fit -= np.logaddexp.reduce((log_prior + fit)[:-1]) - np.logaddexp.reduce(log_prior[:-1])
            fit[-1] = 0  # Trusting none predicts nothing, so it is as good as the average.
        judges = self.judges[run] = believed(trusts[:-1], (log_prior + fit)[:-1])
        returns = self.records[run].evidence(trusts, self.cosines[run], judges, self.stake[run], self.count)
        self.evidence[run] = fit + self.settings.returns_evidence * returns

    def regroup(self, values: Array, novelty: Array, gap: Array, timed: Array | None) -> None:
        """Cluster the sources by their values ``(runs, states, bases, actions)`` at visited states.

        States count by their `novelty` ``(runs, states)``, so a place where the agent lingered counts once.
        Each run goes on with the candidate nearest to its present one.

        Sources are not offered as they are where they prefer no action, nor in the runs marked `timed`,
        whose aim is reward per unit of time: trials count steps, and only the correction sees durations.
        """
        before = self._of(self.acting), self._of(self.fitted)
        usable = np.ptp(values, axis=-1).any((1, 2))
        self._survey(values, novelty, gap, usable if timed is None else usable & ~timed)
        # The last coefficient marks a correction, and must outweigh the others.
        weights = np.append(np.ones(values.shape[2]), 10)
        self.acting, self.fitted = ((np.abs(self.trusts - x[:, None]) @ weights).argmin(1) for x in before)
        for run in range(len(values)):
            self._weigh(run)

    @property
    def _parts(self) -> list[Trials | Streams | Record]:
        return [self.trials, self.streams, *self.records]

    @property
    def _arrays(self) -> dict[str, Array]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def state_dict(self) -> State:
        """Return the candidates, the evidence and the trials."""
        parts = [part.state_dict() for part in self._parts]
        return self._arrays | {"count": self.count, "logged": self.logged, "parts": parts}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: state[name].copy() for name in self._arrays})
        self.count, self.logged = state["count"], state["logged"]
        for part, own in zip(self._parts, state["parts"], strict=True):
            part.load_state_dict(own)
