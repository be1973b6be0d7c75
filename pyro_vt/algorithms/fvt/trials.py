"""Evidence about the candidates: trials of one policy at a time, and the sources' TD errors.

A trial is an episode, or a window of steps where episodes are long or never end. Its *advantage* is its
discounted return, plus a reference value where it ended, less that value where it began. The reference comes
from the sources' values, and takes out the luck of the starting state.
"""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

HORIZONS = 20, 100
"""The fewest and the most steps in a horizon, which is otherwise ``1 / (1 - gamma)``."""
SHORTEST, LONGEST, LONGEST_EPISODE = 0.4, 2.5, 10
"""In horizons: when a trial may be stopped for falling behind, and when it ends if episodes do not, or do."""
BEHIND = 1.5
"""Standard deviations by which it must then trail what another candidate is expected to earn."""
DISASTER = 4.0
"""A trial that is this many return scales behind need not have lasted that long."""
CUT = 0.25
"""The variance that each cut into an episode adds to a trial, as a share of a whole episode's."""
VALUE_ERROR = 0.35
"""How far the reference value of the rest of an episode may be out, as a share of the return scale."""
PACED = 8
"""Whole episodes over which the pace is averaged."""
TD_MEMORY, TD_DOUBT = 500, 30
"""Transitions over which TD errors are forgotten, and those at which they are half believed."""
INSTRUMENTS, UNEXPLAINED = 8, 0.1
"""TD errors are regressed on so many sources' values of the action. This share of the rest still counts."""
CORRELATED, CLEARLY = 0.5, 4.0
"""A source's units are converted if its rewards correlate so with the real ones, and its error falls so."""


def horizon_of(gamma: float) -> int:
    """Return the number of steps over which a policy is judged."""
    return int(np.clip(round(1 / max(1 - gamma, 1e-3)), *HORIZONS))


class Units(NamedTuple):
    """How each source's rewards map to the target's, as ``scale * reward + shift``.

    Attributes:
        scale: By run and source, as are the others.
        shift: Zero in a task that terminates.
        error: The mean squared TD error that is left.
    """

    scale: Array
    shift: Array
    error: Array


