"""Model-agnostic meta-learning (Finn et al., 2017): policy gradient inside, TRPO outside."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from pydantic import Field, PositiveInt

from pyro_vt.algorithms.policy_gradient import Episodes, MetaObjective, Policy, Samples, trust_region_step
from pyro_vt.algorithms.q_learner import new_network
from pyro_vt.core import families
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.runtime import TorchLearner, TorchStreams
from pyro_vt.core.seeds import Streams
from pyro_vt.core.settings import Settings
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.envs import TaskDistribution
from pyro_vt.envs.maze import Maze, MazeBatch
from pyro_vt.envs.rooms import Rooms, RoomsBatch

VECTORISED: dict[type, Callable[[Sequence[Any]], Any]] = {Rooms: RoomsBatch, Maze: MazeBatch}
"""For an environment's class, a stand-in for `_InTurn` that steps all episodes at once."""


class MAMLSettings(Settings):
    """Settings of ``maml`` and ``maml-batch``.

    Attributes:
        meta_tasks: What to meta-train on: ``"sources"`` for the sources' own tasks, a built-in family's
            name for the distribution that its sources come from, or a table for `TaskDistribution`.
            By default the sources' family if it is built in, and otherwise their tasks.
        meta_iterations: Outer steps. Each plays ``2 * meta_batch * episodes`` episodes, which no
            result counts.
        meta_batch: Tasks in each outer step.
        max_kl: The radius of the outer step's trust region.
        episodes: Episodes for each inner step, in meta-training and on the target.
        inner_lr: The inner step's size.
        trace: Lambda of the generalised advantage estimate.
        hidden: Widths of the policy's hidden layers.
        grid: Put this many radial features along each axis of a bounded observation.
    """

    meta_tasks: str | dict[str, Any] | None = None
    meta_iterations: int = Field(100, ge=0)
    meta_batch: int = Field(20, ge=1, le=1_000)
    max_kl: float = Field(0.01, gt=0)
    episodes: int = Field(20, ge=1, le=10_000)
    inner_lr: float = Field(0.1, gt=0)
    trace: float = Field(1.0, ge=0, le=1)
    hidden: tuple[PositiveInt, ...] = Field((32, 32), min_length=1)
    grid: int | None = Field(None, ge=2)


class RolloutCollector:
    """Plays a batch of episodes in each of several tasks.

    Args:
        spec: The target's registration, whose keywords a task overrides. It needs a time limit.
        spaces: The target's spaces.
        episodes: Episodes in each task.
        rng: Seeds the environments and draws the actions.
    """

    def __init__(self, spec: EnvSpec, spaces: Spaces, episodes: int, rng: np.random.Generator) -> None:
        self.spec, self.spaces, self.episodes, self.rng = spec, spaces, episodes, rng
        self.tasks: Sequence[Mapping[str, Any]] = ()
        self.envs: list[gym.Env[Any, Any]] = []
        self.batch: Any = _InTurn(())

    def set_tasks(self, tasks: Sequence[Mapping[str, Any]]) -> None:
        """Make the environments of the tasks that `collect` plays."""
        if tasks == self.tasks:
            return
        self.close()
        self.tasks, first = tasks, [self._make(task) for task in tasks]
        for task, env in zip(tasks, first, strict=True):
            self.spaces.require_match(Spaces.of(env), f"the task {task}")
        # A stand-in knows nothing of a user's wrappers, or of a task's own time limit.
        plain = not self.spec.additional_wrappers and all("max_episode_steps" not in x for x in tasks)
        if plain and (vectorised := VECTORISED.get(type(first[0].unwrapped))):
            self.batch = vectorised([env.unwrapped for env in first for _ in range(self.episodes)])
        else:
            pairs = zip(tasks, first, strict=True)
            envs = [self._make(task) if i else env for task, env in pairs for i in range(self.episodes)]
            self.batch = _InTurn(envs)
        for env in self.envs:
            env.reset(seed=int(self.rng.integers(2**32)))

    def _make(self, task: Mapping[str, Any]) -> Any:
        self.envs.append(env := gym.make(self.spec, disable_env_checker=True, **task))
        return env

    def collect(self, sample: Callable[[Array, Array], Array]) -> Episodes:
        """Play every episode to its end. `sample` maps observations and uniform draws to actions."""
        spaces, shape, horizon = self.spaces, (len(self.tasks), self.episodes), self.spec.max_episode_steps
        assert horizon is not None
        played = Episodes.empty((*shape, horizon), spaces.inputs)
        obs, action, reward, alive = (x.reshape(-1, *x.shape[2:]) for x in played)
        live, seen = np.arange(len(obs)), self.batch.reset()
        for time in range(horizon):
            obs[live, time], alive[live, time] = spaces.encode(spaces.pack_many(seen)), True
            action[live, time] = chosen = sample(played.obs[:, :, time], self.rng.random(shape)).ravel()[live]
            seen, reward[live, time], ended = self.batch.step(live, spaces.action_codec.unpack(chosen))
            if not len(live := live[~ended]):
                break
        if not np.isfinite(played.reward).all():
            raise ValueError("A reward in meta-training is NaN or infinite.")
        return played

    def close(self) -> None:
        """Close the environments."""
        self.batch = _InTurn(())
        while self.envs:
            self.envs.pop().close()


