"""Cutting experience into trials, each of which follows one posterior draw and is judged by its return.

A trial is an episode, or a window of steps where episodes are long or never end. Its *surplus* is its
discounted return plus the value where it ended, less the value where it began. That takes out the
luck of the starting state, and is zero when the sources' values keep their promise.
"""

from typing import NamedTuple

import numpy as np

from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

STALLED = 8
"""Uncorrected sources are stopped after this many steps with no reward and no new high in their values."""
BEHIND = 2.0
"""A trial this many standard deviations behind its promise is stopped early."""
SHORTEST, LONGEST = 0.4, 2.5
"""When a trial may first be stopped so, and when it ends anyway, in horizons."""
HORIZONS = 20, 100
"""The fewest and the most steps in a horizon, which is otherwise ``1 / (1 - gamma)``."""


class Trial(NamedTuple):
    """A finished trial.

    Attributes:
        surplus: By each base's values, ``(bases,)``. An unfinished episode's is extended to an unending one.
        weight: The share of a whole episode that it stands for.
        stalled: Whether it was stopped for going nowhere.
    """

    surplus: Array
    weight: float
    stalled: bool


class Trials:
    """The trial in progress in each run. Arrays have a leading ``runs`` axis."""

    def __init__(self, runs: int, bases: int, gamma: float) -> None:
        self.gamma = gamma
        self.horizon = int(np.clip(round(1 / max(1 - gamma, 1e-3)), *HORIZONS))
        self.length, self.followed = np.zeros(runs, int), np.zeros(runs, int)
        self.surplus, self.variance = np.zeros((runs, bases)), np.zeros((runs, bases))
        self.least, self.best = np.full(runs, np.inf), np.full(runs, -np.inf)
        self.peak, self.stuck = np.full(runs, -np.inf), np.zeros(runs, int)  # Highest value, and steps since.
        self.whole = np.ones(runs, bool)  # The trial began with its episode.

    def step(
        self, steps: Steps, value: Array, next_value: Array, followed: Array, judges: Array, trust: Array
    ) -> dict[int, Trial | None]:
        """Count one transition per run, and return the trials that it ends; None for one that says nothing.

        Args:
            steps: The transitions.
            value: Each base's value of the state, over its allowed actions, ``(runs, bases)``.
            next_value: The same for the next state.
            followed: Whether the action applied was the draw's own.
            judges: How much each base's values are believed, ``(runs, bases)``.
            trust: The draw's coefficients, ``(runs, bases + 1)``; the last marks a correction.
        """
        error = steps.reward[:, None] + (self.gamma * ~steps.terminated)[:, None] * next_value - value
        error *= (self.gamma**self.length)[:, None]
        self.surplus += error
        self.variance += error * error
        self.length += 1
        self.followed += followed
        self.least, self.best = np.minimum(self.least, steps.reward), np.maximum(self.best, steps.reward)
        over = steps.terminated | steps.truncated

        promised = (next_value * trust[:, :-1]).sum(1)
        self.stuck = np.where((promised > self.peak) | (steps.reward != 0), 0, self.stuck + 1)
        self.peak = np.where(self.stuck > 0, self.peak, promised + 1e-3 * np.abs(promised))

        lead = (self.surplus * judges).sum(1) / np.sqrt((self.variance * judges).sum(1) + 1e-30)
        # No promise can fairly ask for more than the best reward ever seen, at every step.
        flawless = (self.least >= self.best) & (self.best > 0) & ~steps.terminated
        lead[flawless] = 0
        stalled = (trust[:, -1] == 0) & (self.stuck >= STALLED) & (lead < 0) & (promised > 0)
        behind = (lead < -BEHIND) & (self.length >= SHORTEST * self.horizon)
        ended: dict[int, Trial | None] = {}
        for run in np.flatnonzero(over | stalled | behind | (self.length >= LONGEST * self.horizon)).tolist():
            length, terminated, ended[run] = self.length[run], steps.terminated[run], None
            # The short tail of an episode owes its success to the trial before, but a failure is its own.
            inherited = terminated and lead[run] >= 0 and length < self.horizon and not self.whole[run]
            if not inherited and 2 * self.followed[run] > length:
                share = 1.0 if terminated else 1 - min(self.gamma, 0.99) ** length
                surplus = np.maximum(self.surplus[run], 0) if flawless[run] else self.surplus[run]
                decisive = stalled[run] or (self.whole[run] and over[run])
                ended[run] = Trial(surplus / share, 1.0 if decisive else share, stalled[run])
            self.restart(run, with_episode=bool(over[run]))
        return ended

    def restart(self, run: int, *, with_episode: bool) -> None:
        """Begin a run's next trial, dropping the one in progress."""
        self.length[run] = self.followed[run] = self.surplus[run] = self.variance[run] = 0
        self.least[run], self.peak[run], self.whole[run] = np.inf, -np.inf, with_episode

    def state_dict(self) -> State:
        """Return the running sums."""
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: state[name].copy() for name in self.state_dict()})
