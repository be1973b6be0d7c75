"""The greedy policy of a hierarchy, which learns nothing and has a call stack of its own."""

from pyro_vt.hierarchy.nodes import State
from pyro_vt.hierarchy.stack import Call, descend, finished
from pyro_vt.hierarchy.values import Node, Situation, Values

RARELY = 0.1
"""Without a stack, a child tried less than this share as often as a sibling is passed over."""

PROOF = 1_000
"""An action that has never changed anything is passed over until it has been tried this often."""


class GreedyPolicy:
    """Calls the best child among those whose values can be believed.

    In a rarely visited state values are still sinking from their initial zero, and any child may be on top.
    A learner is soon put right, but a fixed policy would repeat a useless action for ever. So actions that
    have only ever left the subtask where it was come last, after the children that were never tried.

    Args:
        values: The values to follow. They are read as they stand at each call, and never changed.

    Attributes:
        calls: The call stack, outermost first.
    """

    def __init__(self, values: Values) -> None:
        self.values = Values(values.graph, values.nodes, values.tables, grow=False)
        self.calls: list[Call] = []
        self._last: tuple[State, int] | None = None

    def reset(self) -> None:
        """Empty the stack, as at the start of an episode."""
        self.calls, self._last = [], None

    def act(self, here: Situation) -> int:
        """Choose an action, taking it that the last one was applied and led here."""
        if self._last is not None:
            called = [call.child for call in self.calls]
            del self.calls[finished(called, *self._last, here.state).index(True) :]
        self._last = None
        action = descend(self.calls, self.values, here, self.choose)
        self._last = here.state, action
        return action

    def act_afresh(self, here: Situation) -> int:
        """Choose an action from the root down, with no stack.

        Midway through a call its siblings hold only what exploration once left there, and are not trusted.
        """
        return descend([], self.values, here, lambda node, here: self.choose(node, here, RARELY))

    def choose(self, node: Node, here: Situation, share: float = 0.0) -> tuple[Node, bool]:
        """Return the best of the children tried more than `share` times as often as any other."""
        q, counts, stays = self.values.q(node, here), self.values.tables.counts, self.values.tables.stays
        options = here.options[node]
        least = share * max(counts[completion] for _, completion, _ in options.values())

        def rank(child: Node) -> tuple[bool, bool, bool, float]:
            own, completion, _ = options[child]
            futile = 0 < stays[completion] == counts[completion] < PROOF
            return not futile, counts[completion] > least, child.action is None or counts[own] > 0, q[child]

        return max(q, key=rank), True