class TDErrors:
    """Running moments of the rewards, and of those that the sources' values imply: ``Q(s, a) - gamma V(s')``.

    Their difference is the TD error. Whoever chose the actions, it says which source describes the target.
    """

    def __init__(self, runs: int, sources: int, *, promising: bool) -> None:
        # Converted values no longer say what return to expect, so those that did need far more cause.
        self.clearly = CLEARLY ** (1 + promising)
        self.sums = np.zeros((7, runs, sources))
        # Of a 1 and those values, with themselves, the reward and each implied one.
        self._count = 1 + min(sources, INSTRUMENTS)
        self.products = np.zeros((runs, self._count, self._count + 1 + sources))
        self.rewards = np.tile([np.inf, -np.inf], (runs, 1))  # The least and the greatest.
        self.terminates = np.zeros(runs, bool)

    def add(self, reward: Array, worth: Array, implied: Array, terminated: Array) -> None:
        """Count transitions ``(runs, n)``, with each source's `worth` of the action. A batch counts alike."""
        kept, moments = TD_MEMORY / (TD_MEMORY + reward.shape[1]), np.ones((7, *implied.shape))
        moments[1], moments[2], moments[3] = terminated[..., None], reward[..., None], implied
        moments[4:] = moments[[2, 3, 2]] * moments[[2, 3, 3]]
        self.sums += moments.sum(2)
        self.sums *= kept
        columns = np.concatenate(
            [moments[0, ..., :1], worth[..., :INSTRUMENTS], moments[2, ..., :1], implied], -1
        )
        self.products += columns[..., : self._count].swapaxes(1, 2) @ columns
        self.products *= kept
        self.terminates |= terminated.any(1)
        np.minimum(self.rewards[:, 0], reward.min(1), out=self.rewards[:, 0])
        np.maximum(self.rewards[:, 1], reward.max(1), out=self.rewards[:, 1])

    def fade(self, run: int) -> None:
        """Let a run's errors so far count for only a few transitions, since its plant has changed."""
        kept = min(TD_DOUBT / self.sums[0, run, 0], 1)
        self.sums[:, run] *= kept
        self.products[run] *= kept

    def _means(self) -> Array:
        return self.sums[1:] / np.maximum(self.sums[0], 1e-300)

    @property
    def confidence(self) -> Array:
        """How far the errors are believed, from 0 to 1, ``(runs, 1)``."""
        return self.sums[0, :, :1] / (self.sums[0, :, :1] + TD_DOUBT)

    @property
    def informative(self) -> Array:
        """Whether rewards have varied or an episode has ended. Until then any consistent values fit."""
        return self.terminates | (self.rewards[:, 0] < self.rewards[:, 1])

    def reward_size(self) -> Array:
        """Return the rewards' standard deviation by run, or their size where they do not vary."""
        _, mean, _, square, _, _ = self._means()[..., 0]
        varies = self.rewards[:, 0] < self.rewards[:, 1]
        return np.sqrt(np.maximum(square - varies * mean**2, 1e-12 * square))

    def episode_length(self) -> Array:
        """Return the mean number of steps between terminations, by run."""
        return 1 / np.maximum(self._means()[0, :, 0], 1e-9)

    def level(self, gamma: float) -> Array:
        """Return the value that the mean reward adds up to, by run."""
        ends, mean = self._means()[:2, :, 0]
        return mean / np.maximum(1 - gamma * (1 - ends), 1e-3)

    @np.errstate(all="ignore")  # Rewards that never vary have no correlation.
    def units(self) -> Units:
        """Take each source's units as they are, or fit them, or borrow those of the source that fits best.

        Only a task that never terminates can have its rewards shifted and stay the same task.
        """
        _, real, implied, real_square, implied_square, product = self._means()

        def error(scale: Array, shift: Array) -> Array:
            left = real_square - 2 * scale * product + scale**2 * implied_square
            return np.maximum(left - 2 * shift * (real - scale * implied) + shift**2, 0)

        shifts = ~self.terminates[:, None] & (real_square > 0)
        spreads = np.sqrt(real_square - real**2), np.sqrt(implied_square - implied**2)
        correlated = product - real * implied > CORRELATED * spreads[0] * spreads[1]
        correlated &= (spreads[0] > 1e-4 * abs(real)) & (spreads[1] > 1e-4 * abs(implied))
        ratio = np.where(shifts, spreads[0] / spreads[1], np.sqrt(real_square / implied_square))
        scale = np.where(correlated, ratio, 1.0)
        shift = shifts * (real - scale * implied)
        best = np.where(implied_square > 0, error(scale, shift), np.inf).argmin(1, keepdims=True)
        borrowed = [np.take_along_axis(x, best, 1) + 0 * x for x in (scale, shift)]
        options = np.array([[np.ones_like(scale), np.zeros_like(shift)], borrowed, [scale, shift]])
        errors = np.array([error(*option) for option in options])
        errors[1:] = np.where(self.confidence > 0.2, self.clearly * errors[1:], np.inf)
        chosen = np.nan_to_num(errors, nan=np.inf).argmin(0)
        scale, shift = np.choose(chosen, options)
        return Units(scale, shift, np.nan_to_num(np.choose(chosen, errors), nan=1e300))

    def bias(self, units: Units) -> Array:
        """Estimate the part of each source's squared error that follows from the state and the action.

        The rest may be only the luck of the next state, of which a source with flatter values has less.
        """
        means = np.nan_to_num(self.products / np.maximum(self.products[:, :1, :1], 1e-300))
        gram, reward, implied = np.split(means, [self._count, self._count + 1], -1)
        moments = reward - units.scale[:, None] * implied - units.shift[:, None] * gram[..., :1]
        ridge = np.eye(self._count) * (1e-9 * gram + 1e-300)
        explained = np.fmin((moments * np.linalg.solve(gram + ridge, moments)).sum(1), units.error)
        return UNEXPLAINED * units.error + (1 - UNEXPLAINED) * explained.clip(0)

    def log_likelihood(self, error: Array, negligible: Array) -> Array:
        """Score the sources by their errors, on a log scale.

        The score stays bounded as transitions accumulate, since an approximate Q-function's errors are
        not noise that averages out.
        """
        return -self.confidence * np.log(error + negligible[:, None] + 1e-300)

    def state_dict(self) -> State:
        """Return the moments."""
        return {name: getattr(self, name) for name in ("sums", "products", "rewards", "terminates")}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: state[name].copy() for name in self.state_dict()})


def reference_of(units: Units, log_likelihood: Array, valued: Array, gamma: float) -> tuple[Array, Array]:
    """Average the values of the sources that have any, in the target's units, by how well they fit.

    Returns:
        Each source's weight ``(runs, sources)`` in that reference value, and its offset ``(runs,)``.
    """
    shares = softmax(np.where(valued, log_likelihood, -1e300), axis=1) * valued
    return shares * units.scale, (shares * units.shift).sum(1) / max(1 - gamma, 1e-3)


