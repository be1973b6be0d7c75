"""Exact answers for small finite tasks, to test learners against.

The environment must show its model as Gymnasium's toy text environments do: ``P[state][action]`` lists
``(probability, next_state, reward, terminated)``, and ``initial_state_distrib[state]`` is the chance of
starting there. It may also have a ``mean_duration`` for its actions and an ``action_mask(state)``.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym
import numpy as np
from scipy import optimize, sparse

from pyro_vt.core.spaces import Array
from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.policy import GreedyPolicy
from pyro_vt.hierarchy.stack import finished
from pyro_vt.hierarchy.tables import Tables
from pyro_vt.hierarchy.values import Node, Situation, Values, unfold

if TYPE_CHECKING:
    from pyro_vt.hierarchy.agent import HierarchicalAgent

MOST_STATES = 20_000

Stack = tuple[Node, ...]
Moves = Callable[[Stack, Any], Iterator[tuple[int, Callable[[Any], Stack]]]]
"""For a stack and a state, gives each possible action, with the stack that it leaves in any next state."""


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
            return cls._explore(model, lambda _, state: ((x, lambda _: ()) for x in model.P[state]))
        values = Values(graph, unfold(graph, False), Tables(1.0), grow=False)
        return cls._explore(model, _hierarchy(model, values, lambda *at: list(values.choices(*at))))

    @classmethod
    def under(cls, agent: "HierarchicalAgent", env: gym.Env[Any, Any]) -> Self:
        """Open only what an agent's greedy policy does, so that the optimum is that policy's own."""
        model, policy = _model(env), GreedyPolicy(agent.tabular.executor.values)
        return cls._explore(model, _hierarchy(model, policy.values, lambda *at: [policy.choose(*at)[0]]))

    @classmethod
    def _explore(cls, model: Any, moves: Moves) -> Self:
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
            for action, stack_in in moves(stack, state):
                outcomes = model.P[state][action]
                for p, next_state, _, terminated in outcomes:
                    if p and not terminated:
                        point = stack_in(next_state), next_state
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


def _hierarchy(model: Any, values: Values, children: Callable[[Node, Situation], list[Node]]) -> Moves:
    """Return the moves of a hierarchy whose subtasks may call these `children`."""

    def descents(stack: Stack, here: Situation) -> Iterator[Stack]:
        if stack and stack[-1].action is not None:
            yield stack
        elif stack and here.allowed and not values.options(stack[-1], here):
            yield from descents(stack[:-1], here)
        else:
            for child in children(stack[-1] if stack else values.root, here):
                yield from descents((*stack, child), here)

    def move(stack: Stack, here: Situation) -> tuple[int, Callable[[Any], Stack]]:
        action = stack[-1].action
        assert action is not None
        return action, lambda to: stack[
            : finished(stack, here.state, action, values.graph.state(to)).index(True)
        ]

    def moves(stack: Stack, state: Any) -> Iterator[tuple[int, Callable[[Any], Stack]]]:
        mask = getattr(model, "action_mask", None)
        here = Situation(values.graph.state(state), mask and frozenset(np.flatnonzero(mask(state)).tolist()))
        return (move(whole, here) for whole in descents(stack, here))

    return moves


def _minimise(costs: Array, constraints: Any, limits: Array) -> Array:
    solution = optimize.linprog(costs, A_ub=constraints, b_ub=limits, bounds=(None, None))
    if not solution.success:
        raise ArithmeticError(f"The linear program failed: {solution.message}")
    return solution.x
