"""The update rules. Each says what time costs, which is all that sets the methods apart.

When child ``a`` of subtask ``i`` returns in ``s'``, at time ``T`` after a state ``s`` that it passed::

    V(a, s)    <-  reward - step_cost * T                       (actions only)
    C(i, s, a) <-  discount ** T * V(i, s') - call_cost(i, a) * T
    E(i, s, a) <-  discount ** T * (what follows i from s')
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from pyro_vt.core.storage import State
from pyro_vt.hierarchy.values import ZERO, Node, Situation, TableName, Values

GainFloor = float | Literal["auto", "none"]
Passed = list[tuple[int, float]]
"""The ``C`` entry of each state that a call passed, newest first, with the time from there to its end."""

GAIN_WINDOW = 2_000
FLOOR_STEPS = 100  # Between revisions of the floor.
FORGETTING = 0.002  # How far the best gain seen falls towards the present one at each revision.
PRIOR_STEPS = 100  # The number of steps that a gain taken from sources counts for.
LEVEL_RATE = 0.02  # The weight of each of the root's decisions in its recent mean value.

_COUNTERS = ("steps", "clock", "level", "episodic")


@dataclass(slots=True)
class Gain:
    """An estimate of the gain, the long-run reward per unit of time, in which old steps fade.

    Attributes:
        keep: The weight that a step keeps for each later step.
    """

    keep: float
    reward: float = 0.0
    time: float = 0.0
    value: float = 0.0

    def add(self, reward: float, time: float, steps: int = 1) -> None:
        """Count what some steps paid, and how long they took."""
        keep = self.keep**steps
        self.reward = keep * self.reward + reward
        self.time = keep * self.time + time
        self.value = self.reward / self.time


@dataclass(slots=True)
class Floor:
    """The least gain that an update may use, worked out from the rewards seen.

    If the gain sinks to the rate of aimless wandering, time costs nothing, every route ties, and the greedy
    policy can circle for ever. So the floor lies halfway from that rate, taken as the median reward's, to the
    best gain seen lately. That gain was really earned, which keeps the floor below the optimum. It starts at
    zero, as the tables do. Where nothing beats the median reward there is no such trap, and no floor.

    Attributes:
        value: The floor, or None while there is none.
        best: The best gain seen lately.
    """

    value: float | None = 0.0
    best: float = 0.0
    rewards: list[float] = field(default_factory=list)

    def add(self, reward: float, gain: float, mean_duration: float) -> None:
        """Note one step's reward, and the present estimates."""
        self.rewards.append(reward)
        if len(self.rewards) == FLOOR_STEPS:
            wandering = statistics.median(self.rewards) / mean_duration
            self.rewards.clear()
            self.best = max(gain, self.best + FORGETTING * (gain - self.best))
            self.value = (wandering + self.best) / 2 if self.best > wandering else None


