"""The one executor behind every hierarchical method: explore, call, return, update."""

import math
from random import Random

from pyro_vt.core.storage import State
from pyro_vt.hierarchy.nodes import Subtask
from pyro_vt.hierarchy.rules import Rule
from pyro_vt.hierarchy.stack import Call, descend, finished
from pyro_vt.hierarchy.values import Node, Situation, Values

MOST_VISITS = 1000
"""A call remembers at most this many states, so that one which never returns cannot fill the memory."""


class Executor:
    """Runs a task graph and learns its tables.

    Args:
        values: The graph's values.
        rule: The update rule.
        epsilon: The chance at first that a subtask calls a random child.
        epsilon_steps: After ``n`` steps that chance is ``epsilon / (1 + n / epsilon_steps)``.
        draw_scale: Choose by draws from the entries' posteriors, with their deviations scaled by this.
        seed: Fixes the exploration.

    Attributes:
        calls: The call stack, outermost first.
    """

    def __init__(
        self,
        values: Values,
        rule: Rule,
        *,
        epsilon: float,
        epsilon_steps: float,
        draw_scale: float,
        seed: int,
    ) -> None:
        self.values, self.tables, self.rule = values, values.tables, rule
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
        children = [child for child, value in q.items() if explore or value == top]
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
            else finished([call.child for call in calls], here.state, action, there.state)
        )
        first = ended.index(True)
        survivor = calls[first].caller
        if there.allowed and not self.values.options(survivor, there):
            there = Situation(there.state)  # A mask blocks it for now, which says nothing of its value.
        ahead = (0.0, 0.0) if terminated else self.values.best(survivor, there)

        self.rule.count_step(reward, duration, calls[-1].greedy, terminated)
        for call in calls:
            call.visits.append((here, call.time))
            call.reward += reward
            call.time += duration
            call.steps += 1
            if len(call.visits) > MOST_VISITS:
                del call.visits[0]
        own, completion, _ = self.values.options(calls[-1].caller, here)[calls[-1].child]
        self.tables.update(own, reward - self.rule.step_cost * duration)
        if (
            first == len(calls) - 1
            and not terminated
            and survivor.key(here.state) == survivor.key(there.state)
        ):
            self.tables.stays[completion] += 1

        # A subtask that was cut short by the end of one above it teaches nothing.
        for level in range(len(calls) - 1, first, -1):
            if ended[level] and ended[level - 1]:
                caller = calls[level].caller
                self._return(calls[level], 0.0, self._worth_of_ending(caller, survivor, there, terminated))
        self._return(calls[first], *ahead)
        del calls[first:]

    def _worth_of_ending(self, node: Node, survivor: Node, there: Situation, terminated: bool) -> float:
        """Return what follows a subtask's end: its pseudo-reward, and the value to whoever chooses next."""
        assert isinstance(node.task, Subtask)
        worth = self.values.total(survivor, there) if node.looks_ahead and not terminated else 0.0
        return worth + (float(node.task.pseudo_reward(there.state)) if node.task.pseudo_reward else 0.0)

    def _return(self, call: Call, inside: float, beyond: float) -> None:
        """Update the caller's tables for every state that a finished call passed, newest first."""
        rule, update = self.rule, self.tables.update
        if call.greedy:
            rule.count_call(call.caller, call.reward, call.time, call.steps)
        if call.caller is self.values.root:
            inside = rule.recentre(inside)
        cost = rule.call_cost(call.caller, call.child)
        for visited, time in reversed(call.visits):
            if entries := self.values.options(call.caller, visited).get(call.child):
                _, completion, exit_ = entries
                elapsed = call.time - time
                discount = rule.discount**elapsed
                update(completion, discount * inside - cost * elapsed)
                if exit_:
                    update(exit_, discount * beyond)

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

    def state_dict(self) -> State:
        """Return the tables, the gains, the random generator and the call stack."""
        calls = [
            {
                "nodes": [call.caller.path, call.child.path],
                "totals": [call.greedy, call.reward, call.time, call.steps],
                "visits": [[x.state, x.allowed and sorted(x.allowed), time] for x, time in call.visits],
            }
            for call in self.calls
        ]
        parts = {"tables": self.tables.state_dict(), "rule": self.rule.state_dict()}
        return parts | {"rng": self.rng.getstate(), "calls": calls}

    def load_state_dict(self, state: State) -> None:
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
            self.calls.append(Call(nodes[caller], nodes[child], greedy, reward, time, steps, visits))
