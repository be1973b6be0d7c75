"""Running a task graph: the call stack, the greedy policy, and the executor that explores and learns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from pyro_vt.hierarchy.graph import State, Subtask
from pyro_vt.hierarchy.rules import Rule
from pyro_vt.hierarchy.values import Node, Row, Situation, Values

MOST_VISITS = 1000
"""A call remembers at most this many states, so that one which never returns cannot fill the memory."""

RARELY = 0.1
"""Without a stack, a child tried less than this share as often as a sibling is passed over."""

PROOF = 1_000
"""A child that has only ever led back to where it was called is passed over until tried this often."""

UNLIKELY = 1e-4
"""A call is taken to be in a cycle once its run of returns to one `Row` is less likely than this."""

Choose = Callable[[Node, Situation], tuple[Node, bool]]
"""Gives the child that a subtask calls, and whether that choice was greedy."""


@dataclass(slots=True)
class Call:
    """A call in progress.

    Attributes:
        greedy: Whether neither this call nor any above it was chosen by exploring.
        reward: What it has earned so far.
        time: How long it has lasted.
        steps: How many actions it has taken.
        visits: Where its latest actions began, each with the call's `time` at that point.
        latest: For each `Row` that the child has passed, the ``C`` entry that it last used there.
    """

    caller: Node
    child: Node
    greedy: bool
    reward: float = 0.0
    time: float = 0.0
    steps: int = 0
    visits: list[tuple[Situation, float]] = field(default_factory=list)
    latest: dict[Row, int] = field(default_factory=dict)


def descend(calls: list[Call], values: Values, here: Situation, choose: Choose) -> int:
    """Extend a stack of calls until it ends in an action, and return that action.

    An action chosen earlier and never taken is chosen anew. A subtask that a mask leaves nothing to do is
    abandoned.
    """
    while calls and (
        calls[-1].child.action is not None or (here.allowed and not values.options(calls[-1].child, here))
    ):
        calls.pop()
    node, greedy = (calls[-1].child, calls[-1].greedy) if calls else (values.root, True)
    while node.action is None:
        child, best = choose(node, here)
        greedy = greedy and best
        calls.append(Call(node, child, greedy))
        node = child
    return node.action


def names(calls: Sequence[Call]) -> tuple[str, ...]:
    """Name what has been called, outermost first."""
    return tuple(call.child.task.name for call in calls)


def finished(called: Sequence[Node], state: State, action: int, next_state: State) -> list[bool]:
    """Say of each node on a stack whether a step finishes it. All from the first such one on are over."""
    return [
        not isinstance(task := node.task, Subtask) or task.finished(state, action, next_state)
        for node in called
    ]


class GreedyPolicy:
    """Calls the best child, and makes sure that subtasks return.

    A value that is out of date, or still near its initial zero, can put any child on top. A learner is soon
    corrected, but a fixed policy would cycle for ever. So children that have only ever led back to where
    they were called come last, after those never tried. If a call cycles all the same, its children take
    turns until it returns, each as often as it got the learner out of that state.

    Args:
        values: The values to follow. They are read as they stand at each call, and never changed.

    Attributes:
        calls: The call stack, outermost first.
    """

    def __init__(self, values: Values) -> None:
        self.values = values.read_only()
        self.calls: list[Call] = []
        self._last: tuple[State, int] | None = None
        self._tries: dict[Node, dict[tuple[Row, Node], int]] = {}
        self._cycling: set[Node] = set()

    def reset(self) -> None:
        """Empty the stack, as at the start of an episode."""
        self.calls, self._last = [], None

    def act(self, here: Situation) -> int:
        """Choose an action, taking it that the last one was applied and led here."""
        if self._last is not None:
            called = [call.child for call in self.calls]
            del self.calls[finished(called, *self._last, here.state).index(True) :]
        self._last = None
        action = descend(self.calls, self.values, here, self._choose_in_call)
        self._last = here.state, action
        return action

    def act_afresh(self, here: Situation) -> int:
        """Choose an action from the root down, with no stack.

        Midway through a call its siblings hold only what exploration once left there, and are not trusted.
        """
        return descend([], self.values, here, lambda node, here: (self.choose(node, here, RARELY), True))

    def choose(self, node: Node, here: Situation, share: float = 0.0) -> Node:
        """Return the best of the children tried more than `share` times as often as any other."""
        q, counts, stays = self.values.q(node, here), self.values.tables.counts, self.values.tables.stays
        options = here.options[node]
        least = share and share * max(counts[completion] for _, completion, _ in options.values())

        def rank(child: Node) -> tuple[bool, bool, bool, float]:
            v, completion, _ = options[child]
            futile = 0 < stays[completion] == counts[completion] < PROOF
            return not futile, counts[completion] > least, child.action is None or counts[v] > 0, q[child]

        return max(q, key=rank)

    def _choose_in_call(self, node: Node, here: Situation) -> tuple[Node, bool]:
        child = self.choose(node, here)
        if node.can_end:
            tries, row, options = self._tries[node], here.rows[node], here.options[node]
            repeats = tries.get((row, child), 0)
            if repeats and self._is_cycle(options[child][1], repeats):
                self._cycling.add(node)
            if node in self._cycling:
                shares = {x: 1 - self._chance_of_staying(options[x][1]) for x in options}
                child = max(options, key=lambda x: shares[x] / (1 + tries.get((row, x), 0)))
            tries[row, child] = tries.get((row, child), 0) + 1
        if child.can_end:
            self._tries[child] = {}
            self._cycling.discard(child)
        return child, True

    def _is_cycle(self, completion: int, repeats: int) -> bool:
        """Say whether so many returns to one row are more than chance, by the learner's own record."""
        count, stays = self.values.tables.counts[completion], self.values.tables.stays[completion]
        return stays == count < PROOF or self._chance_of_staying(completion) ** repeats < UNLIKELY

    def _chance_of_staying(self, completion: int) -> float:
        return (self.values.tables.stays[completion] + 1) / (self.values.tables.counts[completion] + 2)


