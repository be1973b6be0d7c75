"""The nodes that a user declares a task graph with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

State = Any  # A named tuple of whole numbers, with the graph's variables as its fields.


@dataclass(frozen=True)
class Action:
    """A leaf of a task graph: one of the environment's actions.

    Args:
        name: What subtasks call it.
        action: Its value in the environment's action space.
        variables: The variables that its reward and duration depend on. All of them by default.
    """

    name: str
    action: int
    variables: Sequence[str] | None = None


@dataclass(frozen=True)
class Subtask:
    """A part of a task, which calls its children until it ends.

    Args:
        name: What other subtasks call it.
        children: The names of the subtasks and actions that it chooses among.
        variables: The variables that its choices depend on. All of them by default.
        starts: ``starts(state)`` says whether it may be called. Anywhere by default.
        until: ``until(state)`` says whether it is finished. It is never called where it is finished.
        ends: ``ends(state, action, next_state)`` says whether a step finishes it, for an end that the next
            state alone does not reveal.
        pseudo_reward: ``pseudo_reward(state)`` is paid for finishing in that state. It shapes this subtask's
            choices, and its callers never see it.
        after: For some children, the fewer variables that decide where that child ends up, and so what
            remains to be earned after it. Sound for ``har``; the other methods also need the child's
            duration not to depend on the variables left out.
    """

    name: str
    children: Sequence[str]
    _: KW_ONLY
    variables: Sequence[str] | None = None
    starts: Callable[[State], bool] | None = None
    until: Callable[[State], bool] | None = None
    ends: Callable[[State, int, State], bool] | None = None
    pseudo_reward: Callable[[State], float] | None = None
    after: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def admits(self, state: State) -> bool:
        """Whether it may be called in a state."""
        return (self.starts is None or self.starts(state)) and not (self.until and self.until(state))

    def finished(self, state: State, action: int, next_state: State) -> bool:
        """Whether a step finishes it."""
        return bool(
            (self.until and self.until(next_state)) or (self.ends and self.ends(state, action, next_state))
        )
