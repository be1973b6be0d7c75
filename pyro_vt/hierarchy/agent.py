"""The hierarchical agent, and the settings and learners of its methods."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium as gym
import numpy as np
from pydantic import Field

from pyro_vt.core.agent import BaseAgent
from pyro_vt.core.environments import Environments
from pyro_vt.core.learner import BatchLearner, Follower, Setup, Steps
from pyro_vt.core.method import Method, Table
from pyro_vt.core.settings import Settings, import_object, require_known, whole
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State
from pyro_vt.hierarchy import agv, rules
from pyro_vt.hierarchy.executor import Executor, GreedyPolicy, names
from pyro_vt.hierarchy.graph import Action, TaskGraph
from pyro_vt.hierarchy.prior import AGENT_KIND, TablePrior, require_alike
from pyro_vt.hierarchy.values import Lookahead, Situation, Tables, Values

if TYPE_CHECKING:
    import pandas as pd

    from pyro_vt.analysis.diagnosis import Diagnosis
    from pyro_vt.hierarchy.belief import TableBelief

GRAPHS = {"agv": agv.large_graph, "agv-small": agv.small_graph}
EPSILON, EPSILON_WITH_SOURCES = 0.1, 0.003
MOST_SITUATIONS = 8_192  # Observations that are cached with their table entries.
WINDOW = 1_000  # The history closes a row after this many steps, since the task may never end.


class TableSettings(Settings):
    """What all the methods take.

    Attributes:
        graph: A `TaskGraph`, ``"agv"``, ``"agv-small"``, or the ``module:name`` of a graph or of a function
            that makes one. By default the one that the environment's ``metadata["task_graph"]`` names.
        alpha: The step size.
        epsilon: The chance at first that a subtask calls a random child: 0.1, or 0.003 with sources.
        epsilon_steps: After ``n`` steps that chance is ``epsilon / (1 + n / epsilon_steps)``.
        draw_scale: With sources, scales the deviation of the posterior draws; 0 acts on the means. It is
            below 1 because part of the sources' spread is only the jitter of their own step size.
        source_files: Saved agents to transfer from, for experiments. An agent takes ``sources=``.
    """

    graph: TaskGraph | str | None = None
    alpha: float = Field(0.3, gt=0, le=1)
    epsilon: float | None = Field(None, ge=0, le=1)
    epsilon_steps: float = Field(10_000, gt=0)
    draw_scale: float = Field(0.5, ge=0)
    source_files: tuple[str, ...] = ()


class AverageSettings(TableSettings):
    """What the average-reward methods add.

    Attributes:
        gain_window: About how many steps a gain is averaged over.
        gain_floor: The least gain that an update may use, per unit of time: a number, ``"auto"`` to work it
            out from the rewards, or ``"none"``. With ``"auto"``, ``rar`` also caps each subtask's gain at
            the root's.
    """

    gain_window: float = Field(rules.GAIN_WINDOW, gt=1)
    gain_floor: rules.GainFloor = "auto"


class LookaheadSettings(TableSettings):
    """What the hierarchically optimal methods add.

    Attributes:
        lookahead: Whether subtasks weigh what follows their end, in the ``E`` tables. With ``"auto"``, those
            that see all of their caller's variables do.
    """

    lookahead: Lookahead = "auto"


class HARSettings(AverageSettings, LookaheadSettings):
    """The settings of ``har``."""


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
        self.graph = self._graph(settings.graph or (_own_graph(setup.envs[0]) if setup.envs else None))
        for node in self.graph.nodes.values():
            if isinstance(node, Action) and node.action not in setup.spaces.action_space:
                raise ValueError(
                    f"The action {node.name!r} is {node.action}, not in {setup.spaces.action_space}."
                )
        values = Values(self.graph, Tables(settings.alpha), given.get("lookahead", False))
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
        usual = EPSILON_WITH_SOURCES if transfers else EPSILON
        epsilon = usual if settings.epsilon is None else settings.epsilon
        draw_scale, seed = settings.draw_scale if transfers else 0.0, setup.seeds[0].integer("exploration")
        self.executor = Executor(rule, epsilon, settings.epsilon_steps, draw_scale, seed)
        self._first_action = setup.spaces.first_action
        self._situations: dict[bytes, Situation] = {}

    def _graph(self, graph: TaskGraph | str | None) -> TaskGraph:
        """Resolve the setting ``graph``."""
        if graph is None:
            raise ValueError(
                "This method needs a task graph. Pass graph=TaskGraph(...) from pyro_vt.hierarchy, or one of "
                f"{list(GRAPHS)}. The method rvi needs none."
            )
        if isinstance(graph, TaskGraph):
            return graph
        if ":" not in graph:
            require_known(graph, GRAPHS, "graph")
        found = import_object(graph) if ":" in graph else GRAPHS[graph]
        made = found() if callable(found) else found
        if not isinstance(made, TaskGraph):
            raise ValueError(
                f"{graph!r} must name a TaskGraph or a function that makes one, got {made!r:.80}."
            )
        return made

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

    def policy(self, greedy: GreedyPolicy | None = None) -> Follower:
        """Return the greedy policy on packed arrays. Pass one of your own to watch its stack."""
        greedy = greedy or GreedyPolicy(self.executor.values)

        def act(obs: Array, allowed: Array | None, starting: Array) -> Array:
            if starting[0]:
                greedy.reset()
            here = self.situation(obs[0], None if allowed is None else allowed[0])
            return np.array([greedy.act(here) - self._first_action])

        return act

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


class HARLearner(HierarchicalLearner):
    """Hierarchically optimal average reward."""

    rule_type, settings_type = rules.HAR, HARSettings


class RARLearner(HierarchicalLearner):
    """Recursively optimal average reward."""

    rule_type, settings_type = rules.RAR, AverageSettings


class HHLearner(HierarchicalLearner):
    """Recursively optimal average reward, from a learned model."""

    rule_type, settings_type = rules.HH, AverageSettings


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
        actions = range(spaces.first_action, spaces.first_action + spaces.actions)
        if graph is None:
            return TaskGraph.flat(actions, [f"x{i}" for i in range(spaces.size)], spaces.pack)
        given = super()._graph(graph)
        return TaskGraph.flat(actions, given.variables, given.decode)


METHODS: Table = {
    "har": (HARLearner, {}),
    "rar": (RARLearner, {"gain_window": 20_000}),
    "hh": (HHLearner, {}),
    "hdr": (HDRLearner, {}),
    "maxq": (MAXQLearner, {}),
    "rvi": (RVILearner, {}),
    "fcfs": (agv.FirstComeFirstServed, {}),
    "fcfs-nearby": (agv.NearbyFirst, {}),
}


class HierarchicalAgent(BaseAgent):
    """Learns a task by its subtasks, for the most reward per unit of time or the most discounted reward.

    `predict` answers for each observation alone, from the root down. `policy` keeps a call stack, and is
    what `gain`, `evaluate` and `trace` follow.

    Args:
        env: The task, or only its `Spaces` when the loop is not ours. It may report how long each action
            took in ``info["duration"]``.
        sources: Agents trained on related tasks with the same method and graph, their files, or a
            `TablePrior` fitted to them. They give each table entry a Gaussian prior.
        method: ``har``, ``rar``, ``hh``, ``hdr``, ``maxq`` or the flat ``rvi``; on the large AGV task also
            the fixed rules ``fcfs`` and ``fcfs-nearby``.
        seed: Fixes the exploration and every reset of `env`. By default a fresh one is drawn.
        gamma: For ``hdr`` and ``maxq``, the discount over a step of mean duration.
        **settings: ``graph``, which the built-in tasks bring along, and the method's other settings
            (see `TableSettings` and its subclasses).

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
        sources: Sequence[HierarchicalAgent | str | os.PathLike[str]] | TablePrior | None = None,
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
            settings["graph"] = _own_graph(env)  # So that the saved agent loads without its environment.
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

    def trace(self, env: gym.Env[Any, Any], steps: int = 200) -> pd.DataFrame:
        """Follow the greedy policy on another environment, with a row for each step.

        The columns are ``time``, ``duration``, ``reward``, the call ``stack`` below the root, which ends in
        the action, and the ``state`` where the step began. `pyro_vt.hierarchy.plots.draw_trace` draws it.
        """
        import pandas as pd

        learner = self.tabular
        greedy = GreedyPolicy(learner.executor.values)
        rows = [
            (
                step.duration.item(),
                step.reward.item(),
                names(greedy.calls),
                learner.situation(step.obs[0], None).state,
            )
            for step in self._rollout(env, steps, learner.policy(greedy))
        ]
        frame = pd.DataFrame(rows, columns=["duration", "reward", "stack", "state"])
        frame.insert(0, "time", frame.duration.cumsum() - frame.duration)
        return frame

    def tables(self) -> pd.DataFrame:
        """List every table entry: ``part, caller, child, key, mean, std, updates``.

        The key holds the table's variables in the graph's order. Only sources give an entry a deviation, and
        their mean number of updates counts among its own.
        """
        return self.tabular.executor.tables.frame()

    def trust(self) -> dict[str, float]:
        """Say which sources the tables have come to resemble where the sources disagree, most first.

        They are named ``source-0`` and so on, in the order given. The shares begin equal and sum to one.
        """
        with self._asking():
            return self._belief().trust()

    def diagnose(self) -> Diagnosis:
        """Say in plain words how far the tables have moved from the prior, and whether it suits this task."""
        with self._asking():
            return self._belief().diagnose()

    def to_arviz(self, entries: pd.DataFrame | None = None, *, draws: int = 1_000) -> Any:
        """Return draws of table entries from the posterior and the prior, in an `xarray.DataTree`.

        Args:
            entries: Rows of `tables`. By default the 100 with the widest prior, those updated here first.
            draws: How many. They are independent, so summarise them with ``kind="stats"``.
        """
        with self._asking():
            return self._belief().to_arviz(self, entries, whole(draws, "draws"))

    def _belief(self) -> TableBelief:
        from pyro_vt.hierarchy.belief import TableBelief

        if self.sources is None:
            raise ValueError("This agent has no sources, so its tables have no prior and no posterior.")
        return TableBelief(self.tabular.executor.tables, self.sources)

    def _rollout(self, env: gym.Env[Any, Any], steps: int, policy: Follower) -> Iterator[Steps]:
        self.spaces.require_match(Spaces.of(env), "the evaluation environment")
        if self.env is not None and env.unwrapped is self.env.unwrapped:
            raise ValueError("That is the agent's own environment, which this would reset. Make another.")
        environments = Environments([env], self.spaces, self.learner.setup.seeds, "evaluation")
        for _ in range(whole(steps, "steps")):
            starting = np.array([environments.obs[0] is None])
            obs, allowed = environments.look()
            yield environments.step(obs, allowed, policy(obs, allowed, starting))

    @classmethod
    def _load_sources(cls, state: Mapping[str, Any], code: dict[str, Any]) -> TablePrior:
        return TablePrior(**state)


def _own_graph(env: gym.Env[Any, Any]) -> Any:
    """Return the graph setting that an environment offers, if any."""
    return env.unwrapped.metadata.get("task_graph")
