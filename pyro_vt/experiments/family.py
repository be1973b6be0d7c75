"""A family of related tasks, and the solved ones among them."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from pydantic import Field

from pyro_vt.core import families
from pyro_vt.core.learner import Setup
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings, import_object, known_keys, table
from pyro_vt.core.spaces import Spaces
from pyro_vt.envs import TaskDistribution
from pyro_vt.experiments.source_files import expanded, load_sources

if TYPE_CHECKING:
    from pyro_vt.sources.sets import Sources

Task = dict[str, Any]
Tasks = Mapping[str, Any] | list[Task] | Callable[[np.random.Generator], Task] | str

USUAL_GAMMA = 0.99
_REGISTER = ' If a module of yours registers it, write env = "module:Name-v0".'


class _Scalars(Settings):
    sources_per_run: int | None = Field(ge=1)
    gamma: float | None = Field(ge=0, le=1)
    steps: int = Field(ge=1)
    curve_episodes: int = Field(ge=1, le=1_000_000_000)
    window: int | None = Field(ge=1, le=1_000_000_000)
    name: str


@dataclass(frozen=True)
class Family:
    """Where an experiment's targets and sources come from. A TOML ``[family]`` has the same keys.

    Attributes:
        env: A Gymnasium id, a factory, or a factory's ``module:name``. It gets a task as keywords.
        tasks: Values and ranges of those keywords (see `pyro_vt.envs.TaskDistribution`), a list of
            tasks, or a function (or its ``module:name``) that draws a task from a NumPy generator.
        sources: A set of sources, a built-in set's name, or one or more files, which may be
            Stable-Baselines3 ``.zip`` archives and patterns such as ``agents/*.zip``. With none, an
            experiment trains them as `training` says.
        sources_per_run: How many each run draws, never its own target's. By default all of them.
        source_tasks: Like `tasks`, for the sources that `training` makes. By default `tasks`.
        training: How to train sources: ``steps``, ``count`` and the other keys of
            `pyro_vt.experiments.solve.Budget`, and any option of `Sources.train`.
        methods: The methods to compare when an experiment names none.
        settings: Settings by method. A heading may name several methods, separated by spaces.
        gamma: The discount. By default that of the `sources`, or else 0.99.
        steps: The length of a run, unless the experiment says otherwise.
        curve_episodes: How many of the latest episodes a learning curve averages.
        window: For tasks that never end: the steps that count as one episode in the results,
            which then measure reward per step.
        name: What to call it.
    """

    env: str | Callable[..., gym.Env[Any, Any]]
    tasks: Tasks = field(default_factory=dict)
    sources: Any = None
    _: KW_ONLY
    sources_per_run: int | None = None
    source_tasks: Tasks | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    methods: Sequence[str] = ()
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    gamma: float | None = None
    steps: int = 10_000
    curve_episodes: int = 50
    window: int | None = None
    name: str = "custom"

    def __post_init__(self) -> None:
        if not callable(self.env) and not isinstance(self.env, str):
            raise ValueError(
                f"A family's env is a Gymnasium id or what makes environments, got {self.env!r}."
            )
        scalars = _Scalars.parse({name: getattr(self, name) for name in _Scalars.model_fields}, "family key")
        vars(self).update(scalars)
        for tasks in (self.tasks, self.source_tasks or {}):
            _sampler(tasks)
        table(self.training, "family.training")
        for heading, settings in table(self.settings, "family.settings").items():
            table(settings, f"family.settings.{heading}")

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        """Take the environment's registration along to a worker, which has not run the user's script."""
        return vars(self), gym.registry.get(self.env) if isinstance(self.env, str) else None

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        fields, spec = state
        vars(self).update(fields)
        if spec is not None:
            gym.registry.setdefault(spec.id, spec)

    @classmethod
    def builtin(cls, name: str) -> "Family":
        """Return a family that ships with the package."""
        return cls.parse(name)

    @classmethod
    def parse(cls, description: Mapping[str, Any] | str) -> "Family":
        """Read a TOML table. Its ``extends`` names a built-in family that supplies missing keys."""
        whole = family_table(description)
        if "env" not in whole:
            raise ValueError('A family needs an env, or extends = "a built-in family".')
        return cls(**whole)

    def make(self, task: Mapping[str, Any]) -> gym.Env[Any, Any]:
        """Build one task's environment."""
        try:
            if callable(self.env):
                return self.env(**task)
            if ":" in self.env and self.env.rpartition(":")[2].replace(".", "_").isidentifier():
                return import_object(self.env)(**task)
            return gym.make(self.env, **task)
        except Exception as error:
            env = getattr(self.env, "__name__", self.env)
            hint = _REGISTER if isinstance(error, gym.error.UnregisteredEnv) else list_hint(task)
            raise ValueError(f"Cannot make {env} for the task {dict(task)}: {error!r}.{hint}") from error

    def spaces_of(self, tasks: Sequence[Task]) -> Spaces:
        """Build each task's environment once, and return their common spaces."""
        each = []
        for task in tasks:
            env = self.make(task)
            try:
                each.append(Spaces.of(env))
            except TypeError as error:
                raise ValueError(str(error)) from None
            env.close()
            each[0].require_match(each[-1], f"the task {task}")
        return each[0]

    def target(self, seed: Seed) -> Task:
        """Draw a run's target task."""
        return table(_sampler(self.tasks)(seed.rng("task")), "A task")

    def tasks_to_solve(self, count: int, seed: int) -> list[Task]:
        """List `count` source tasks: each in turn where there are just so many, and otherwise draws."""
        tasks = self.tasks if self.source_tasks is None else self.source_tasks
        if isinstance(tasks, Mapping):
            distribution = TaskDistribution(tasks)
            choices = [x.get("choice", ()) for x in distribution.parameters.values() if isinstance(x, dict)]
            if math.prod(map(len, choices)) == count:
                return distribution.enumerate() or []
        elif isinstance(tasks, list | tuple) and len(tasks) == count:
            return [dict(task) for task in tasks]
        return [_sampler(tasks)(Seed(seed, index).rng("source task")) for index in range(count)]

    @property
    def _parts(self) -> list[Any]:
        if isinstance(self.sources, list | tuple):
            return list(self.sources)
        return [] if self.sources is None else [self.sources]

    @property
    def trains(self) -> bool:
        """Whether an experiment must train the sources first."""
        return not self._parts and bool(self.training)

    @property
    def in_memory(self) -> bool:
        """Whether any of the sources was given as an object, and not by its file."""
        return not all(isinstance(part, str | os.PathLike) for part in self._parts)

    @property
    def source_files(self) -> list[str]:
        """The built-in sets' names and the files' absolute paths, with patterns expanded."""
        return [
            file for part in self._parts if isinstance(part, str | os.PathLike) for file in expanded(part)
        ]

    @cached_property
    def pool(self) -> "Sources | None":
        """Every source that a run can draw."""
        if not self._parts:
            return None
        return load_sources(self._parts, lambda: self.spaces_of([self.target(Seed(0))]))

    @property
    def discount(self) -> float:
        """The discount of an experiment's runs."""
        gamma = getattr(self.pool, "gamma", None) if self.gamma is None else self.gamma
        return USUAL_GAMMA if gamma is None else gamma

    def draw_sources(self, seed: Seed, target: Task) -> "Sources | None":
        """Draw a run's sources."""
        if self.pool is None or self.sources_per_run is None:
            return self.pool
        others = [source.name for source in self.pool if not target or source.task != target]
        if len(others) < self.sources_per_run:
            raise ValueError(
                f"sources_per_run is {self.sources_per_run}, but there are only {len(others)} sources "
                f"for the task {target}, not counting any that solved that very task."
            )
        return self.pool[others].sample(self.sources_per_run, seed.rng("sources"))

    def setup(self, seeds: Sequence[Seed], device: str = "cpu") -> Setup:
        """Make each run's target and draw its sources, which are the same for every method."""
        targets = [self.target(seed) for seed in seeds]
        envs = [self.make(target) for target in targets]
        spaces = Spaces.of(envs[0])
        for env, target in zip(envs, targets, strict=True):
            spaces.require_match(Spaces.of(env), f"the task {target}")
        sources = [self.draw_sources(seed, target) for seed, target in zip(seeds, targets, strict=True)]
        return Setup(spaces, seeds, sources, self.discount, envs, device)


def family_table(description: Any) -> dict[str, Any]:
    """Check the keys of a TOML ``[family]``, or take a built-in name, and fill in what it extends."""
    if isinstance(description, str):
        description = {"extends": description.lower(), "name": description.lower()}
    own = known_keys(
        description, [*(entry.name for entry in dataclasses.fields(Family)), "extends"], "family"
    )
    if "extends" in own:
        own["extends"] = str(own["extends"]).lower()
    return families.extended(own)


def list_hint(task: Mapping[str, Any]) -> str:
    """Name a likely mistake in a task that failed, if it has a list."""
    if not any(isinstance(value, list | tuple) for value in task.values()):
        return ""
    return " A list in tasks is one value: a range is {low, high}, and alternatives are {choice}."


def _sampler(tasks: Tasks) -> Callable[[np.random.Generator], Task]:
    if isinstance(tasks, str):
        tasks = import_object(tasks)
    if isinstance(tasks, list | tuple):
        if not (listed := [table(task, "Each of a list of tasks") for task in tasks]):
            raise ValueError("A list of tasks needs at least one.")
        return lambda rng: listed[rng.integers(len(listed))]
    return tasks if callable(tasks) else TaskDistribution(tasks).sample