class Executor:
    """Runs a task graph and learns its tables.

    Args:
        rule: The update rule, with the values that it learns.
        epsilon: The chance at first that a subtask calls a random child.
        epsilon_steps: After ``n`` steps that chance is ``epsilon / (1 + n / epsilon_steps)``.
        draw_scale: Choose by draws from the entries' posteriors, with their deviations scaled by this.
        seed: Fixes the exploration.

    Attributes:
        calls: The call stack, outermost first.
    """

    def __init__(self, rule: Rule, epsilon: float, epsilon_steps: float, draw_scale: float, seed: int):
        self.rule, self.values, self.tables = rule, rule.values, rule.values.tables
        self.epsilon, self.epsilon_steps, self.draw_scale = epsilon, epsilon_steps, draw_scale
        self.rng = Random(seed)
        self.calls: list[Call] = []

    def act(self, here: Situation) -> int:
        """Choose an action."""
        return descend(self.calls, self.values, here, self._choose)

    def _choose(self, node: Node, here: Situation) -> tuple[Node, bool]:
        q = self.values.q(node, here)
        if self.draw_scale and len(q) > 1:
            for child, (_, completion, exit_) in here.options[node].items():
                variance = self.tables.variances[completion] + self.tables.variances[exit_]
                q[child] += self.rng.gauss(0.0, self.draw_scale * math.sqrt(variance))
        top = max(q.values())
        explore = self.rng.random() < self.epsilon / (1 + self.rule.steps / self.epsilon_steps)
        children = list(q) if explore else [child for child in q if q[child] == top]
        child = children[0] if len(children) == 1 else self.rng.choice(children)
        return child, q[child] == top

    def observe(
        self, here: Situation, action: int, reward: float, duration: float, there: Situation, terminated: bool
    ) -> None:
        """Learn from one step, and return from the calls that it finishes."""
        calls = self.calls
        if not calls or calls[-1].child.action != action:
            here = self._adopt(here, action)
            if not calls:
                return
        ended = (
            [True] * len(calls)
            if terminated
            else finished([x.child for x in calls], here.state, action, there.state)
        )
        first = ended.index(True)
        chooser = calls[first].caller
        if there.allowed and not self.values.options(chooser, there):
            there = Situation(there.state)  # A mask blocks it for now, which says nothing of its value.
        ahead = (0.0, 0.0) if terminated else self.values.best(chooser, there)

        self.rule.count_step(reward, duration, calls[-1].greedy, terminated)
        for call in calls:
            call.visits.append((here, call.time))
            call.reward += reward
            call.time += duration
            call.steps += 1
            if len(call.visits) > MOST_VISITS:
                del call.visits[0]
        v, _, _ = self.values.options(calls[-1].caller, here)[calls[-1].child]
        self.rule.learn_action(v, reward, duration)

        # A subtask that was cut short by the end of one above it teaches nothing.
        for level in range(len(calls) - 1, first, -1):
            if ended[level] and ended[level - 1]:
                caller = calls[level].caller
                self._return(level, None, 0.0, self._exit_value(caller, chooser, there, terminated))
        self._return(first, None if terminated else there, *ahead)
        del calls[first:]

    def _exit_value(self, node: Node, chooser: Node, there: Situation, terminated: bool) -> float:
        """Return what follows a subtask's end: its pseudo-reward, and the value to whoever chooses next."""
        assert isinstance(node.task, Subtask)
        value = self.values.total(chooser, there) if node.looks_ahead and not terminated else 0.0
        return value + (float(node.task.pseudo_reward(there.state)) if node.task.pseudo_reward else 0.0)

    def _return(self, level: int, there: Situation | None, value: float, exit_value: float) -> None:
        """Update the caller's tables for every state that a finished call passed, newest first.

        Args:
            level: The call's place on the stack.
            there: Where the caller goes on, or None if it has ended too.
            value: The caller's ``V`` there.
            exit_value: Its ``E``.
        """
        call, rule, stays = self.calls[level], self.rule, self.tables.stays
        caller, child = call.caller, call.child
        if call.greedy:
            rule.count_call(caller, call.reward, call.time, call.steps)
        # A caller that never ends comes back everywhere. For it, only an action that changes nothing counts.
        latest = self.calls[level - 1].latest if caller.can_end else {}
        passed = []
        for visited, time in reversed(call.visits):
            if entries := self.values.options(caller, visited).get(child):
                _, completion, exit_ = entries
                elapsed = call.time - time
                passed.append((completion, elapsed))
                if exit_:
                    self.tables.update(exit_, rule.discount**elapsed * exit_value)
                if caller.can_end or child.action is not None:
                    if earlier := latest.get(row := visited.rows[caller]):
                        stays[earlier] += 1
                    latest[row] = completion
        if there and (earlier := latest.pop(there.rows[caller], None)):
            stays[earlier] += 1
        rule.learn_return(caller, child, passed, value, there)

    def _adopt(self, here: Situation, action: int) -> Situation:
        """Rebuild the stack round an action that someone else chose; empty it if the graph cannot take it."""
        forced = Situation(here.state, frozenset([action]))
        if self.calls and self.calls[-1].child.action is not None:
            self.calls.pop()
        if self.values.options(self.values.root, forced) or (
            self.calls and self.values.options(self.calls[-1].child, forced)
        ):
            descend(self.calls, self.values, forced, self._choose)
            self.calls[-1].greedy = False
        else:
            self.calls.clear()
        return forced

    def state_dict(self) -> dict[str, Any]:
        """Return the tables, the gains, the random generator and the call stack."""
        calls = [
            {
                "nodes": [call.caller.path, call.child.path],
                "totals": [call.greedy, call.reward, call.time, call.steps],
                "visits": [[x.state, x.allowed and sorted(x.allowed), time] for x, time in call.visits],
                "latest": list(call.latest.items()),
            }
            for call in self.calls
        ]
        parts = {"tables": self.tables.state_dict(), "rule": self.rule.state_dict()}
        return parts | {"rng": self.rng.getstate(), "calls": calls}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state_dict`."""
        self.tables.load_state_dict(state["tables"])
        self.rule.load_state_dict(state["rule"])
        version, position, spare = state["rng"]
        self.rng.setstate((version, tuple(position), spare))
        nodes, named = self.values.nodes, self.values.graph.named
        self.calls = []
        for call in state["calls"]:
            (caller, child), (greedy, reward, time, steps) = call["nodes"], call["totals"]
            visits = [(Situation(named(x), mask and frozenset(mask)), at) for x, mask, at in call["visits"]]
            latest = {tuple(row): entry for row, entry in call["latest"]}
            self.calls.append(Call(nodes[caller], nodes[child], greedy, reward, time, steps, visits, latest))
