"""The hierarchical methods, behind the interface that the one loop drives."""

from typing import Any, ClassVar

import numpy as np

from pyro_vt.core.learner import BatchLearner, Setup, Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.hierarchy import rules
from pyro_vt.hierarchy.executor import Executor
from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.graph_choice import as_graph, own_graph
from pyro_vt.hierarchy.nodes import Action, Subtask
from pyro_vt.hierarchy.policy import GreedyPolicy
from pyro_vt.hierarchy.prior import TablePrior, require_alike
from pyro_vt.hierarchy.settings import (
    EPSILON,
    EPSILON_WITH_SOURCES,
    AverageSettings,
    HARSettings,
    LookaheadSettings,
    TableSettings,
)
from pyro_vt.hierarchy.tables import Tables
from pyro_vt.hierarchy.values import Situation, Values, unfold

MOST_SITUATIONS = 8_192
"""How many observations are remembered with their table entries, to save looking those up again."""


class HierarchicalLearner(BatchLearner):
    """One run of a task graph under an update rule.

    Attributes:
        graph: The task graph.
        executor: Its call stack, tables and gains.
    """

    rule_type: ClassVar[type[rules.Rule]]

    def __init__(self, setup: Setup, settings: TableSettings) -> None:
        super().__init__(setup, settings)
        given = dict(settings)
        self.graph = self._graph(settings.graph or (own_graph(setup.envs[0]) if setup.envs else None))
        for node in self.graph.nodes.values():
            if isinstance(node, Action) and node.action not in setup.spaces.action_space:
                raise ValueError(
                    f"The action {node.name!r} is {node.action}, not in {setup.spaces.action_space}."
                )
        values = Values(self.graph, unfold(self.graph, given.get("lookahead", False)), Tables(settings.alpha))
        gains = {name: given[name] for name in ("gain_window", "gain_floor") if name in given}
        rule = self.rule_type(values, setup.gamma, **gains)
        self.structure = {
            "method": type(self).__name__.removesuffix("Learner").lower(),
            "graph": self.graph.fingerprint,
            "subtasks": sorted(rule.gains),
        }
        prior = TablePrior.fit(settings.source_files) if settings.source_files else setup.sources[0]
        transfers = isinstance(prior, TablePrior)  # A family's networks are for the other methods.
        if transfers:
            require_alike(prior.structure, self.structure, "The sources", "this agent")
            values.tables.load_state_dict(prior.tables)
            rule.start_from(prior.gain, prior.gains, prior.mean_duration)
        epsilon = EPSILON_WITH_SOURCES if transfers else EPSILON
        self.executor = Executor(
            values,
            rule,
            epsilon=epsilon if settings.epsilon is None else settings.epsilon,
            epsilon_steps=settings.epsilon_steps,
            draw_scale=settings.draw_scale if transfers else 0.0,
            seed=setup.seeds[0].integer("exploration"),
        )
        self._first_action = setup.spaces.first_action
        self._situations: dict[bytes, Situation] = {}

    def _graph(self, graph: TaskGraph | str | None) -> TaskGraph:
        return as_graph(graph)

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        return False

    def situation(self, obs: Array, allowed: Array | None) -> Situation:
        """Return a new situation for one packed observation ``(size,)`` and its mask ``(actions,)``."""
        actions = (
            None if allowed is None else frozenset((np.flatnonzero(allowed) + self._first_action).tolist())
        )
        return Situation(self.graph.state(self.setup.spaces.unpack(obs)), actions)

    def _recall(self, obs: Array, allowed: Array | None) -> Situation:
        """Return the situation for arrays with a ``runs`` axis of one."""
        key = obs.tobytes() if allowed is None else obs.tobytes() + allowed.tobytes()
        situation = self._situations.get(key)
        if situation is None:
            if len(self._situations) == MOST_SITUATIONS:
                self._situations.clear()
            situation = self._situations[key] = self.situation(
                obs[0], None if allowed is None else allowed[0]
            )
        return situation

    def act(self, obs: Array, allowed: Array | None) -> Array:
        return np.array([self.executor.act(self._recall(obs, allowed)) - self._first_action])

    def observe(self, steps: Steps) -> None:
        self.executor.observe(
            self._recall(steps.obs, None),
            steps.action.item() + self._first_action,
            steps.reward.item(),
            steps.duration.item(),
            self._recall(steps.next_obs, steps.next_allowed),
            steps.terminated.item(),
        )
        if steps.truncated.item():
            self.interrupt(0)

    def interrupt(self, run: int) -> None:
        self.executor.calls = []

    def fit(self, log: Steps) -> None:
        """Replay a log once, crediting each action to the best subtask that could have taken it."""
        before = self.state_dict()
        live, self.executor.calls = self.executor.calls, []
        try:
            for row in range(len(log.action)):
                self.observe(log.take(slice(row, row + 1)))
        except BaseException:
            self.load_state_dict(before)
            raise
        self.executor.calls = live

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        policy = GreedyPolicy(self.executor.values)
        masks = [None] * obs.shape[1] if allowed is None else allowed[0]
        actions = [policy.act_afresh(self.situation(*row)) for row in zip(obs[0], masks, strict=True)]
        return np.array([actions], int) - self._first_action

    def policy(self) -> "Following":
        return Following(self)

    def metrics(self) -> dict[str, Array]:
        rule = self.executor.rule
        named = {"gain": rule.gain.value, "time": rule.clock, "entries": len(self.executor.tables)}
        return {name: np.array([value]) for name, value in named.items()}

    def state_dict(self) -> State:
        return {"structure": self.structure, **self.executor.state_dict()}

    def load_state_dict(self, state: State) -> None:
        require_alike(state["structure"], self.structure, "The saved agent", "this one")
        self.executor.load_state_dict(state)
        self._situations.clear()


class Following:
    """A learner's `GreedyPolicy`, on packed arrays."""

    def __init__(self, learner: HierarchicalLearner) -> None:
        self.learner, self.greedy = learner, GreedyPolicy(learner.executor.values)

    def __call__(self, obs: Array, allowed: Array | None, starting: Array) -> Array:
        if starting[0]:
            self.greedy.reset()
        action = self.greedy.act(self.learner.situation(obs[0], None if allowed is None else allowed[0]))
        return np.array([action - self.learner.setup.spaces.first_action])


class HARLearner(HierarchicalLearner):
    """Hierarchically optimal average reward."""

    rule_type, settings_type = rules.HAR, HARSettings


class RARLearner(HierarchicalLearner):
    """Recursively optimal average reward."""

    rule_type, settings_type = rules.RAR, AverageSettings


class HDRLearner(HierarchicalLearner):
    """Hierarchically optimal discounted reward."""

    rule_type, settings_type = rules.Discounted, LookaheadSettings


class MAXQLearner(HierarchicalLearner):
    """Recursively optimal discounted reward."""

    rule_type, settings_type = rules.Discounted, TableSettings


class RVILearner(HierarchicalLearner):
    """Flat average reward. Of a graph, if there is one, it uses only the variables."""

    rule_type, settings_type = rules.RVI, AverageSettings

    def _graph(self, graph: TaskGraph | str | None) -> TaskGraph:
        spaces = self.setup.spaces
        actions = [
            Action(str(x), x) for x in range(spaces.first_action, spaces.first_action + spaces.actions)
        ]
        root = Subtask("Root", [action.name for action in actions])
        if graph is None:
            return TaskGraph(
                root, *actions, variables=[f"x{i}" for i in range(spaces.size)], decode=spaces.pack
            )
        given = as_graph(graph)
        return TaskGraph(root, *actions, variables=given.variables, decode=given.decode)
