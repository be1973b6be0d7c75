"""What a policy would earn, by rollouts in the belief about dynamics, with all that may be wrong in them."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ndtr

from pyro_vt.algorithms.fvt.advice import alike
from pyro_vt.algorithms.fvt.dynamics import DRAWS, DynamicsBelief, ages
from pyro_vt.algorithms.fvt.planning import PlannedPolicy, Plans
from pyro_vt.algorithms.fvt.simulator import Rollout, inputs_of
from pyro_vt.core.learner import Steps
from pyro_vt.core.memory import branches
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array

STARTS = 16
"""Rollouts under each draw."""
PIECE = 100
"""Steps that are imagined at once."""
PLANNED, HELD = 200, 3
"""A look-ahead is followed once under each draw for at most so many steps, and keeps a plan for so many."""
PLACES, FAR = 10_000, 2.0
"""Real transitions that are looked up. A step is untried if it is so many of their gaps from them all."""
NEAR = 0.8
"""Within this many standard deviations of one it never is."""
UNTRIED, REMOTE = 0.4, 4.0
"""What such a step may be out by, as a share of the rewards' range. So much further, it is twice that."""
WORSE = 0.5
"""It is expected to earn less by this share of that: a controller avoids the places where things go badly."""
UNMODELLED = 0.004
"""What any step may be out by, likewise, for all that the model cannot express."""


class Estimate(NamedTuple):
    """A policy's total reward.

    Attributes:
        returns: In each rollout, ``(draws, starts)``. Every policy meets the same draws, starts and noise.
        starts: How many real ones those were drawn from; infinity if the returns are themselves real.
        error: The standard deviation that faults of the model add.
        new_states: The share of its steps in states unlike any that were seen.
        new_actions: The share in known states, with an action that was not tried there.
    """

    returns: Array
    starts: float
    error: float = 0.0
    new_states: float = 0.0
    new_actions: float = 0.0

    @property
    def mean(self) -> float:
        """The expected total."""
        return float(self.returns.mean())

    @property
    def untried(self) -> float:
        """The share of its steps that no transition resembles."""
        return self.new_states + self.new_actions

    @property
    def std(self) -> float:
        """The standard deviation of that expectation."""
        luck, (draws, rows) = self.returns.var(1, ddof=1).mean(), self.returns.shape
        belief = max(self.returns.mean(1).var() - luck / rows, 0)
        return float(np.sqrt(belief + luck / self.starts + luck / (draws * rows) + self.error**2))

    def p_better(self, other: Estimate) -> float:
        """Give the probability that it earns more than another."""
        if self.returns.shape != other.returns.shape:
            return float(ndtr((self.mean - other.mean) / (np.hypot(self.std, other.std) + 1e-300)))
        lead = Estimate(self.returns - other.returns, self.starts, np.hypot(self.error, other.error))
        return float(ndtr(lead.mean / (lead.std + 1e-300)))


class Totals(NamedTuple):
    """Sums along some rollouts, with a first axis for each `PIECE` of them.

    Attributes:
        returns: Of each rollout.
        steps: That earn them.
        untried: Those of the steps that are far from real states, far from transitions, and remote.
    """

    returns: Array
    steps: Array
    untried: Array

    def whole(self) -> Totals:
        """Add up the pieces."""
        return Totals._make(x.sum(0) for x in self)


def observed(steps: Steps, length: int, gamma: float = 1.0) -> Estimate:
    """Estimate what the controller behind some transitions earns in `length` steps, from its own rewards."""
    age = ages(steps)
    if not (steps.terminated | steps.truncated)[:-1].any():
        age = age % length
    stretch, counted = (age == 0).cumsum() - 1, age < length
    totals, covered = (np.bincount(stretch, x * counted * gamma**age) for x in (steps.reward, 1.0))
    whole, ended = (gamma ** np.arange(length)).sum(), np.bincount(stretch, steps.terminated & counted) > 0
    complete = ended | (np.bincount(stretch) >= min(length, age.max() + 1))
    totals = np.where(ended, totals, totals * whole / covered)[complete]
    if len(totals) < 2:
        return Estimate(np.full((1, 2), totals.mean()), 1, UNTRIED * whole * float(np.ptp(steps.reward)))
    return Estimate(totals[None], math.inf)


