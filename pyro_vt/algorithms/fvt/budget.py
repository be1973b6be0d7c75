"""What exploring has cost against the baseline, in undiscounted reward, and how much more it may.

The account is kept by *stretch*: an episode, or a window of steps where episodes do not end. A stretch in
which the agent left the baseline is charged what that would have earned, and credited what was earned.
Where the task never terminates, a stretch counts in proportion to its length.
"""

from typing import NamedTuple

import numpy as np

from pyro_vt.algorithms.fvt.lookahead import LookAhead
from pyro_vt.algorithms.fvt.planning import follow
from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

CREDIBLY = 1.0
"""Standard errors that are added to the baseline's estimated return."""
DRAWS, ROWS = 8, 4
"""Draws of the dynamics under which the baseline is rolled out, and rollouts under each."""
LOGGED = 50_000
"""The latest rows of the baseline's own log that count."""
PLAIN, MODELLED = range(2)
"""That return is estimated by the mean of its own stretches, or by a rollout and its mean error on them."""


class Imagined(NamedTuple):
    """The baseline, rolled out in a model from the start of a stretch.

    Attributes:
        earned: By each step.
        doubt: The standard error of the total.
    """

    earned: Array
    doubt: float


class Budget:
    """One run's account.

    Args:
        budget: None for the guess at how far apart policies' returns lie.
        longest: The most steps in a stretch.
        baseline: Its position among the sources.
        ahead: Holds the model of the dynamics, if there is one.

    Attributes:
        halted: Whether the rest of this stretch belongs to the baseline.
        cut: Whether this stretch began within an episode.
        away: The latest steps in a row beyond the states of the stretches that lost nothing.
    """

    def __init__(self, budget: float | None, longest: int, baseline: int, ahead: LookAhead | None) -> None:
        self.baseline, self.ahead = baseline, ahead
        self.budget, self.guess, self.rewards = budget, 0.0, np.zeros(longest)  # Those of this stretch.
        self.settled = self.doubt = 0.0
        self.age = 0
        self.explored = self.halted = self.terminates = self.cut = self.ended = False
        self._forget()
        self.imagined: Imagined | None = None
        # The range of each entry and of the reward: in stretches that lost nothing, and in this one.
        self.safe, self.visited = np.full((2, 2, 1), [[np.inf], [-np.inf]])
        self.away = 0

    def _forget(self) -> None:
        """Know nothing of what the baseline earns."""
        # For each estimate, sums of the baseline's stretches, their surplus over it, and the squares.
        self.moments = np.zeros((2, 3))
        self.charged = np.zeros(2)  # The stretches that rest on each.
        # By step, the sum of the baseline's rewards, and how many of its stretches lasted so long.
        self.profile, self.reached = np.zeros((2, len(self.rewards)))
        self.length = self.unit = 0

    def _estimates(self) -> tuple[Array, Array, Array]:
        """Give the baseline's mean surplus by each estimate, its standard deviation, and that of the mean."""
        count, total, squares = self.moments.T
        mean = total / np.maximum(count, 1e-300)
        guess = np.array([self.guess, np.inf if self.imagined is None else self.imagined.doubt])
        spread = np.sqrt((np.maximum(squares - count * mean**2, 0) + guess**2) / np.maximum(count, 1))
        return mean, spread, spread / np.sqrt(np.maximum(count, 1))

    def _expected(self) -> tuple[int, Array, float]:
        """Choose the surer estimate. Give it, the baseline's total by each step under it, and any doubt."""
        mean, _, error = self._estimates()
        if self.imagined is None or error[PLAIN] <= error[MODELLED]:
            counts = self.reached[0] if self.terminates else self.reached[: self.length]
            return PLAIN, (self.profile[: self.length] / counts).cumsum(), 0.0
        earned = self.imagined.earned
        surplus = mean[MODELLED] * self._weight(len(earned))
        return MODELLED, earned + np.linspace(0, surplus, len(earned)), self.imagined.doubt

    def _weight(self, steps: int) -> float:
        return 1.0 if self.terminates else steps / (self.unit or steps)

    def _by_now(self, totals: Array) -> float:
        """Read totals by step at the present one, extending them if need be."""
        reached = min(self.age, len(totals))
        return float(totals[reached - 1] * self._weight(self.age) / self._weight(reached))

    def _so_far(self) -> float:
        if not (self.explored and self.age and self.length):
            return 0.0
        return self._by_now(self._expected()[1]) - float(self.rewards[: self.age].sum())

    @property
    def spent(self) -> float:
        """The expected shortfall against the baseline so far. It is negative where the agent has gained."""
        return self.settled + float(self.charged @ self._estimates()[0]) + self._so_far()

    @property
    def left(self) -> float:
        """What is credibly left of the budget."""
        error = self.charged[PLAIN] * self._estimates()[2][PLAIN] + self.doubt
        return (self.guess if self.budget is None else self.budget) - self.spent - CREDIBLY * error

    @property
    def allowance(self) -> float:
        """What the next trial may lose. Nothing is tried before the baseline has been seen."""
        return -1.0 if self.halted or not self.moments[PLAIN, 0] else self.left

    def step(
        self, obs: Array, reward: float, *, departed: bool, ends: bool, terminated: bool, truncated: bool
    ) -> None:
        """Count a step, which `departed` from the baseline or not, and perhaps `ends` the stretch.

        Args:
            obs: Where it began.
            reward: What it paid.
            departed: Whether the policy on trial took another action than the baseline would have.
            ends: Whether it is the last of the stretch.
            terminated: Whether the task ended there.
            truncated: Whether the episode was cut short there.
        """
        if not self.age:
            self.imagined = self._imagine(obs)
        self.rewards[self.age] = reward
        self.age, self.explored = self.age + 1, self.explored or departed
        self.terminates = self.terminates or bool(terminated and not self.cut)
        self.visited = _widened(self.visited, now := np.append(obs, reward)[None])
        self.away = (self.away + 1) * bool((_widened(self.safe, now) != self.safe)[:, :-1].any())
        if ends:
            self._close()
            if terminated and self.cut and not self.ended:  # Its pieces say nothing of whole episodes.
                self.settled = self.spent
                self._forget()
            self.cut, self.ended = not (terminated or truncated), self.ended or bool(terminated)
        elif self.explored and not self.halted:
            # What has been lost may be lost again in recovering, and a step among unknown states may yet cost
            # as much as rewards ever differ. But the baseline too strays from its mean.
            at_risk = max(self._so_far(), 0) + self.away * np.ptp(self.safe[:, -1])
            self.halted = bool(self.left - at_risk + self._estimates()[1][PLAIN] < 0)

    def _imagine(self, obs: Array) -> Imagined | None:
        """Roll the baseline out for as long as its stretches last."""
        if not (self.length and self.ahead and self.ahead.useful):
            return None
        rng = np.random.default_rng(
            self.ahead.seed.integer("budget", int(self.charged.sum() + self.moments[PLAIN, 0]))
        )
        simulator = self.ahead.dynamics.simulator.some(rng, DRAWS)
        rollout = follow(
            simulator, self.ahead.sources[self.baseline], np.tile(obs, (ROWS, 1)), self.length, rng
        )
        totals = (rollout.reward * rollout.alive[:-1]).mean(-1).cumsum(0)
        # A total far outside the baseline's real ones shows a fault that the model's own doubt does not.
        (count, total, squares), mean = self.moments[PLAIN], self._estimates()[0]
        apart = totals[-1].mean() / self._weight(self.length) + mean[MODELLED] - mean[PLAIN]
        if count > 2 and apart**2 > 9 * (squares - total**2 / count) / (count - 1):
            return None
        return Imagined(totals.mean(1), float(np.hypot(totals[-1].std(), self.ahead.accuracy.error)))

    def _close(self) -> None:
        earned, (estimate, _, doubt) = float(self.rewards[: self.age].sum()), self._expected()
        imagined = np.nan if self.imagined is None else self._by_now(self.imagined.earned)
        imagined = self.imagined.earned[-1] if self.imagined and self.terminates else imagined
        surplus, weight = earned - np.array([0.0, imagined]), self._weight(self.age)
        if not self.explored or self._so_far() <= 0:
            self.safe = _widened(self.safe, self.visited)
        if self.explored:
            self.charged[estimate] += weight
            self.settled -= surplus[estimate]
            self.doubt += doubt
        else:
            sums = np.column_stack([np.full(2, weight), surplus, surplus**2 / weight])
            self.moments += np.where(np.isfinite(surplus)[:, None], sums, 0)
            self.profile[: self.age] += self.rewards[: self.age]
            self.reached[: self.age] += 1
            self.length, self.unit = max(self.length, self.age), self.unit or self.age
        self.restart()

    def learn_from(self, log: Steps, longest: int) -> None:
        """Count the whole stretches in a log of the baseline."""
        self.abandon()
        over, ahead, self.ahead = log.terminated | log.truncated, self.ahead, None
        first = max(len(over) - LOGGED, 0)
        if over[first:-1].any():  # It may begin within an episode.
            first, longest = first + int(over[first:-1].argmax()) + 1, len(self.rewards)
        for row in range(first, len(over)):
            ends = (over[row] and row < len(over) - 1) or log.terminated[row] or self.age + 1 >= longest
            self.step(
                log.obs[row],
                log.reward[row],
                departed=False,
                ends=ends,
                terminated=log.terminated[row],
                truncated=log.truncated[row],
            )
        self.ahead, self.cut = ahead, False
        self.restart()

    def abandon(self) -> None:
        """End a stretch that was cut off, charging it for the steps that it had."""
        self.settled += self._so_far()
        self.cut = False
        self.restart()

    def restart(self) -> None:
        """Begin the next stretch."""
        self.age, self.explored, self.halted = 0, False, False
        self.visited = np.array([[np.inf], [-np.inf]])

    def state_dict(self) -> State:
        """Return the sums."""
        sums = {name: x for name, x in vars(self).items() if name not in ("budget", "baseline", "ahead")}
        return sums | {"imagined": self.imagined and list(self.imagined)}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: x.copy() if isinstance(x, np.ndarray) else x for name, x in state.items()})
        self.imagined = state["imagined"] and Imagined(*state["imagined"])


def _widened(bounds: Array, rows: Array) -> Array:
    return np.stack([np.minimum(bounds[0], rows.min(0)), np.maximum(bounds[1], rows.max(0))])