class Rule:
    """What every rule tracks: the gain of greedy steps, its floor, and the mean duration of a step.

    Args:
        values: The values being learned.
        gamma: The discount over a step of mean duration.
        gain_window: About how many steps a gain is averaged over.
        gain_floor: The least gain that an update may use: a number, ``"auto"`` or ``"none"``.

    Attributes:
        drifts: Whether nothing in the rule itself holds the root's values at one level.
        discount: The discount per unit of time.
        step_cost: What an action is charged per unit of time.
    """

    drifts: ClassVar[bool] = False

    def __init__(
        self, values: Values, gamma: float, gain_window: float = GAIN_WINDOW, gain_floor: GainFloor = "auto"
    ) -> None:
        self.values, self.tables, self.gamma, self.gain_floor = values, values.tables, gamma, gain_floor
        self.gain = Gain(1 - 1 / gain_window)
        self.gains = {path: Gain(self.gain.keep) for path, node in values.nodes.items() if node.children}
        self.floor = Floor()
        self.steps, self.clock, self.level, self.episodic = 0, 0.0, 0.0, False
        self.discount, self.step_cost = 1.0, 0.0

    def count_step(self, reward: float, duration: float, greedy: bool, terminated: bool) -> None:
        """Note an action's outcome; `greedy` if no level explored in choosing it."""
        self.steps += 1
        self.clock += duration
        self.episodic |= terminated
        if greedy:
            self.gain.add(reward, duration)
        self.floor.add(reward, self.gain.value, self.clock / self.steps)

    def count_call(self, caller: Node, reward: float, time: float, steps: int) -> None:
        """Note the outcome of a whole call that no level chose by exploring."""

    def learn_action(self, entry: int, reward: float, duration: float) -> None:
        """Update an action's ``V`` entry."""
        self.tables.update(entry, reward - self.step_cost * duration)

    def learn_return(
        self, caller: Node, child: Node, passed: Passed, value: float, there: Situation | None
    ) -> None:
        """Update the ``C`` entries of a call that returned `there`, where the caller's ``V`` is `value`.

        `there` is None if the caller has ended too.
        """
        value, cost = self.recentre(caller, value), self.call_cost(caller, child)
        for completion, elapsed in passed:
            self.tables.update(completion, self.discount**elapsed * value - cost * elapsed)

    def call_cost(self, caller: Node, child: Node) -> float:
        """Return what a caller is charged per unit of a child's time, beyond what the child paid."""
        return 0.0

    def recentre(self, node: Node, value: float) -> float:
        """Subtract the root's recent mean value from one of its values, if that mean is positive.

        Under average reward only differences between the root's values mean anything, and while the gain
        estimate lags they all climb, by thousands. Entries left behind would then never be tried again.
        Sinking is left alone, since it is what drives the policy out of a loop.
        """
        if node is not self.values.root or not self.drifts or self.episodic:
            return value
        self.level += LEVEL_RATE * (value - self.level)
        return value - max(self.level, 0.0)

    def floored(self, gain: float) -> float:
        """Raise a gain to the floor."""
        floor = self.floor.value if self.gain_floor == "auto" else self.gain_floor
        return floor if isinstance(floor, float) and floor > gain else gain

    def start_from(self, gain: float, gains: Mapping[str, float], mean_duration: float) -> None:
        """Begin at the gains that sources found: the global one, and each subtask's."""
        time = PRIOR_STEPS * mean_duration
        self.gain.add(gain * time, time)
        for path, own in gains.items():
            self.gains[path].add(own * time, time)

    def state_dict(self) -> State:
        """Return all the running estimates."""
        return {
            **{name: getattr(self, name) for name in _COUNTERS},
            "gain": asdict(self.gain),
            "gains": {path: asdict(gain) for path, gain in self.gains.items()},
            "floor": asdict(self.floor),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: state[name] for name in _COUNTERS})
        self.gain, self.floor = Gain(**state["gain"]), Floor(**state["floor"])
        self.gains = {path: Gain(**gain) for path, gain in state["gains"].items()}


class Discounted(Rule):
    """MAXQ-Q (Dietterich, 2000), or HDR where subtasks look ahead."""

    def count_step(self, reward: float, duration: float, greedy: bool, terminated: bool) -> None:
        super().count_step(reward, duration, greedy, terminated)
        self.discount = self.gamma ** (self.steps / self.clock)


class HAR(Rule):
    """Average reward, hierarchically optimal: every action pays the one global gain for its time."""

    drifts = True

    def count_step(self, reward: float, duration: float, greedy: bool, terminated: bool) -> None:
        super().count_step(reward, duration, greedy, terminated)
        self.step_cost = self.floored(self._estimate())

    def _estimate(self) -> float:
        return self.gain.value


class RAR(Rule):
    """Average reward, recursively optimal: each subtask has its own gain, as if it restarted on ending.

    A restart is taken to be a fresh start. So a subtask that earns faster than the whole task would give up
    its slowest jobs, only to be called for the same job again. With the automatic floor, no subtask's gain
    counts for more than the root's, which is what the time saved is really worth.
    """

    drifts = True

    def count_call(self, caller: Node, reward: float, time: float, steps: int) -> None:
        self.gains[caller.path].add(reward, time, steps)

    def call_cost(self, caller: Node, child: Node) -> float:
        return self._gain_of(caller) - (self._gain_of(child) if child.action is None else 0.0)

    def _gain_of(self, node: Node) -> float:
        gain = self.gains[node.path].value
        if self.gain_floor == "auto":
            gain = min(gain, self.gains[self.values.root.path].value)
        return self.floored(gain)