class Forecaster:
    """Rolls policies out from where real episodes began, or from anywhere visited if none has ended.

    Args:
        dynamics: Fitted to `steps`.
        steps: All the transitions.
        length: The steps to add up, unless the task terminates first.
        gamma: A discount.
        only: A controller that took every action. No other has then been tried, however near its state.
    """

    def __init__(
        self,
        dynamics: DynamicsBelief,
        steps: Steps,
        length: int,
        gamma: float = 1.0,
        only: Source | None = None,
    ) -> None:
        self.spaces, self.steps, self.gamma, self.only = dynamics.spaces, steps, gamma, only
        self._known: dict[Source, Totals] = {}
        self.simulator, self.length = (
            dynamics.simulator.take(slice(1, None)),
            min(length, dynamics.limit or length),
        )
        over, rng = steps.terminated | steps.truncated, np.random.default_rng(0)
        starts = steps.obs[ages(steps) == 0] if over[:-1].any() else steps.obs
        self.count = len(starts) if over[:-1].any() else -(-len(starts) // length)
        self.starts = starts[np.resize(rng.permutation(len(starts)), (DRAWS, STARTS))]
        self.bias = dynamics.accuracy(
            dynamics.simulator.take([0]), steps, min(self.length, 25), lambda obs: 0 * obs[:, 0], 1.0, 512
        ).bias
        rewards = steps.reward if steps.terminated.all() else steps.reward[~steps.terminated]
        spread = np.ptp(np.quantile(rewards, [0.002, 0.998]))
        self.unit = float(spread or 2 * abs(rewards).mean() or 2 * abs(steps.reward).mean())

    @cached_property
    def _places(self) -> tuple[Array, list[tuple[KDTree, float]]]:
        """Index real states, alone and with their actions, each with the distance that counts as far."""
        steps, states = self.steps, self.spaces.inputs
        rows = np.random.default_rng(0).permutation(len(steps.reward))[:PLACES]
        inputs = inputs_of(self.spaces, steps.obs[rows], steps.action[rows])
        spread = np.append(
            inputs[:, :states].std(0), np.full(inputs.shape[1] - states, 3**-0.5)
        )  # As if uniform.
        spread = np.where(spread > 0, spread, 1)
        trees = [KDTree(inputs[:, :size] / spread[:size]) for size in (states, inputs.shape[1])]
        apart = float(np.quantile(trees[0].query(trees[0].data[:512], [min(2, len(rows))])[0], 0.95))
        return spread, [(tree, max(FAR * apart, NEAR)) for tree in trees]

    def _untried(self, rollout: Rollout) -> Array:
        """Give the shares of a rollout's steps far from real states, far from transitions, and remote."""
        (spread, trees), thin = self._places, np.s_[:: max(len(rollout.action) // 20, 1), :, :2]
        inputs = inputs_of(self.spaces, rollout.obs[:-1][thin], rollout.action[thin]) / spread
        states, both = (
            tree.query(inputs[..., : tree.m], distance_upper_bound=REMOTE * bound)[0] / bound
            for tree, bound in trees
        )
        other = np.array(False)
        if self.only is not None:
            obs, codec = rollout.obs[:-1][thin].reshape(-1, self.spaces.size), self.spaces.action_codec
            outputs = self.simulator.answer(partial(self.only.actor.outputs, spaces=self.spaces), obs)
            own = codec.choose(outputs, self.simulator.allowed(obs))
            other = ~alike(
                codec,
                own.reshape(rollout.action[thin].shape),
                rollout.action[thin],
                self.steps.action[-PLACES:],
            )
        far = states > 1, (both > 1) | other, both > REMOTE
        return np.array([np.average(x, weights=rollout.alive[:-1][thin] + 1e-300) for x in far])

    def _pieces(self, policy: Source | PlannedPolicy, starts: Array, length: int) -> Iterator[Rollout]:
        """Follow a policy, in rollouts that each take up where the last ended."""
        simulator, rng, alive = self.simulator, np.random.default_rng(0), 1.0
        source = policy.source if isinstance(policy, PlannedPolicy) else policy
        ask = branches(source, self.spaces, starts[..., 0].size)
        plans = Plans.plain(self.spaces)

        def actor(obs: Array, step: int) -> Array:
            nonlocal plans
            rows = obs.reshape(-1, self.spaces.size)
            allowed = simulator.allowed(rows)
            if isinstance(policy, PlannedPolicy) and not step % HELD:
                plans = policy.chosen(rows, allowed)
            actions = plans.actions(self.spaces, ask(rows), step % HELD, allowed)
            return actions.reshape(obs.shape[:2] + actions.shape[1:])

        for done in range(0, length, PIECE):
            noise = simulator.noise(rng, PIECE, STARTS)[: length - done, :, : starts.shape[1]]
            rollout = simulator.roll_out(actor, starts, noise)
            yield (rollout := rollout._replace(alive=alive * rollout.alive))
            starts, alive = rollout.obs[-1], rollout.alive[-1] * self.gamma**PIECE
            if alive.max() < 1e-3:
                break

    def _totals(self, policy: Source | PlannedPolicy, starts: Array, length: int) -> Totals:
        pieces = []
        for rollout in self._pieces(policy, starts, length):
            lived = rollout._replace(reward=np.ones_like(rollout.reward)).earned(self.gamma).mean()
            pieces.append((rollout.earned(self.gamma), lived, lived * self._untried(rollout)))
        return Totals._make(map(np.array, zip(*pieces, strict=True)))

    def __call__(self, policy: Source | PlannedPolicy) -> Estimate:
        """Forecast a policy. A look-ahead is slow to follow, so only its gain over its source is measured."""
        source = policy.source if isinstance(policy, PlannedPolicy) else policy
        if source not in self._known:
            self._known[source] = self._totals(source, self.starts, self.length).whole()
        returns, steps, untried = self._known[source]
        shares = untried / steps
        if isinstance(policy, PlannedPolicy):
            few = self.starts[np.arange(DRAWS), np.arange(DRAWS) % STARTS][:, None], min(self.length, PLANNED)
            own, plain = self._totals(policy, *few), self._totals(source, *few)
            gains, (_, covered, untried), lived = (
                own.whole().returns - plain.whole().returns,
                own.whole(),
                plain.steps.sum(),
            )
            if self.length > PLANNED and len(own.steps) == len(plain.steps):
                # An early gain may be made only once, so it is the late one that goes on.
                gains += (
                    (own.returns[-1] - plain.returns[-1]) * max(steps - lived, 0) / max(plain.steps[-1], 1)
                )
            returns, shares, steps = returns + gains, untried / covered, steps * covered / lived
        unknown = steps * self.unit * UNTRIED * shares[1:].sum()
        error = np.hypot(steps * self.bias, unknown + steps * self.unit * UNMODELLED)
        return Estimate(
            returns - WORSE * unknown, self.count, float(error), shares[0], max(shares[1] - shares[0], 0)
        )
