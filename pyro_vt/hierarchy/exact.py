"""Exact answers for small finite tasks, to test learners against.

The environment must show its model as Gymnasium's toy text environments do: ``P[state][action]`` lists
``(probability, next_state, reward, terminated)``, and ``initial_state_distrib[state]`` is the chance of
starting there. It may also have a ``mean_duration`` for its actions and an ``action_mask(state)``.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
from scipy import optimize, sparse

from pyro_vt.core.spaces import Array
from pyro_vt.hierarchy.agent import HierarchicalAgent
from pyro_vt.hierarchy.executor import GreedyPolicy, finished
from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.values import Node, Situation, Tables, Values

MOST_STATES = 20_000

Stack = tuple[Node, ...]
Children = Callable[[Node, Situation], Iterable[Node]]
"""Gives the children that a subtask may call."""


@dataclass(frozen=True)
class FiniteTask:
    """The reachable states of a task, each with the choices open in it. Linear programs solve it.

    A *choice* is an action in a state. Under a graph or a policy, a state includes the call stack.

    Attributes:
        starts: The environment's start states, which come first, and their probabilities.
        owners: The state that each choice belongs to, shape ``(choices,)``.
        rewards: Each choice's expected reward.
        moves: Its next states' probabilities, shape ``(choices, states)``. The rest of 1 ends the episode.
        mean_duration: The mean duration of an action.
    """

    starts: dict[Hashable, float]
    owners: Array
    rewards: Array
    moves: sparse.csr_array
    mean_duration: float

    @classmethod
    def of(cls, env: gym.Env[Any, Any], graph: TaskGraph | None = None) -> Self:
        """Open every action, or only what a graph allows, whose optimum is the hierarchical one."""
        model = _model(env)
        if graph is None:
            numbers = {state: number for number, state in enumerate(model.P)}
            actions = sorted(set().union(*model.P.values()))
            graph = TaskGraph.flat(actions, ["number"], lambda state: [numbers[state]])
        values = Values(graph, Tables(1.0)).read_only()
        return cls._explore(model, values, values.choices)

    @classmethod
    def under(cls, agent: HierarchicalAgent, env: gym.Env[Any, Any]) -> Self:
        """Open only what an agent's greedy policy does, so that the optimum is that policy's own.

        It keeps a stack and no other memory, so a cycle that `policy` would break out of shows here as one.
        """
        policy = GreedyPolicy(agent.tabular.executor.values)
        return cls._explore(_model(env), policy.values, lambda *at: [policy.choose(*at)])

    @classmethod
    def _explore(cls, model: Any, values: Values, children: Children) -> Self:
        starts = {state: float(p) for state in model.P if (p := model.initial_state_distrib[state])}
        queue: list[tuple[Stack, Any]] = [((), state) for state in starts]
        numbers = {point: number for number, point in enumerate(queue)}
        owners: list[int] = []
        rewards, links = [], [(0.0, 0, 0)]
        for number, (stack, state) in enumerate(queue):
            if number == MOST_STATES:
                raise ValueError(
                    f"More than {MOST_STATES:,} states are reachable, too many to solve exactly."
                )
            here = Situation(values.graph.state(state), _allowed(model, state))
            for action, called in _descents(stack, here, values, children):
                outcomes = model.P[state][action]
                for p, next_state, _, terminated in outcomes:
                    if p and not terminated:
                        ended = finished(called, here.state, action, values.graph.state(next_state))
                        point = called[: ended.index(True)], next_state
                        if numbers.setdefault(point, len(queue)) == len(queue):
                            queue.append(point)
                        links.append((p, len(owners), numbers[point]))
                owners.append(number)
                rewards.append(sum(p * reward for p, _, reward, _ in outcomes))
        chances, rows, columns = zip(*links, strict=True)
        matrix = sparse.csr_array((chances, (rows, columns)), shape=(len(owners), len(queue)))
        return cls(starts, np.array(owners), np.array(rewards), matrix, getattr(model, "mean_duration", 1.0))

    def gain(self) -> float:
        """Return the greatest long-run reward per unit of time. An episode's end leads to a new start."""
        start = np.zeros(self.moves.shape[1])
        start[: len(self.starts)] = list(self.starts.values())
        ending = (1 - self.moves.sum(axis=1)).round(12)
        drift = self.moves + sparse.csr_array(ending[:, None]) @ sparse.csr_array(start[None]) - self._own
        # The least gains g for which some biases h satisfy g >= P g and g + h >= r + P h (Puterman, 1994).
        constraints = sparse.block_array([[drift, None], [-self._own, drift]])
        limits = np.concatenate([np.zeros(len(self.rewards)), -self.rewards])
        gains = _minimise(np.repeat([1.0, 0.0], len(start)), constraints, limits)[: len(start)]
        return float(start @ gains) / self.mean_duration

    def values(self, gamma: float) -> dict[Hashable, float]:
        """Return the greatest return from each start state, discounted by `gamma` for each step."""
        if not 0 <= gamma < 1:
            raise ValueError(f"gamma must be at least 0 and below 1, got {gamma}.")
        values = _minimise(np.ones(self.moves.shape[1]), gamma * self.moves - self._own, -self.rewards)
        return dict(zip(self.starts, values.tolist(), strict=False))

    @property
    def _own(self) -> sparse.csr_array:
        """Picks each choice's own state, shape ``(choices, states)``."""
        return sparse.eye_array(self.moves.shape[1], format="csr")[self.owners]


def _model(env: gym.Env[Any, Any]) -> Any:
    if not (hasattr(env.unwrapped, "P") and hasattr(env.unwrapped, "initial_state_distrib")):
        raise ValueError(
            f"{env.unwrapped} has no P and initial_state_distrib, so it cannot be solved exactly."
        )
    return env.unwrapped


def _allowed(model: Any, state: Any) -> frozenset[int]:
    masked = hasattr(model, "action_mask")
    return frozenset(np.flatnonzero(model.action_mask(state)).tolist() if masked else model.P[state])


def _descents(
    stack: Stack, here: Situation, values: Values, children: Children
) -> Iterator[tuple[int, Stack]]:
    """Give each action that a stack can be extended to, with the extended stack. See `descend`."""
    if stack and stack[-1].action is not None:
        yield stack[-1].action, stack
    elif stack and not values.options(stack[-1], here):
        yield from _descents(stack[:-1], here, values, children)
    else:
        for child in children(stack[-1] if stack else values.root, here):
            yield from _descents((*stack, child), here, values, children)


def _minimise(costs: Array, constraints: Any, limits: Array) -> Array:
    solution = optimize.linprog(costs, A_ub=constraints, b_ub=limits, bounds=(None, None))
    if not solution.success:
        raise ArithmeticError(f"The linear program failed: {solution.message}")
    return solution.x
