"""One run's look-ahead: when its model is fitted, when it plans, and what it says of the sources."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pyro_vt.algorithms.fvt.advice import is_greedy
from pyro_vt.algorithms.fvt.dynamics import Accuracy, DynamicsBelief, experience
from pyro_vt.algorithms.fvt.planning import (
    BIAS,
    GAIN,
    OVERRIDE,
    SHIFT,
    PlannedPolicy,
    Planner,
    Plans,
    Reference,
)
from pyro_vt.algorithms.fvt.returns import Outlook
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.fvt.simulator import Simulator
from pyro_vt.algorithms.fvt.sparse import spread_out
from pyro_vt.algorithms.fvt.stages import Staged, Stages, share
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.memory import Memories, branches
from pyro_vt.core.replay import Replay
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

PLANS, SEARCH_DRAWS, FINALISTS, CHECK_DRAWS = 30, 2, 3, 8
"""The plans of a round and the draws under which each is imagined; then the same for the best few."""
CHANGES = [0.4, 0.25, 0.1, 0.125, 0.125]
"""How often each kind of change to a plan is tried."""
RIVALS = 4
"""One round in so many also tries another source."""
PAUSES = 2, 8
"""Steps between rounds. They grow while rounds find little, and without a plan up to the horizon."""
LITTLE = 0.006
"""A gain of this many standard deviations of the reward, for each step of the horizon."""
DEPLOYED_PLANS, DRAWS = 20, 4
"""The plans and the draws that a deployed look-ahead keeps. Sources are compared under as many."""
WARY = 2.0
"""The caution of a look-ahead that is to stay near its data."""
MARGIN, UNSEEN = 2.0, 0.3
"""What a plan must gain, in errors of a return as measured on seen transitions, plus those on unseen ones."""
FIRST_FIT, GROWTH, UPDATES = 6, (0.2, 1.5), 3
"""Transitions before the first fit; their growth between fits, in use and out of it; and Adam's steps."""
RECENT = 512
"""The latest transitions, on which errors are measured."""
REHEARSED, STATES = 8, 12
"""The most sources that are rolled out to compare them, and from how many states."""
LEEWAY, LEAST_LEEWAY = 0.5, 0.1
"""What a round may change, in standard deviations of the actions taken, and in halves of their range."""
SPARSE = 0.85
"""Rewards are sparse if more than this share of them are zero."""
DEPARTED = 0.1
"""The share of a trial's steps that must leave the base for it to count as looking ahead."""
CHANGED = 32
"""If most of so many latest steps contradict the model, the plant has changed, and it starts afresh."""
MEMORY = 256
"""Rounds over which the gain that plans promise is averaged."""


class Decision(NamedTuple):
    """What a step adds to the search, which counts only once the step has been taken.

    Attributes:
        plan: The best one so far.
        pause: Steps between rounds.
        wait: Steps until the next.
        promised: Sums, which fade, of 1, of the chosen plan's gain, and of that gain's standard error.
    """

    plan: Plans
    pause: int
    wait: int
    promised: Array