class Trial(NamedTuple):
    """Finished trials, along a leading axis. Their advantages can be found under any reference value.

    Attributes:
        earned: The discounted return.
        change: In each source's value from its start to its end, discounted.
        share: Of the discounted future that it covers.
        weight: The share of a whole episode that it stands for.
        fresh: False if it took over in the middle of an episode, often where another policy was stuck.
    """

    earned: Array
    change: Array
    share: Array
    weight: Array
    fresh: Array

    def advantage(self, weights: Array, offset: float) -> Array:
        """Extend each trial's advantage to the whole future."""
        return (self.earned + self.change @ weights) / self.share - offset


class Ending(NamedTuple):
    """Why a run's trial is over.

    Attributes:
        trial: None if most of its actions were overridden.
        failed: Whether it stalled or fell behind.
    """

    trial: Trial | None
    failed: bool


class Trials:
    """The trial in progress in each run. Arrays have a leading ``runs`` axis.

    Args:
        runs: How many.
        sources: How many each has.
        gamma: The discount.
        per_time: Judge by reward per unit of time, without discounting.
        patience: Steps with no reward and no new high in its own value, after which a policy has stalled.

    Attributes:
        path: The advantage of the trial so far, at each of its steps.
        pace: How far that has stood from the final advantage, in `paced` whole episodes. A reference value is
            seldom equally right at every stage of an episode, so a part of one is set beside the same part.
        scatter: The variance about the pace.
    """

    def __init__(self, runs: int, sources: int, gamma: float, *, per_time: bool, patience: int) -> None:
        self.horizon, self.per_time, self.patience = horizon_of(gamma), per_time, patience
        self.gamma = 1.0 if per_time else min(gamma, 1 - 1e-3)
        self.length, self.followed, self.stuck = np.zeros((3, runs), int)
        self.earned, self.share, self.squares = np.zeros((3, runs))
        self.change, self.origin = np.zeros(
            (2, runs, sources)
        )  # The latter holds the episode's first values.
        self.peak = np.full(runs, -np.inf)
        self.whole = np.ones(runs, bool)  # The trial began with its episode.
        self.path, self.pace, self.paced, self.scatter = np.zeros((4, runs, LONGEST_EPISODE * self.horizon))
        self.episodic = np.zeros(runs, bool)  # An episode has ended.
        self.weights, self.offset, self.scale = np.zeros((runs, sources)), np.zeros(runs), np.zeros(runs)

    @property
    def longest(self) -> Array:
        """The most steps in each run's trial."""
        return np.where(self.episodic, LONGEST_EPISODE, LONGEST) * self.horizon

    def is_fresh(self, run: int) -> bool:
        """Say whether a run's trial began with its episode, or else episodes are not known to end."""
        return bool(self.whole[run] or not self.episodic[run])

    def measure_by(self, run: int, weights: Array, offset: float, scale: float) -> None:
        """Set the reference value and the return scale by which a run's trial is judged while it lasts."""
        self.weights[run], self.offset[run], self.scale[run] = weights, offset, scale

    def step(
        self,
        steps: Steps,
        values: tuple[Array, Array],
        followed: Array,
        own_value: Array,
        learning: Array,
        bar: Array,
        halted: Array,
    ) -> dict[int, Ending]:
        """Count one transition of each run, and return the trials that it ends.

        Args:
            steps: The transitions. Each counts alone, whether or not it follows from the last.
            values: Each source's value of the state and of the next, ``(runs, sources)``.
            followed: Whether the action was the one that the policy on trial would take.
            own_value: That policy's value of the next state. It can stall only where this is positive.
            learning: Whether the policy is still learning, and so may get itself out of a stall.
            bar: The advantage that it must keep up with.
            halted: Whether it must end in any case.
        """
        self.origin = np.where((self.whole & (self.length == 0))[:, None], values[0], self.origin)
        behind = self._count(steps, values, bar)
        self.followed += followed
        self.stuck = np.where((own_value > self.peak) | (steps.reward != 0), 0, self.stuck + 1)
        self.peak = np.where(self.stuck > 0, self.peak, own_value + 1e-3 * np.abs(own_value))
        stalled = (self.stuck >= self.patience) & (own_value > 0) & ~steps.terminated & (not self.per_time)

        over = steps.terminated | steps.truncated
        self.episodic |= over
        ended, endings = over | halted | behind | stalled & ~learning | (self.length >= self.longest), {}
        for run in np.flatnonzero(ended).tolist():
            failed = bool(stalled[run] | behind[run] & ~over[run])
            trial = self._finished(run, over[run], bool(stalled[run]), learning[run])
            # The end of an episode owes its success to what came before, but a failure is its own.
            inherited = over[run] and not (self.whole[run] or failed)
            counts = 2 * self.followed[run] > self.length[run] and self.share[run] > 0 and not inherited
            endings[run] = Ending(trial if counts else None, failed)
            self.restart(run, with_episode=bool(over[run]))
        return endings

    def alike(self) -> Trials:
        """Make trials that nothing stops early, with the same settings."""
        trials = copy.deepcopy(self)
        trials.scale[:] = 0
        for run in range(len(self.scale)):
            trials.restart(run, with_episode=True)
        return trials

    def replay(self, steps: Steps, now: Array, later: Array) -> Iterator[tuple[int, Trial]]:
        """Yield the trials in another controller's transitions ``(runs, n)``, given the sources' values."""
        zeros, never = np.zeros(len(now)), np.zeros(len(now), bool)
        for row in range(now.shape[1]):
            values = now[:, row], later[:, row]
            endings = self.step(steps.take((slice(None), row)), values, ~never, zeros, never, zeros, never)
            yield from ((run, ending.trial) for run, ending in endings.items() if ending.trial)

    def _count(self, steps: Steps, values: tuple[Array, Array], bar: Array) -> Array:
        """Add a step to each trial's sums, and say which trials have fallen behind."""
        discount, goes_on, runs = self.gamma**self.length, self.gamma * ~steps.terminated, np.arange(len(bar))
        change = discount[:, None] * (goes_on[:, None] * values[1] - values[0])
        share = steps.duration / self.horizon if self.per_time else discount * (1 - goes_on)
        self.earned += discount * steps.reward
        self.change += change
        self.share += share
        self.squares += (discount * steps.reward + (change * self.weights).sum(1) - share * self.offset) ** 2
        advantage = (self.earned + (self.change * self.weights).sum(1)) / self.share - self.offset
        self.path[runs, self.length] = advantage
        lead = (advantage - self.pace[runs, self.length] - bar) * self.share
        paced, guess = self.paced[runs, self.length], (VALUE_ERROR * discount * self.scale) ** 2
        doubt = np.sqrt(
            (self.squares + guess + paced * self.scatter[runs, self.length] * self.share**2) / (1 + paced)
        )
        self.length += 1
        long_enough = (self.length >= SHORTEST * self.horizon) | (lead < -DISASTER * self.scale)
        judged = self.weights.any(1) & (self.scale > 0) & long_enough
        return judged & (lead < -BEHIND * doubt)

    def _finished(self, run: int, over: bool, stalled: bool, learning: bool) -> Trial:
        length, whole = self.length[run], self.whole[run]
        earned, change, share = self.earned[run], self.change[run], self.share[run]
        left = (1 - 1 / self.horizon) ** length
        covered = share if self.per_time else 1 - left
        # Each end at which a trial cuts into an episode rests on the reference value.
        cuts = left**2 * (not over) + (not self.is_fresh(run))
        weight = float(covered**2 / (covered + CUT * cuts))
        if stalled:  # It is scored as an episode that earns nothing more.
            change, share, weight = -self.origin[run], np.float64(1), weight if learning else 1.0
        elif whole and over:
            weight = covered if self.per_time else 1.0
            self._keep_pace(run, self.path[run, : length - 1] - self.path[run, length - 1])
        elif not over:
            earned -= share * self.pace[run, length - 1]
        return Trial._make(np.array([x]) for x in (earned, change, share, weight, self.is_fresh(run)))

    def _keep_pace(self, run: int, lags: Array) -> None:
        own = run, slice(len(lags))
        self.paced[own] = np.minimum(self.paced[own] + 1, PACED)
        rate, surprise = 1 / self.paced[own], lags - self.pace[own]
        self.pace[own] += rate * surprise
        self.scatter[own] = (1 - rate) * (self.scatter[own] + 2 * rate * surprise**2)

    def restart(self, run: int, *, with_episode: bool) -> None:
        """Begin a run's next trial, dropping the one in progress."""
        for sums in (self.length, self.followed, self.earned, self.share, self.squares, self.change):
            sums[run] = 0
        self.peak[run], self.whole[run] = -np.inf, with_episode

    def state_dict(self) -> State:
        """Return the running sums."""
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: state[name].copy() for name in self.state_dict()})