class _InTurn:
    """Any environments, one for each episode, behind the interface of `RoomsBatch`."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]]) -> None:
        self.envs = envs

    def reset(self) -> list[Any]:
        return [env.reset()[0] for env in self.envs]

    def step(self, live: Array, actions: Array) -> tuple[list[Any], list[Any], Array]:
        steps = [self.envs[index].step(x) for index, x in zip(live.tolist(), actions.tolist(), strict=True)]
        ended = [bool(x[2] or x[3]) for x in steps]
        return (
            [x[0] for x, end in zip(steps, ended, strict=True) if not end],
            [x[1] for x in steps],
            np.array(ended),
        )


class MAMLLearner(TorchLearner):
    """Meta-trains just before its first action. Runs that advance together share the first one's meta-policy.

    Attributes:
        weights: Each run's policy, shape ``(runs, size)``.
        meta_returns: The adapted policies' mean discounted return in each outer step so far.
    """

    settings_type = MAMLSettings
    parts = ("weights", "meta_returns", "pending", "updates", "draws")
    settings: MAMLSettings

    def __init__(self, setup: Setup, settings: MAMLSettings) -> None:
        super().__init__(setup, settings)
        network = new_network(setup.spaces, settings.hidden, settings.grid)
        self.actor = Policy(network, settings.inner_lr)
        initial = network.initial(TorchStreams(setup.seeds, "initial").generators[0])
        self.weights = initial.repeat(setup.runs, 1).to(setup.device)
        self.draws = Streams(setup.seeds, "exploration")
        self.meta_returns: list[float] = []
        self.updates = [0] * setup.runs
        # By run and episode, rows of the encoded observation, action and reward. The last episode is open.
        self.pending: list[list[list[list[float]]]] = [[[]] for _ in setup.seeds]
        self._tasks = _task_stream(setup, settings)

    def meta_train(self) -> None:
        """Take the outer steps, if they have not been taken."""
        setup, settings = self.setup, self.settings
        if len(self.meta_returns) >= settings.meta_iterations:
            return
        spec = setup.envs[0].spec if setup.envs else None
        if spec is None or spec.max_episode_steps is None:
            raise ValueError(
                "MAML makes its own copies of the environment, with a task's keywords. "
                "Pass one from gymnasium.make that has a time limit."
            )
        rng = setup.seeds[0].rng("meta-training")
        with closing(RolloutCollector(spec, setup.spaces, settings.episodes, rng)) as collector:
            while len(self.meta_returns) < settings.meta_iterations:
                collector.set_tasks(list(islice(self._tasks, settings.meta_batch)))
                self._outer_step(collector)

    def _outer_step(self, collector: RolloutCollector) -> None:
        policy, weights = self.actor, self.weights[0].clone()
        shared = weights.expand(self.settings.meta_batch, -1)
        before = self._samples(collector.collect(partial(policy.sample, shared)))
        played = collector.collect(partial(policy.sample, policy.adapted(shared, before)))
        if played.reward.any():  # Otherwise every advantage is zero.
            objective = MetaObjective(policy, weights, before, self._samples(played))
            self.weights[:] = trust_region_step(objective, weights, self.settings.max_kl)
        discounts = self.setup.gamma ** np.arange(played.reward.shape[-1])
        self.meta_returns.append(float((played.reward @ discounts).mean()))

    def _samples(self, episodes: Episodes) -> Samples:
        setup, features = self.setup, self.actor.network.features
        return Samples.of(
            episodes, features, gamma=setup.gamma, trace=self.settings.trace, device=setup.device
        )

    def _encode(self, obs: Array, allowed: Array | None) -> Array:
        if allowed is not None:
            raise ValueError("MAML cannot follow action masks. Use a method that learns a Q-function.")
        self.meta_train()
        return self.setup.spaces.encode(obs)

    def act(self, obs: Array, allowed: Array | None) -> Array:
        inputs = self._encode(obs[:, None], allowed)
        return self.actor.sample(self.weights, inputs, self.draws.uniform(1))[:, 0]

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        inputs = torch.as_tensor(self._encode(obs, allowed), device=self.setup.device)
        return self.setup.spaces.action_codec.choose(
            self.actor.network(self.weights, inputs).cpu().numpy(), None
        )

    def observe(self, steps: Steps) -> None:
        rows = np.column_stack([self._encode(steps.obs, None), steps.action, steps.reward]).tolist()
        for episodes, row in zip(self.pending, rows, strict=True):
            episodes[-1].append(row)
        for run in np.flatnonzero(steps.terminated | steps.truncated).tolist():
            if len(self.pending[run]) == self.settings.episodes:
                self._inner_step(run)
            self.pending[run].append([])

    def _inner_step(self, run: int) -> None:
        pending, self.pending[run] = self.pending[run], []
        batch = Episodes.empty((1, len(pending), max(map(len, pending))), self.setup.spaces.inputs)
        for index, rows in enumerate(map(np.array, pending)):
            at = 0, index, slice(len(rows))
            batch.obs[at], batch.action[at], batch.reward[at] = rows[:, :-2], rows[:, -2], rows[:, -1]
            batch.alive[at] = True
        self.weights[run] = self.actor.adapted(self.weights[run, None], self._samples(batch))[0]
        self.updates[run] += 1

    def interrupt(self, run: int) -> None:
        self.pending[run][-1] = []  # Its return is unknown.

    def metrics(self) -> dict[str, Array]:
        meta_return = np.full(self.setup.runs, self.meta_returns[-1] if self.meta_returns else np.nan)
        return {"gradient_steps": np.array(self.updates), "meta_return": meta_return}


def _task_stream(setup: Setup, settings: MAMLSettings) -> Iterator[dict[str, Any]]:
    """Give meta-training's tasks without end: those of a finite set in turn, and otherwise draws."""
    sources, tasks = setup.sources[0], settings.meta_tasks
    if tasks is None:
        tasks = sources.family if sources is not None and sources.family in families.names() else "sources"
    if tasks == "sources":
        if sources is None or not all(source.task for source in sources):
            raise ValueError("MAML needs sources that record their tasks, or a table of them as meta_tasks.")
        return cycle([dict(source.task) for source in sources])
    if isinstance(tasks, str):
        family = families.describe(tasks)
        tasks = family.get("source_tasks", family.get("tasks", {}))
    distribution, rng = TaskDistribution(tasks), setup.seeds[0].rng("meta tasks")
    every = distribution.enumerate()
    return cycle(every) if every else (distribution.sample(rng) for _ in count())