class LookAhead:
    """A belief about dynamics, and a plan that is improved in it from step to step.

    Attributes:
        logged: The copy of the logged controller, if there is one.
        base: The policy that plans improve on. In plans, these two have positions after the sources'.
        accuracy: As last measured. Before that, the model has the benefit of the doubt.
        error: Of a return, on transitions that the model had not yet seen, if that is greater.
        surprise: A running mean of that times the error that fitting left. News leaves none; contacts do.
        sparse: Whether rewards are so rare that a correction of the values is left to find them.
        imagined: As in `Outlook`.
        lasting: The source, gain and bias that did best in those rollouts.
        lead: What that credibly gains over the base. Where it does, it takes the base's place.
        fitting: The next model, while it is being fitted.
        rehearsals: The rollouts that are due: each a list of options, or empty for changes to the base.
        put_off: Whether the last step did no `upkeep`.
    """

    _NUMBERS = (
        "lead",
        "error",
        "surprise",
        "departures",
        "changed_at",
        "sparse",
        "next_fit",
        "next_rehearsal",
        "known",
        "fitted_at",
        "put_off",
        "rehearsals",
    )

    def __init__(self, setup: Setup, settings: FVTSettings, run: int, memories: Memories) -> None:
        self.settings, self.run, self.memories, self.spaces = settings, run, memories, setup.spaces
        self.sources, self.seed = memories.sources[run], setup.seeds[run]
        self.gamma = 1.0 if settings.criterion == "average" else setup.gamma
        self.dynamics = DynamicsBelief(setup.spaces, self.seed, settings.known_reward)
        self.reference = Reference(self.sources, np.zeros(len(self.sources)), 0.0)
        self.accuracy, self.imagined = Accuracy(0, 0.0, 0.0, 0.0), np.zeros(len(self.sources) + 1)
        self.lead = self.error = self.surprise = self.departures = 0.0
        self.changed_at, self.sparse = 0, False
        self._correctable = settings.reward is None and any(map(is_greedy, self.sources))
        self.logged: Source | None = None
        self.base, self.lasting = self.sources[0], self._plain(0)
        self.decision = Decision(self.lasting, PAUSES[0], 0, np.zeros(3))
        self.next_fit, self.next_rehearsal, self.known, self.fitted_at = FIRST_FIT, 4 * FIRST_FIT, 0, 0
        self.fitting, self.rehearsals, self.put_off = Staged(self._fitting), list[list[int]](), False
        self._aged: Simulator | None = None
        self._pending: tuple[bytes, Decision] | None = None

    def _plain(self, position: int) -> Plans:
        return Plans.plain(self.spaces, position, self.settings.lookahead)

    @property
    def options(self) -> list[Source]:
        """The policies that plans can follow, by position."""
        return [*self.sources, self.logged or self.base, self.base]

    @property
    def position(self) -> int:
        """The base's."""
        return next(position for position, x in enumerate(self.options) if x is self.base)

    def follow(self, base: Source) -> None:
        """Improve on another policy from now on."""
        self.base, self._pending = base, None

    def branches(self, position: int, count: int, *, fresh: bool = False) -> Callable[[Array], Array]:
        """Give an option's outputs along imagined futures, with its real memory unless it is `fresh`."""
        memory = None if fresh else self.memories.of.get((self.run, position))
        return branches(self.options[position], self.spaces, count, memory)

    @property
    def useful(self) -> bool:
        """Whether the model is good enough to plan in."""
        return self.accuracy.horizon > 1 and not self.sparse

    @property
    def searching(self) -> bool:
        """Whether the next step has a round of planning."""
        return self.useful and self.decision.wait <= 0

    @property
    def little(self) -> float:
        """A gain that is not worth the search."""
        return LITTLE * self.accuracy.horizon * float(self.dynamics.kept.reward.std())

    @property
    def _stuck(self) -> bool:
        """Whether no plan has yet gained on sources that have no values."""
        return not (self.decision.promised[1] > 0 or self.reference.weights.any())

    @property
    def _leeway(self) -> Array | None:
        """How far one round may move a Box action, unless some source's values can warn against others.

        A rule's actions follow from the state, so they show little of what others do or cost.
        """
        taken = self.dynamics.kept.action
        if self.reference.weights.any() or taken.dtype.kind != "f":
            return None
        return np.maximum(LEEWAY * self.spaces.action_codec.levels(taken).std(0), LEAST_LEEWAY)

    @property
    def standing(self) -> float:
        """The model's weight beside the sources' values, from 0 to 1, by how well each foresees returns."""
        values = self.accuracy.value_error**2
        return values / (values + MARGIN**2 * self.surprise) if values else 1.0

    def outlook(self) -> Outlook:
        """Say what the model expects of the sources, and of looking ahead."""
        count, gain, doubt = self.decision.promised
        gain, doubt, error = max(gain, 0) / (count + 1) + self.lead, doubt / (count + 1), self.accuracy.error
        if not self.useful:
            return Outlook(self.imagined, possible=not (self.dynamics.fitted or self.sparse), clarity=1.0)
        clarity = gain / (gain + error + self.little + 1e-300) if count and not self._stuck else 1.0
        clarity *= self.standing
        return Outlook(
            self.imagined, True, clarity, clarity * gain, gain > 2 * doubt + self.error / 2 + self.little
        )

    def planner(self, rng: np.random.Generator, draws: int) -> Planner:
        """Judge plans under some draws, as far ahead and as warily as the measured errors allow."""
        return Planner(
            self.dynamics.simulator.some(rng, draws),
            self.reference,
            self.gamma,
            self.accuracy.horizon,
            (MARGIN * self.accuracy.error + UNSEEN * self.error) / self.standing,
            self.accuracy.value_error,
            self.dynamics.kept.next_obs.std(0) + 1e-30,
        )

    def act(self, obs: Array, allowed: Array | None, outputs: Array, step: int, trust: Array) -> Array:
        """Give the packed action for one real state, changing nothing.

        Args:
            obs: The state.
            allowed: What is allowed there, or None.
            outputs: The base's.
            step: Fixes the random draws.
            trust: In each source, by which others are tried.
        """
        if not np.isfinite(outputs).all():  # No plan may hide that from the user.
            return self.spaces.action_codec.choose(outputs, allowed)
        key = obs.tobytes() + (b"" if allowed is None else allowed.tobytes())
        if self._pending is None or self._pending[0] != key:
            decision = self.decision
            if not self.useful:
                decision = decision._replace(plan=self._plain(self.position))
            elif self.searching:
                decision = self._round(obs, allowed, step, trust)
            self._pending = key, decision
        plan = self._pending[1].plan
        if (position := int(plan.source[0])) != self.position:
            outputs = self.branches(position, 1)(obs[None])[0]
        return plan.actions(self.spaces, outputs[None], 0, allowed)[0]

    def _round(self, obs: Array, allowed: Array | None, step: int, trust: Array) -> Decision:
        """Weigh the default, the base, the last plan, and changes to them."""
        rng = np.random.default_rng(self.seed.integer("plans", step))
        (plan, pause, _, promised), horizon = self.decision, self.accuracy.horizon
        base, count = self._plain(self.position), PLANS - 3
        parents = (self.lasting if self.lead else base).joined(base, plan)
        kind, start = rng.choice(len(CHANGES), count, p=CHANGES), rng.uniform(-0.5, 1, count).clip(0) ** 2
        changed = parents.take(rng.choice(3, count, p=[0.15, 0.15, 0.7]))
        leeway = None if self._stuck and step >= CHANGED else self._leeway
        plans = parents.joined(changed.mutated(rng, self.spaces, kind, start * horizon // 1, horizon, leeway))
        if rng.integers(RIVALS) == 0:
            rival = int(rng.choice(len(trust), p=(trust + 1 / len(trust)) / 2))
            plans = plans.take(slice(-2)).joined(plan._replace(source=np.array([rival])), self._plain(rival))
        state = obs[None], None if allowed is None else allowed[None], self.branches, rng
        little = self.little
        search, planner = (
            self._exploring(replace(self.planner(rng, x), anchors=2), step)
            for x in (SEARCH_DRAWS, CHECK_DRAWS)
        )
        rough = (gains := search.gains(plans, *state)).mean(0)[0]
        # The best of many noisy estimates is too high, so a new plan must win again under more draws.
        if rough.max() > rough[2] + little / 2:
            plans = plans.take([0, 1, 2, *(3 + np.argsort(-rough[3:])[:FINALISTS])])
            gains = planner.gains(plans, *state)
            merits = planner.merits(gains)[0]
            best, found = int(merits.argmax()), merits.max() - merits[:3].max() > little
        else:
            best, found = 2, False
        gain = gains[:, 0, best]
        pause = PAUSES[0] if found else min(pause + 1, PAUSES[1] if gain.any() else horizon)
        promised = (1 - 1 / MEMORY) * promised + [1, gain.mean(), gain.std() / len(gain) ** 0.5]
        return Decision(plans.take([best]), pause, min(pause, horizon), promised)

    def _exploring(self, planner: Planner, step: int) -> Planner:
        """Hold one draw of the reward for a while, where no source's values say where the reward lies.

        If no plan has yet gained, hold one of the dynamics too. A rule's own actions may never show theirs.
        """
        if self.reference.weights.any():
            return planner
        whole, own = self.dynamics.simulator, planner.simulator
        drawn = whole.take([1 + step // self.settings.lookahead % (whole.draws - 1)] * own.draws)
        stuck = self._stuck and step >= CHANGED
        return replace(planner, simulator=drawn if stuck else replace(own, payoff=drawn.payoff))

    def advance(self, *, followed: bool, departed: bool) -> None:
        """Move past a real step. Say whether it `followed` the plan within an episode, and left the base."""
        self.departures += 1 - DEPARTED if departed else -DEPARTED
        plan, pause, wait, promised = self.decision if self._pending is None else self._pending[1]
        later = (
            (plan.later(), pause, wait - 1) if followed else (plan.lasting(), max(pause // 4, PAUSES[0]), 0)
        )
        self.decision, self._pending = Decision(*later, promised), None

    def end_trial(self) -> bool:
        """Say whether the steps since the last call left the base often enough to be another policy's."""
        departed, self.departures = self.departures > 0, 0.0
        return departed

    def experience(self, replay: Replay) -> Steps:
        """Return the transitions of the plant as it now is."""
        if self.changed_at:
            return replay.steps(
                replay.latest(min(replay.lived - self.changed_at, self.settings.window)), self.run
            ).take(0)
        return experience(replay, self.run, self.settings.window)

    def upkeep(self, replay: Replay, *, in_use: bool, busy: bool) -> None:
        """Do one step's share of the work on the model. A step that is `busy` leaves it to the next."""
        self.put_off = busy and not self.put_off
        if self.put_off:
            return
        if self.rehearsals:
            self._rehearse(self.rehearsals.pop(0))
            return
        if in_use:
            self._keep_up(replay)
        self.fitting.turn()

    def _keep_up(self, replay: Replay) -> None:
        """Take in the latest steps, every few. If they contradict the model, refit it soon."""
        if self.useful and (fresh := replay.lived - self.known) >= min(2 + replay.total // 50, 16):
            steps = replay.steps(replay.latest(min(fresh, self.settings.window)), self.run).take(0)
            if self.dynamics.add(steps) > 0.5:
                self.next_fit = min(self.next_fit, replay.total + CHANGED)
            self.known = replay.lived

    def is_due(self, replay: Replay) -> bool:
        """Say whether it is time to `refit`."""
        return replay.total >= self.next_fit and self.fitting.given is None and not self.rehearsals

    def refit(
        self, replay: Replay, reference: Reference, trust: Array, *, in_use: bool, logged: bool
    ) -> None:
        """Begin to fit the model afresh, which `upkeep` goes on with. After a log it is done at once."""
        if logged:
            self.changed_at = 0
            self.fitting.cancel()
        elif replay.lived - self.changed_at >= CHANGED and replay.total > 4 * CHANGED:
            latest = replay.steps(replay.latest(CHANGED), self.run).take(0)
            if self.dynamics.fitted and self.dynamics.contradicted(latest) > 0.75:
                self._forget(replay.lived)
        steps, unseen = self.experience(replay), 0.0
        self.sparse = self._correctable and bool((steps.reward == 0).mean() > SPARSE)
        if self.sparse:
            self.reference, self.imagined = reference, 0 * self.imagined
            self.next_fit = replay.total + len(steps.reward) // 2
            return
        if self._aged is not None and not logged:  # Errors on its own transitions flatter a model.
            latest = steps.take(slice(self.fitted_at - replay.lived, None))
            unseen = self._accuracy(self._aged, latest, reference, 32).error
        self.fitting.start(
            transitions=list(steps),
            carried=self.dynamics.carried(),
            values=[reference.weights, reference.offset],
            likely=np.argsort(-trust, kind="stable")[:REHEARSED].tolist(),
            counts=[replay.lived, replay.total],
            unseen=unseen,
            in_use=in_use,
            logged=logged,
        )
        if logged:
            self.fitting.turn(to_the_end=True)
            while self.rehearsals:
                self._rehearse(self.rehearsals.pop(0))

    def _forget(self, lived: int) -> None:
        """Keep only the latest transitions, since the plant has changed."""
        self.changed_at, self.next_rehearsal, self.lead = lived - CHANGED, 0, 0.0
        self.lasting, self._aged = self._plain(self.position), None

    def _accuracy(self, mean: Simulator, steps: Steps, reference: Reference, stretches: int) -> Accuracy:
        value = partial(reference, spaces=self.spaces)
        return self.dynamics.accuracy(mean, steps, self.settings.lookahead, value, self.gamma, stretches)

    def _fitting(
        self,
        transitions: list[Any],
        carried: State,
        values: list[Any],
        likely: list[int],
        counts: list[int],
        unseen: float,
        in_use: bool,
        logged: bool,
    ) -> Stages:
        """Fit a new model. Then take it into use, measure its errors, and now and then call for rollouts."""
        dynamics = DynamicsBelief(self.spaces, self.seed, self.dynamics.reward)
        dynamics.load_state_dict(carried)
        steps, (lived, total) = Steps(*transitions), counts
        rows = len(steps.reward)
        yield from dynamics.fitting(steps, None if logged else UPDATES * (2 - in_use))
        yield share(rows, RECENT)
        self.dynamics, self.reference = dynamics, Reference(self.sources, *values)
        mean, recent = dynamics.simulator.take([0]), steps if logged else steps.take(slice(-RECENT, None))
        saw_far = self.useful and self.accuracy.horizon == self.settings.lookahead
        self.accuracy = self._accuracy(mean, recent, self.reference, 256 if logged else 48)
        # The model counts steps, not time.
        if self.settings.criterion == "average" and np.ptp(steps.duration):
            self.accuracy = self.accuracy._replace(horizon=0)
        news = 1.0 if logged else 1 - (self.fitted_at / lived) ** 2
        self.surprise += news * (self.accuracy.error * max(self.accuracy.error, unseen) - self.surprise)
        self.error, self._aged = max(self.accuracy.error, unseen), mean
        self.known, self.fitted_at, self._pending, self.rehearsals = lived, lived, None, []
        self.next_fit = total + max(int(rows * GROWTH[not (in_use and self.useful)]), 2)
        # A model that saw to the end, and now sees nothing, has been fitted to two plants at once.
        if saw_far and not (self.useful or logged) and lived - self.changed_at > 4 * CHANGED:
            self._forget(lived)
            self.next_fit = total
        if not self.useful:
            self.imagined, self.lead = np.zeros(len(self.sources) + 1), 0.0
        elif logged or total >= self.next_rehearsal - rows // 4 * bool(self.lead):
            self.next_rehearsal = total + rows // 2
            self.rehearsals = [[], likely + [len(self.sources)] * (self.logged is not None)]

    def _rehearse(self, positions: Sequence[int]) -> None:
        """From far-flung states, roll out some options, or else lasting changes such as reversal."""
        rng, kept = self.dynamics.rng, self.dynamics.kept
        starts = spread_out(self.dynamics.batch(kept).inputs.numpy(), STATES)
        base, kind = self._plain(self.position), np.tile([GAIN, BIAS], 2)
        plans = base.joined(self.lasting, *map(self._plain, positions))
        if not positions:
            changed = plans.take([int(self.lead > 0)] * len(kind))
            changed = changed.mutated(rng, self.spaces, kind, 0 * kind, 0, self._leeway)
            plans = plans.joined(self.decision.plan.lasting(), base._replace(gain=-base.gain), changed)
        planner = replace(self.planner(rng, DRAWS), margin=0.0, value_error=0.0)
        allowed = None if kept.allowed is None else kept.allowed[starts]
        gains = planner.gains(plans, kept.obs[starts], allowed, partial(self.branches, fresh=True), rng)
        # Errors of the values, unlike the model's, average out over the states.
        luck = gains.mean(0).std(0) / len(starts) ** 0.5
        merits = planner.merits(gains.mean(1, keepdims=True))[0] - luck
        merits[2:] -= self.accuracy.error + self.little  # What a newcomer must gain.
        best = int(merits.argmax())
        self.lasting, self.lead = plans.take([best]), float(gains[..., best].mean())
        self._pending = None
        if positions:
            own = gains[..., 2:] - gains[..., 2:].mean(-1, keepdims=True)
            means = own.mean((0, 1))
            error = own.mean(1).var(0).mean() + (own.mean(0).var(0).mean() + self.error**2) / len(starts)
            self.imagined = np.zeros(len(self.sources) + 1)
            self.imagined[positions] = max(1 - error / (means.var() + 1e-300), 0) * means
            self.imagined -= self.imagined.max()

    def snapshot(self, base: Source, *, bold: bool = True, wary: bool = True) -> PlannedPolicy:
        """Fix the model as it stands, and a set of plans whose changes all begin at once.

        If `bold`, they start from whatever did best when the options were rolled out, and otherwise from
        `base`. A `wary` one leaves that only where the draws agree closely, which is near the data.
        """
        rng, kind = self.seed.rng("deployed plans"), np.resize([OVERRIDE, SHIFT], DEPLOYED_PLANS - 1)
        first = self.lasting if bold else self._plain(len(self.sources) + 1)
        source = [*self.sources, self.logged or base, base][int(first.source[0])]
        first, planner = first._replace(source=np.zeros(1, int)), self.planner(rng, DRAWS)
        changed = first.take([0] * len(kind)).mutated(rng, self.spaces, kind, 0 * kind, self.accuracy.horizon)
        planner = replace(planner, caution=WARY) if wary else planner
        return PlannedPolicy(planner, source, first.joined(changed), self.dynamics.kept.obs)

    def state_dict(self) -> State:
        """Return the belief and the search. The base must be given again."""
        plan, *search = self.decision
        return {
            "dynamics": self.dynamics.state_dict(),
            "reference": [self.reference.weights, self.reference.offset],
            "accuracy": list(self.accuracy),
            "imagined": self.imagined,
            "plans": [list(plan), list(self.lasting)],
            "search": search,
            "numbers": {name: getattr(self, name) for name in self._NUMBERS},
            "fitting": self.fitting.state_dict(),
            "aged": self._aged and self._aged.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.dynamics.load_state_dict(state["dynamics"])
        self.fitting.load_state_dict(state["fitting"])
        self.reference = Reference(self.sources, *state["reference"])
        self.accuracy, self.imagined = Accuracy(*state["accuracy"]), state["imagined"]
        plan, self.lasting = (Plans(*x) for x in state["plans"])
        self.decision, self._pending = Decision(plan, *state["search"]), None
        vars(self).update({name: state["numbers"][name] for name in self._NUMBERS})
        self._aged = state["aged"] and Simulator.from_state(state["aged"], self.spaces, self.dynamics.reward)