class HH(HAR):
    """HH-learning (Seri and Tadepalli, 2002): one global gain, recursively optimal, and model-based.

    It keeps each action's mean reward and duration, and counts where each call ended. Whenever a subtask is
    about to choose, its entries for that state are recomputed from this model::

        V(a, s)    =  mean reward - gain * mean duration          (actions)
        C(i, s, a) =  sum over s' of P(s' | s, a) * V(i, s')
        V(i, s)    =  V(b, s) + C(i, s, b) for the best child b   (stored, unlike in the other rules)

    Attributes:
        totals: For an action's ``V`` entry, the sums of its steps, rewards and durations.
        outcomes: For a ``C`` entry, how often each ``V`` entry of the caller followed; `ZERO` for its end.
    """

    def __init__(self, values: Values, gamma: float, **gains: Any) -> None:
        super().__init__(values, gamma, **gains)
        self.totals: dict[int, tuple[float, float, float]] = {}
        self.outcomes: dict[int, Counter[int]] = defaultdict(Counter)

    def learn_action(self, entry: int, reward: float, duration: float) -> None:
        steps, rewards, durations = self.totals.get(entry, (0.0, 0.0, 0.0))
        self.totals[entry] = steps + 1, rewards + reward, durations + duration
        self._record(entry, self._action_value(entry))

    def learn_return(
        self, caller: Node, child: Node, passed: Passed, value: float, there: Situation | None
    ) -> None:
        successor = self._back_up(caller, there) if there else ZERO
        for completion, _ in passed:
            self.outcomes[completion][successor] += 1
            self._record(completion, self._completion_value(completion))

    def _back_up(self, node: Node, here: Situation) -> int:
        """Recompute a subtask's entries for a state, and return its ``V`` entry."""
        for v, completion, _ in self.values.options(node, here).values():
            if v in self.totals:
                self.tables.assign(v, self._action_value(v))
            if completion in self.outcomes:
                self.tables.assign(completion, self._completion_value(completion))
        entry = self.tables.entry(TableName("V", "", node.path), node.key(here.state))
        self._record(entry, self.recentre(node, self.values.best(node, here)[0]))
        return entry

    def _record(self, entry: int, value: float) -> None:
        """Count an update, and take the whole step to a value."""
        self.tables.update(entry, value)
        self.tables.assign(entry, value)

    def _action_value(self, entry: int) -> float:
        steps, rewards, durations = self.totals[entry]
        return (rewards - self.step_cost * durations) / steps

    def _completion_value(self, entry: int) -> float:
        outcomes, values = self.outcomes[entry], self.tables.values
        return sum(count * values[successor] for successor, count in outcomes.items()) / outcomes.total()

    def state_dict(self) -> State:
        totals = [(entry, *sums) for entry, sums in self.totals.items()]
        outcomes = [(entry, *outcome) for entry, each in self.outcomes.items() for outcome in each.items()]
        return super().state_dict() | {"totals": np.array(totals), "outcomes": np.array(outcomes)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.totals = {int(entry): tuple(sums) for entry, *sums in state["totals"].tolist()}
        self.outcomes = defaultdict(Counter)
        for entry, successor, count in state["outcomes"].tolist():
            self.outcomes[entry][successor] = count


class RVI(HAR):
    """Relative value iteration Q-learning, on a graph that is only a root over the actions.

    There ``V + C`` is an ordinary table of action values, and the gain is read off their mean. The mean of a
    great many entries would respond too slowly, so their sum is divided by at most `MOST_ENTRIES`. Where
    episodes end, the value zero at the end already fixes the values' level, and the gain is measured.
    """

    drifts = False
    MOST_ENTRIES = 1000

    def _estimate(self) -> float:
        if self.episodic:
            return self.gain.value
        return self.tables.total / min(len(self.tables) / 2, self.MOST_ENTRIES) * self.steps / self.clock
