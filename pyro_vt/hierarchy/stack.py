"""The call stack: subtasks call children down to an action, and return when they finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pyro_vt.hierarchy.nodes import State, Subtask
from pyro_vt.hierarchy.values import Node, Situation, Values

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
    """

    caller: Node
    child: Node
    greedy: bool
    reward: float = 0.0
    time: float = 0.0
    steps: int = 0
    visits: list[tuple[Situation, float]] = field(default_factory=list)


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
