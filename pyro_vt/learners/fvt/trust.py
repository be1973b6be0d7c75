"""Whom each run trusts: its candidates, the evidence for them, and the one that it is following."""

import numpy as np

from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.seeds import Streams
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.learners.fvt.candidates import agreement, candidates
from pyro_vt.learners.fvt.evidence import Record, believed, explained
from pyro_vt.learners.fvt.settings import FVTSettings
from pyro_vt.learners.fvt.trials import Trial, Trials


class Trust:
    """The discrete half of the posterior. Arrays have a leading ``runs`` axis.

    *Bases* here are the sources and their mean state value.

    Attributes:
        trusts: The candidates' coefficients, ``(runs, candidates, bases + 1)``.
        log_prior: Their prior log probabilities, up to a constant.
        evidence: What experience adds to those.
        acting: The candidate drawn for the trial in progress.
        fitted: The corrected candidate that the targets follow.
    """

    _ARRAYS = (
        "trusts",
        "log_prior",
        "evidence",
        "acting",
        "fitted",
        "judges",
        "cosines",
        "errors",
        "rewards",
    )

    def __init__(self, setup: Setup, settings: FVTSettings, bases: int) -> None:
        runs = setup.runs
        self.settings, self.gamma = settings, setup.gamma
        self.trials = Trials(runs, bases, setup.gamma)
        self.records = [Record(bases) for _ in range(runs)]
        self.streams = Streams(setup.seeds, "trust")
        self.count, self.logged = 0, False
        self.errors = np.zeros((runs, bases, bases))
        self.rewards = np.tile([np.inf, -np.inf], (runs, 1))  # The least and the greatest.
        self.cosines = np.ones((runs, bases, bases))
        self._list_candidates(0)
        self.evidence = np.zeros_like(self.log_prior)
        self.judges = np.zeros((runs, bases))
        self.acting, self.fitted = np.zeros(runs, int), np.zeros(runs, int)
        for run in range(runs):
            self.choose(run, 1.0, at_random=False)

    def _list_candidates(self, states: int) -> None:
        # Experience that has put no candidate on trial came from another controller, as a log's does.
        logged = [self.logged or (self.count > self.trials.longest and not x) for x in self.records]
        listed = [
            candidates(own, states, self.settings, logged=x)
            for own, x in zip(self.cosines, logged, strict=True)
        ]
        self.trusts, self.log_prior = map(np.stack, zip(*listed, strict=True))

    @property
    def corrected(self) -> Array:
        """Whether each run's present draw has a correction."""
        return self.acting >= self.trusts.shape[1] // 2

    def note_errors(self, reward: Array, continues: Array, taken: Array, next_value: Array) -> None:
        """Count the bases' TD errors on transitions ``(runs, n)``, whoever chose their actions."""
        errors = (reward[..., None] + self.gamma * continues[..., None] * next_value - taken).astype(float)
        self.errors += errors.transpose(0, 2, 1) @ errors
        self.count += reward.shape[1]
        self.rewards[:, 0] = np.minimum(self.rewards[:, 0], np.where(continues, reward, -np.inf).min(1))
        self.rewards[:, 1] = np.maximum(self.rewards[:, 1], reward.max(1))

    def step(self, steps: Steps, value: Array, next_value: Array, followed: Array, gap: Array) -> list[int]:
        """Advance each run's trial, and draw again where it ends. Return those runs."""
        ended = self.trials.step(steps, value, next_value, followed, self.judges, self.corrected)
        for run, trial in ended.items():
            self._finish(run, trial, gap[run])
        return list(ended)

    def _finish(self, run: int, trial: Trial | None, gap: float) -> None:
        if trial is not None:
            self.records[run].add(self.trusts[run, self.acting[run]], trial, self.count)
        self.choose(run, gap, at_random=True)

    def choose(self, run: int, gap: float, *, at_random: bool) -> None:
        """Weigh the evidence, and follow a draw from the posterior, or else its mode."""
        generator = self.streams.generators[run]
        self._weigh(run, gap)
        scores = self.log_prior[run] + self.evidence[run]
        self.acting[run] = (scores + generator.gumbel(size=len(scores)) if at_random else scores).argmax()
        first = len(scores) // 2
        self.fitted[run] = self.acting[run] if self.acting[run] >= first else first + scores[first:].argmax()

    def _weigh(self, run: int, gap: float) -> None:
        trusts, log_prior, fit = self.trusts[run], self.log_prior[run], np.zeros(self.trusts.shape[1])
        # Until rewards vary or an episode ends, small TD errors show only that a source is self-consistent.
        if self.rewards[run, 0] < self.rewards[run, 1]:
            fit = self.settings.td_evidence * explained(trusts[:, :-1], self.errors[run], self.count, gap)
            fit -= np.logaddexp.reduce((log_prior + fit)[:-1]) - np.logaddexp.reduce(log_prior[:-1])
            fit[-1] = 0  # Trusting none predicts nothing, so it is as good as the average.
        self.judges[run] = believed(trusts[:-1], (log_prior + fit)[:-1])
        returns = self.records[run].evidence(trusts, self.cosines[run], self.judges[run], self.count)
        self.evidence[run] = fit + self.settings.returns_evidence * returns

    def regroup(self, values: Array, novelty: Array, gap: Array, *, afresh: bool) -> None:
        """Cluster the sources by their values ``(runs, states, bases, actions)`` at visited states.

        States count by their `novelty` ``(runs, states)``, so a place where the agent lingered counts once.
        Each run goes on with the candidate nearest to its present one or, if `afresh`, the most probable.
        """
        rows = np.arange(len(values))
        before = self.trusts[rows, self.acting], self.trusts[rows, self.fitted]
        self.cosines = np.stack(list(map(agreement, values, novelty)))
        self._list_candidates(values.shape[1])
        # The last coefficient marks a correction, and must outweigh the others.
        weights = np.append(np.ones(values.shape[2]), 10)
        self.acting, self.fitted = ((np.abs(self.trusts - x[:, None]) @ weights).argmin(1) for x in before)
        for run in rows.tolist():
            if not afresh:
                self._weigh(run, gap[run])
                continue
            self.choose(run, gap[run], at_random=False)
            if not np.array_equal(self.trusts[run, self.acting[run]], before[0][run]):
                self.trials.restart(run, with_episode=False)

    @property
    def _parts(self) -> list[Trials | Streams | Record]:
        return [self.trials, self.streams, *self.records]

    def state_dict(self) -> State:
        """Return the candidates, the evidence and the trials."""
        return {name: getattr(self, name) for name in (*self._ARRAYS, "count", "logged")} | {
            "parts": [part.state_dict() for part in self._parts]
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: state[name].copy() for name in self._ARRAYS})
        self.count, self.logged = state["count"], state["logged"]
        for part, own in zip(self._parts, state["parts"], strict=True):
            part.load_state_dict(own)
