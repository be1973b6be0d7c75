"""A family of related tasks, and the solved ones among them."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from pyro_vt import families
from pyro_vt.core.learner import Setup
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import import_object, require_known
from pyro_vt.core.spaces import Spaces
from pyro_vt.envs import TaskDistribution
from pyro_vt.sources.sources import Sources

Task = dict[str, Any]
Tasks = Mapping[str, Any] | Callable[[np.random.Generator], Task]


@dataclass(frozen=True)
class Family:
    """Where an experiment's targets and sources come from. A TOML ``[family]`` has the same keys.

    Attributes:
        env: A Gymnasium id, a factory, or a factory's ``module:name``. It gets a task as keywords.
        tasks: Values and ranges of those keywords (see `pyro_vt.envs.TaskDistribution`), or a
            function that draws a task from a NumPy generator.
        sources: A set of sources, a built-in set's name, or one or more files.
        sources_per_run: How many each run draws, never its own target's. By default all of them.
        source_tasks: Like `tasks`, for the sources that `training` makes. By default `tasks`.
        training: How to train sources: ``count``, ``steps``, extra ``env`` keywords for training
            only, and any option of `Sources.train`.
        settings: Settings by method. A heading may name several methods, separated by spaces.
        gamma: The discount.
        steps: The length of a run, unless the experiment says otherwise.
        curve_episodes: How many of the latest episodes a learning curve averages.
        window: For tasks that never end: the steps that count as one episode in the results.
        name: What to call it.
    """

    env: str | Callable[..., gym.Env[Any, Any]]
    tasks: Tasks = field(default_factory=dict)
    sources: Any = None
    _: KW_ONLY
    sources_per_run: int | None = None
    source_tasks: Tasks | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    gamma: float = 0.99
    steps: int = 10_000
    curve_episodes: int = 50
    window: int | None = None
    name: str = "custom"

    @classmethod
    def builtin(cls, name: str) -> "Family":
        """Return a family that ships with the package."""
        return cls.parse({"extends": name, "name": name})

    @classmethod
    def parse(cls, description: Mapping[str, Any]) -> "Family":
        """Read a TOML table. Its ``extends`` names a built-in family that supplies missing keys."""
        known = [entry.name for entry in dataclasses.fields(cls)]
        for key in description:
            require_known(key, [*known, "extends"], "family key")
        whole = families.extended(description)
        if "env" not in whole:
            raise ValueError('A family needs an env, or extends = "a built-in family".')
        return cls(**whole)

    def make(self, task: Mapping[str, Any]) -> gym.Env[Any, Any]:
        """Build one task's environment."""
        if callable(self.env):
            return self.env(**task)
        if ":" in self.env and self.env.rpartition(":")[2].replace(".", "_").isidentifier():
            return import_object(self.env)(**task)
        return gym.make(self.env, **task)

    def target(self, seed: Seed) -> Task:
        """Draw a run's target task."""
        return _sampler(self.tasks)(seed.rng("task"))

    def tasks_to_solve(self, count: int, seed: int) -> list[Task]:
        """List `count` source tasks: each in turn where there are just so many, and otherwise draws."""
        tasks = self.tasks if self.source_tasks is None else self.source_tasks
        every = None if callable(tasks) else TaskDistribution(tasks).enumerate()
        if every is not None and len(every) == count:
            return every
        return [_sampler(tasks)(Seed(seed, index).rng("source task")) for index in range(count)]

    @cached_property
    def pool(self) -> Sources | None:
        """Every source that a run can draw."""
        given = self.sources
        if isinstance(given, str | os.PathLike):
            given = [given]
        if not isinstance(given, list | tuple):
            return given
        first, *others = (
            Sources.builtin(x) if x in families.names() else Sources.load(Path(x)) for x in given
        )
        return sum(others, first)

    def draw_sources(self, seed: Seed, target: Task) -> Sources | None:
        """Draw a run's sources."""
        if self.pool is None or self.sources_per_run is None:
            return self.pool
        others = [source.name for source in self.pool if not target or source.task != target]
        return self.pool[others].sample(self.sources_per_run, seed.rng("sources"))

    def setup(self, seeds: Sequence[Seed], device: str = "cpu") -> Setup:
        """Make each run's target and draw its sources, which are the same for every method."""
        targets = [self.target(seed) for seed in seeds]
        envs = [self.make(target) for target in targets]
        spaces = Spaces.of(envs[0])
        for env, target in zip(envs, targets, strict=True):
            spaces.require_match(Spaces.of(env), f"the task {target}")
        sources = [self.draw_sources(seed, target) for seed, target in zip(seeds, targets, strict=True)]
        return Setup(spaces, seeds, sources, self.gamma, envs, device)


def _sampler(tasks: Tasks) -> Callable[[np.random.Generator], Task]:
    return tasks if callable(tasks) else TaskDistribution(tasks).sample
