"""Looking ahead: a search, in a `Simulator`, for ways to improve on a source's actions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyro_vt.algorithms.fvt.returns import HUGE
from pyro_vt.algorithms.fvt.simulator import Actor, Reward, Rollout, Simulator
from pyro_vt.algorithms.fvt.sparse import spread_out
from pyro_vt.algorithms.imitation import imitate
from pyro_vt.core.display import progress
from pyro_vt.core.memory import Memory, outputs_of
from pyro_vt.core.memory import branches as branches_of
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State

Branches = Callable[[int, int], Callable[[Array], Array]]
"""Gives the outputs of the source at a position, along so many imagined futures."""

OVERRIDE, SHIFT, RELEASE, GAIN, BIAS = range(5)
"""The ways of changing a plan. The first three apply to a window of steps, and the others last."""
NAME = "a network distilled from the look-ahead"
FINEST = 0.03
"""The least change that is tried in a Box action, as a share of half its range."""
AT_ONCE = 8
"""States from which a fixed set of plans is imagined together."""
LESSONS, EXAMPLES = 3, 640
"""Rounds of distillation, and the states that the look-ahead is asked about in each."""


class Plans(NamedTuple):
    """Sources with changes to their actions, along a leading axis. Actions are `ActionCodec.levels` here.

    A plan takes ``follows * (gain * source's action + bias) + offset``, so it still reacts to what happens.

    Attributes:
        source: The position of the one that it follows.
        gain: ``(n, entries)``. It lasts, as the bias does.
        bias: Likewise.
        follows: 0 where an entry is overridden, ``(n, steps, entries)``.
        offset: Of the same shape.
    """

    source: Array
    gain: Array
    bias: Array
    follows: Array
    offset: Array

    @classmethod
    def plain(cls, spaces: Spaces, source: int = 0, steps: int = 0) -> Plans:
        """Follow one source as it is, with room for windows over so many `steps`."""
        entries = spaces.action_codec.example.size
        gain, follows = np.ones((1, entries)), np.ones((1, steps, entries))
        return cls(np.array([source]), gain, 0 * gain, follows, 0 * follows)

    def take(self, rows: Any) -> Plans:
        """Select some."""
        return Plans._make(field[rows] for field in self)

    def joined(self, *others: Plans) -> Plans:
        """Append others."""
        return Plans._make(map(np.concatenate, zip(self, *others, strict=True)))

    def later(self) -> Plans:
        """Move on by one step."""
        follows, offset = np.ones_like(self.follows), np.zeros_like(self.offset)
        follows[:, :-1], offset[:, :-1] = self.follows[:, 1:], self.offset[:, 1:]
        return self._replace(follows=follows, offset=offset)

    def lasting(self) -> Plans:
        """Drop the windows."""
        return self._replace(follows=np.ones_like(self.follows), offset=np.zeros_like(self.offset))

    def actions(self, spaces: Spaces, outputs: Array, step: int, allowed: Array | None) -> Array:
        """Turn their sources' `outputs` ``(..., n, width)`` into packed actions at one step."""
        codec = spaces.action_codec
        levels = self.gain * codec.levels(codec.choose(outputs, allowed)) + self.bias
        if step < self.offset.shape[1]:
            levels = self.follows[:, step] * levels + self.offset[:, step]
        return codec.nearest(levels, allowed)

    def actor(self, simulator: Simulator, branches: Branches, allowed: Array | None) -> Actor:
        """Follow each plan in its own row of a rollout, whose first step is within what is `allowed`."""
        draws, spaces = simulator.draws, simulator.spaces
        groups = [(x, np.flatnonzero(self.source == x)) for x in np.unique(self.source).tolist()]
        asked = [
            (rows if len(groups) > 1 else slice(None), branches(x, draws * len(rows))) for x, rows in groups
        ]
        outputs = np.empty((draws, len(self.source), spaces.actions))

        def actor(obs: Array, step: int) -> Array:
            for rows, ask in asked:
                outputs[:, rows] = ask(obs[:, rows].reshape(-1, spaces.size)).reshape(
                    draws, -1, spaces.actions
                )
            return self.actions(spaces, outputs, step, simulator.allowed(obs) if step else allowed)

        return actor

    def mutated(
        self,
        rng: np.random.Generator,
        spaces: Spaces,
        kind: Array,
        start: Array,
        reach: int,
        leeway: Array | None = None,
    ) -> Plans:
        """Change each at random, in some of its entries.

        Args:
            rng: Behind the changes.
            spaces: The task's.
            kind: Of each plan's change.
            start: Where its window starts.
            reach: The longest window.
            leeway: The most by which each entry may move. With any, nothing is overridden or reversed.
        """
        count, steps, entries = self.offset.shape
        kind, start, codec = kind[:, None], start[:, None], spaces.action_codec
        stop = start + (reach + 1) ** rng.random((count, 1)) // 1
        finest = 1.2 / codec.counts if hasattr(codec, "counts") else FINEST  # Enough to reach a neighbour.
        chosen = rng.random((count, entries))
        chosen = chosen <= np.maximum(chosen.min(1, keepdims=True), rng.random((count, 1)))
        window = ((np.arange(steps) >= start) & (np.arange(steps) < stop))[..., None] & chosen[:, None]
        move = rng.choice([-1, 1], (count, entries)) * finest ** rng.random((count, entries))
        level = np.clip(rng.uniform(-1.5, 1.5, (count, 1, entries)), -1, 1)
        turned = rng.random((count, 1)) < 0.3
        if leeway is not None:
            move, kind, turned = move * leeway, np.where(kind == OVERRIDE, SHIFT, kind), turned & False
        override, shift, release = (window & (kind[..., None] == x) for x in (OVERRIDE, SHIFT, RELEASE))
        gain = np.where(turned, -self.gain, self.gain * np.exp(move))
        return Plans(
            self.source,
            np.where(chosen & (kind == GAIN), gain.clip(-4, 4), self.gain),
            np.clip(self.bias + (chosen & (kind == BIAS)) * move, -2, 2),
            np.where(override, 0, np.where(release, 1, self.follows)),
            np.where(override, level, ~release * (self.offset + shift * move[:, None])),
        )


def follow(
    simulator: Simulator, source: Source, starts: Array, steps: int, rng: np.random.Generator
) -> Rollout:
    """Roll a source out afresh from each of `starts` ``(n, size)``, with noise of its own."""
    plans = Plans.plain(simulator.spaces).take([0] * len(starts))
    actor = plans.actor(simulator, lambda _, count: branches_of(source, simulator.spaces, count), None)
    return simulator.roll_out(actor, starts, simulator.noise(rng, steps, len(starts)))


@dataclass(frozen=True)
class Reference:
    """The value on which plans end: a weighted sum of a few sources' own, and an offset."""

    sources: Sequence[Source]
    weights: Array
    offset: float

    def __call__(self, obs: Array, spaces: Spaces) -> Array:
        """Value packed observations ``(n, size)``."""
        each = (
            self.weights[i] * self.sources[i].state_values(obs, spaces)
            for i in self.weights.nonzero()[0].tolist()
        )
        return sum(each, np.full(len(obs), self.offset))


@dataclass(frozen=True)
class Planner:
    """What plans are judged by.

    Attributes:
        simulator: A few draws of the dynamics.
        reference: The value of the state in which a plan ends.
        gamma: The discount.
        horizon: The steps that are imagined.
        margin: What a plan must gain if it ends far from where the first does. Nearer, their errors cancel.
        value_error: A gain in the value of the last state counts only beyond this.
        spread: What counts as far, along each entry of the observation.
        caution: Standard deviations among the draws that are taken off a gain.
        anchors: So many plans come first and need no margin, nor does one that ends near any of them.
    """

    simulator: Simulator
    reference: Reference
    gamma: float
    horizon: int
    margin: float
    value_error: float
    spread: Array
    caution: float = 0.5
    anchors: int = 1

    def gains(
        self, plans: Plans, obs: Array, allowed: Array | None, branches: Branches, rng: np.random.Generator
    ) -> Array:
        """Imagine each plan from each of `obs`. Give its return less the first's, ``(draws, obs, n)``."""
        simulator, count = self.simulator, len(plans.source)
        each = plans.take(np.tile(np.arange(count), len(obs)))
        actor = each.actor(simulator, branches, None if allowed is None else allowed.repeat(count, 0))
        noise = simulator.noise(rng, self.horizon)
        rollout = simulator.roll_out(actor, obs.repeat(count, 0), noise - noise.mean(1, keepdims=True))
        last = self.reference(rollout.obs[-1].reshape(-1, obs.shape[-1]), simulator.spaces)
        parts = rollout.earned(self.gamma), rollout.alive[-1].ravel() * last, rollout.obs[-1] / self.spread
        each_plan = (x.reshape(simulator.draws, len(obs), count, -1) for x in parts)
        earned, last, ends = (x - x[:, :, :1] for x in each_plan)
        gains = (earned + self.gamma**self.horizon * (last - last.clip(0, self.value_error)))[..., 0]
        apart = np.linalg.norm(ends[:, :, :, None] - ends[:, :, None, : self.anchors], axis=-1).min(-1)
        gains -= self.margin * apart.clip(max=1)
        return np.nan_to_num(gains, nan=-HUGE).clip(-HUGE, HUGE)

    def merits(self, gains: Array) -> Array:
        """Discount `gains` for the draws' disagreement, ``(obs, plans)``."""
        return gains.mean(0) - self.caution * gains.std(0)


@dataclass(frozen=True, eq=False)
class PlannedPolicy:
    """A look-ahead that no longer changes. It weighs the same plans, under the same noise, in every state.

    Attributes:
        planner: What they are judged by.
        source: The one that they all follow.
        plans: The first is taken unless another gains.
        states: Some that were visited, from which it is distilled.
    """

    planner: Planner
    source: Source
    plans: Plans
    states: Array

    def chosen(self, obs: Array, allowed: Array | None, memory: Memory | None = None) -> Plans:
        """Give the best plan in each of `obs` ``(n, size)``. A controller goes on from its `memory`."""
        spaces, best = self.planner.simulator.spaces, np.zeros(len(obs), int)
        for start in range(0, len(obs), AT_ONCE):
            rows = slice(start, start + AT_ONCE)
            gains = self.planner.gains(
                self.plans,
                obs[rows],
                None if allowed is None else allowed[rows],
                lambda _, count: branches_of(self.source, spaces, count, memory),
                np.random.default_rng(0),
            )
            best[rows] = self.planner.merits(gains).argmax(-1)
        return self.plans.take(best)

    def actions(self, obs: Array, allowed: Array | None, memory: Memory | None = None) -> Array:
        """Give packed actions within what is `allowed`."""
        spaces = self.planner.simulator.spaces
        outputs = outputs_of(self.source, spaces, obs, memory)
        if not np.isfinite(outputs).all():
            return spaces.action_codec.choose(outputs, allowed)
        return self.chosen(obs, allowed, memory).actions(spaces, outputs, 0, allowed)

    @cached_property
    def distilled(self) -> Source:
        """A network that acts alike, taught where its own rollouts lead, as in DAgger (Ross et al., 2011).

        Where the plans end on Q-values, it is a Q-function.
        """
        simulator, reference = self.planner.simulator, self.planner.reference
        spaces, rng = simulator.spaces, np.random.default_rng(0)
        valued = spaces.discrete and any(source.q is not None for source in reference.sources)

        def taught(obs: Array, actions: Array) -> Source:
            network = imitate(spaces, obs, actions, reference(obs, spaces) if valued else None)
            return Source(NAME, network.q, network.weights) if valued else Source(NAME, policy=network)

        with progress("Distilling the look-ahead", LESSONS + 1, shown=True) as advance:
            obs, actions = self.states, self.actions(self.states, simulator.allowed(self.states))
            for _ in range(LESSONS):
                advance(1)
                rollout = follow(simulator, taught(obs, actions), self.states, 2 * self.planner.horizon, rng)
                visited = rollout.obs[rollout.alive > 0.5]
                fresh = visited[spread_among(visited, rng)]
                obs = np.vstack([obs, fresh])
                actions = np.concatenate(
                    [actions, simulator.answer(lambda x: self.actions(x, simulator.allowed(x)), fresh)]
                )
            return taught(obs, actions)

    def state_dict(self) -> State:
        """Return all but the source."""
        simulator, reference, *numbers = vars(self.planner).values()
        parts = {
            "reference": [reference.weights, reference.offset],
            "numbers": numbers,
            "states": self.states,
        }
        return parts | {"simulator": simulator.state_dict(), "plans": list(self.plans)}

    @classmethod
    def from_state(
        cls, state: State, source: Source, spaces: Spaces, reward: Reward | None, sources: Sequence[Source]
    ) -> PlannedPolicy:
        """Rebuild it from `state_dict`."""
        simulator = Simulator.from_state(state["simulator"], spaces, reward)
        planner = Planner(simulator, Reference(sources, *state["reference"]), *state["numbers"])
        return cls(planner, source, Plans(*state["plans"]), state["states"])


def spread_among(obs: Array, rng: np.random.Generator) -> Array:
    """Choose `EXAMPLES` rows: half at random, and half far apart, since rare states often decide a return."""
    rows = rng.permutation(len(obs))[: 3 * EXAMPLES]
    apart = spread_out(obs[rows] / (obs[rows].std(0) + 1e-30), EXAMPLES // 2)
    return np.union1d(rows[: EXAMPLES // 2], rows[apart])
