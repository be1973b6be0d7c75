"""An agent that learns the tables of a task graph."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from pyro_vt.core.agent import BaseAgent
from pyro_vt.core.environments import Environments
from pyro_vt.core.learner import Follower, Steps
from pyro_vt.core.method import Method, Table
from pyro_vt.core.settings import require_known, whole
from pyro_vt.core.spaces import Spaces
from pyro_vt.hierarchy.dispatch import FirstComeFirstServed, NearbyFirst
from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.graph_choice import own_graph
from pyro_vt.hierarchy.learner import (
    HARLearner,
    HDRLearner,
    HierarchicalLearner,
    MAXQLearner,
    RARLearner,
    RVILearner,
)
from pyro_vt.hierarchy.prior import AGENT_KIND, TablePrior
from pyro_vt.hierarchy.stack import names

if TYPE_CHECKING:
    import pandas as pd

METHODS: Table = {
    "har": (HARLearner, {}),
    "rar": (RARLearner, {"gain_window": 20_000}),
    "hdr": (HDRLearner, {}),
    "maxq": (MAXQLearner, {}),
    "rvi": (RVILearner, {}),
    "fcfs": (FirstComeFirstServed, {}),
    "fcfs-nearby": (NearbyFirst, {}),
}
WINDOW = 1_000
"""The history closes a row after this many steps, since the task may never end."""


class HierarchicalAgent(BaseAgent):
    """Learns a task by its subtasks, for the most reward per unit of time or the most discounted reward.

    `predict` answers for each observation alone, from the root down. `policy` keeps a call stack, and is
    what `gain`, `evaluate` and `trace` follow.

    Args:
        env: The task, or only its `Spaces` when the loop is not ours. It may report how long each action
            took in ``info["duration"]``.
        sources: Agents trained on related tasks with the same method and graph, their files, or a
            `TablePrior` fitted to them. They give each table entry a Gaussian prior.
        method: ``har``, ``rar``, ``hdr``, ``maxq`` or the flat ``rvi``; on the large AGV task also the fixed
            rules ``fcfs`` and ``fcfs-nearby``.
        seed: Fixes the exploration and every reset of `env`. By default a fresh one is drawn.
        gamma: For ``hdr`` and ``maxq``, the discount over a step of mean duration.
        **settings: ``graph``, which the built-in tasks bring along, and the method's other settings
            (see `pyro_vt.hierarchy.settings`).

    Example:
        >>> agent = HierarchicalAgent(gym.make("pyro_vt/AGVSmall-v0"), seed=0)
        >>> _ = agent.learn(10_000)
        >>> round(agent.gain(gym.make("pyro_vt/AGVSmall-v0"), steps=900), 4)
        0.1667
    """

    kind, methods = AGENT_KIND, METHODS

    def __init__(
        self,
        env: gym.Env[Any, Any] | Spaces,
        sources: "Sequence[HierarchicalAgent | str | os.PathLike[str]] | TablePrior | None" = None,
        *,
        method: str = "har",
        seed: int | None = None,
        gamma: float = 0.95,
        **settings: Any,
    ) -> None:
        require_known(method, METHODS, "hierarchical method")
        if settings.get("source_files"):
            raise ValueError("source_files is for experiments. Give an agent its files as sources=[...].")
        if not Method.named(method, METHODS).uses("graph"):
            if sources is not None:
                raise ValueError(f"{method} is a fixed rule, and takes no sources.")
        elif "graph" not in settings and isinstance(env, gym.Env):
            settings["graph"] = own_graph(env)  # So that the saved agent loads without its environment.
        if sources is not None and not isinstance(sources, TablePrior):
            sources = TablePrior.fit(sources if isinstance(sources, list | tuple) else [sources])
        super().__init__(env, sources, method=method, seed=seed, gamma=gamma, **settings)
        self.history.window = WINDOW

    @property
    def graph(self) -> TaskGraph:
        """The task graph."""
        return self.tabular.graph

    @property
    def stack(self) -> tuple[str, ...]:
        """The names of the calls in progress, outermost first. After `act` it ends in the action."""
        return names(self.tabular.executor.calls)

    @property
    def tabular(self) -> HierarchicalLearner:
        """The learner, refusing the fixed rules, which have no tables."""
        if not isinstance(self.learner, HierarchicalLearner):
            raise ValueError(f"{self.method} is a fixed rule, with no graph or tables.")
        return self.learner

    def gain(self, env: gym.Env[Any, Any], steps: int = 10_000) -> float:
        """Measure the greedy policy's reward per unit of time on another environment."""
        reward = time = 0.0
        for step in self._rollout(env, steps, self.learner.policy()):
            reward += step.reward.item()
            time += step.duration.item()
        return reward / time

    def trace(self, env: gym.Env[Any, Any], steps: int = 200) -> "pd.DataFrame":
        """Follow the greedy policy on another environment, with a row for each step.

        The columns are ``time``, ``duration``, ``reward``, the call ``stack`` below the root, which ends in
        the action, and the ``state`` where the step began. `pyro_vt.hierarchy.plots.draw_trace` draws it.
        """
        import pandas as pd

        learner = self.tabular
        policy = learner.policy()
        rows = [
            (
                step.duration.item(),
                step.reward.item(),
                names(policy.greedy.calls),
                learner.situation(step.obs[0], None).state,
            )
            for step in self._rollout(env, steps, policy)
        ]
        frame = pd.DataFrame(rows, columns=["duration", "reward", "stack", "state"])
        frame.insert(0, "time", frame.duration.cumsum() - frame.duration)
        return frame

    def tables(self) -> "pd.DataFrame":
        """List every table entry: ``part, caller, child, key, mean, std, updates``.

        The key holds the table's variables in the graph's order. Only sources give an entry a deviation, and
        their mean number of updates counts among its own.
        """
        import pandas as pd

        tables = self.tabular.executor.tables
        rows = [
            (*name, key, tables.values[at], tables.variances[at] ** 0.5, tables.counts[at])
            for name, entries in tables.entries.items()
            for key, at in entries.items()
        ]
        return pd.DataFrame(rows, columns=["part", "caller", "child", "key", "mean", "std", "updates"])

    def _rollout(self, env: gym.Env[Any, Any], steps: int, policy: Follower) -> Iterator[Steps]:
        self.spaces.require_match(Spaces.of(env), "the evaluation environment")
        if self.env is not None and env.unwrapped is self.env.unwrapped:
            raise ValueError("That is the agent's own environment, which this would reset. Make another.")
        world = Environments([env], self.spaces, self.learner.setup.seeds, "evaluation")
        for _ in range(whole(steps, "steps")):
            starting = np.array([world.obs[0] is None])
            obs, allowed = world.look()
            yield world.step(obs, allowed, policy(obs, allowed, starting))

    @classmethod
    def _load_sources(cls, state: Mapping[str, Any], code: dict[str, Any]) -> TablePrior:
        return TablePrior(**state)
