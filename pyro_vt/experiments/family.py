"""A family of related tasks, and the solved ones among them."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from pydantic import Field

from pyro_vt.core import families
from pyro_vt.core.identity import without_code
from pyro_vt.core.learner import DEFAULT_GAMMA, Setup
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings, import_object, known_keys, table
from pyro_vt.core.spaces import Spaces
from pyro_vt.core.storage import PathLike, digest, files_named
from pyro_vt.envs import TaskDistribution

if TYPE_CHECKING:
    from pyro_vt.core.source import Source
    from pyro_vt.sources.sets import Sources

Task = dict[str, Any]
Tasks = Mapping[str, Any] | list[Task] | Callable[[np.random.Generator], Task] | str

NO_PATH = "no import path: "
"""Marks code in a written configuration that only its own script can supply."""
_FUNCTION = re.compile(r"(?:(?P<name>.+)=)?(?P<path>[^\W\d][\w.]*:[^\W\d][\w.]*)")
_REGISTER = ' If a module of yours registers it, write env = "module:Name-v0".'


class _Scalars(Settings):
    sources_per_run: int | None = Field(ge=1)
    gamma: float | None = Field(ge=0, le=1)
    steps: int = Field(ge=1)
    curve_episodes: int = Field(ge=1, le=1_000_000_000)
    window: int | None = Field(ge=1, le=1_000_000_000)
    free_steps: bool | None
    name: str


@dataclass(frozen=True)
class Family:
    """Where an experiment's targets and sources come from. A TOML ``[family]`` has the same keys.

    Attributes:
        env: A Gymnasium id, a factory, or a factory's ``module:name``. It gets a task as keywords.
        tasks: Values and ranges of those keywords (see `pyro_vt.envs.TaskDistribution`), a list of
            tasks, or a function (or its ``module:name``) that draws a task from a NumPy generator.
        sources: One or a list of: a set of sources, a built-in set's name, a file of sources,
            Stable-Baselines3 archives and ONNX files (or folders of them, or patterns such as
            ``agents/*.zip``), and policies as functions or ``module:name``. With none, an experiment
            trains them as `training` says.
        sources_per_run: How many each run draws, never its own target's. By default all of them.
        source_tasks: Like `tasks`, for the sources that `training` makes. By default `tasks`.
        training: How to train sources: ``steps``, ``count`` and the other keys of
            `pyro_vt.experiments.solve.Budget`, and any option of `Sources.train`.
        methods: The methods to compare when an experiment names none.
        settings: Settings by method. A heading may name several methods, separated by spaces.
        gamma: The discount. By default that of the `sources`, or else 0.99.
        steps: The length of a run, unless the experiment says otherwise.
        curve_episodes: How many of the latest episodes a learning curve averages.
        window: For tasks that never end: the steps that count as one episode in the results.
        free_steps: Steps cost nothing, so an interrupted experiment may repeat some in order to end exactly
            as an undisturbed one. By default only the built-in environments' are free.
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
    free_steps: bool | None = None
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
    def builtin(cls, name: str) -> Family:
        """Return a family that ships with the package."""
        return cls.parse(name)

    @classmethod
    def parse(cls, description: Mapping[str, Any] | str) -> Family:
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
    def steps_are_free(self) -> bool:
        """`free_steps`, or its default."""
        return str(self.env).startswith("pyro_vt/") if self.free_steps is None else self.free_steps

    @property
    def in_memory(self) -> bool:
        """Whether any of the sources was given as an object, and not by its file."""
        return not all(isinstance(part, str | os.PathLike) for part in self._parts)

    @property
    def named_sources(self) -> list[str]:
        """The sources that are given by name, with files' absolute paths in place of folders and patterns."""
        return [item for item in _expanded(self._parts) if isinstance(item, str)]

    @cached_property
    def pool(self) -> Sources | None:
        """Every source that a run can draw."""
        if not self._parts:
            return None
        needed = any(_kind(item) not in ("set", "file") for item in _expanded(self._parts))
        return load_sources(self._parts, self.spaces_of([self.target(Seed(0))]) if needed else None)

    @cached_property
    def sources_digest(self) -> str:
        """A checksum of the sources' contents, in which code goes by its name."""
        code = {name: without_code(x) for name, x in self.functions.items()}
        return digest([None if self.pool is None else self.pool.state_dict(), code])

    @property
    def functions(self) -> dict[str, Any]:
        """The user's own code among the sources, by the name that a file of them asks for."""
        return _functions_in(self.pool or ())

    @property
    def discount(self) -> float:
        """The discount of an experiment's runs."""
        return getattr(self.pool, "default_gamma", DEFAULT_GAMMA) if self.gamma is None else self.gamma

    @cached_property
    def _solved(self) -> dict[str, Task]:
        return {source.name: recorded(source.task) for source in self.pool or ()}

    def draw_sources(self, seed: Seed, target: Task) -> Sources | None:
        """Draw a run's sources."""
        if self.pool is None or self.sources_per_run is None:
            return self.pool
        wanted = recorded(target)
        others = [name for name, task in self._solved.items() if not target or task != wanted]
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


def recorded(task: Mapping[str, Any]) -> Task:
    """Give a task as files hold it: arrays and tuples as lists, and dates, paths and objects as text."""

    def converted(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", str(value))

    return json.loads(json.dumps(dict(task), default=converted))


def located(text: str, folder: PathLike = "") -> str:
    """Say what a configuration in `folder` means by a source: a built-in set, a function, or a whole path."""
    path = Path(folder, Path(text).expanduser())
    if text in families.names():
        return text
    if not path.exists():
        if _FUNCTION.fullmatch(text) or NO_PATH in text:
            return text
        for name in families.names():
            if name.replace("-", "") == re.sub(r"[-_ ]", "", text.lower()):
                return name
    return str(path.resolve())


def _expanded(parts: Sequence[Any]) -> list[Any]:
    """Replace each folder and pattern by its files."""
    items = []
    for part in parts:
        if isinstance(part, str | os.PathLike):
            part = located(part) if isinstance(part, str) else os.path.realpath(os.path.expanduser(part))
            if (path := Path(part)).is_absolute():
                files = {*files_named(path), *files_named(path, ".onnx")} or {path}
                items += sorted(map(os.path.realpath, files))
                continue
        items.append(part)
    return items


def _kind(item: Any) -> str:
    from pyro_vt.sources.sets import Sources

    if isinstance(item, Sources) or item in families.names():
        return "set"
    if callable(item) or (isinstance(item, str) and not os.path.isabs(item)):
        return "function"
    if not isinstance(item, str):
        raise ValueError(
            f"sources are a vt.Sources, a built-in set's name, files or functions, got {item!r:.80}."
        )
    return {".zip": "archive", ".onnx": "onnx"}.get(Path(item).suffix.lower(), "file")


def _functions_in(sources: Iterable[Source]) -> dict[str, Any]:
    from pyro_vt.core.source import Function

    return {x.policy.name: x.policy.code for x in sources if isinstance(x.policy, Function)}


def named_functions(parts: Sequence[Any]) -> dict[str, Any]:
    """Import those of the `parts` that read ``module:name`` or ``name=module:name``, by name."""
    found = (_FUNCTION.fullmatch(x) for x in _expanded(parts) if isinstance(x, str) and not os.path.isabs(x))
    functions = {x["name"] or x["path"].partition(":")[2]: import_object(x["path"]) for x in found if x}
    for name, code in functions.items():
        if not callable(code) or isinstance(code, type):
            raise ValueError(
                f"The source {name!r} must be a function or a callable object, got {code!r:.80}."
            )
    return functions


def load_sources(parts: Sequence[Any], spaces: Spaces | None = None) -> Sources:
    """Join sources of every kind that `Family` takes, in their order.

    A function that one of our files asks for is given to that file, and is no further source.

    Args:
        parts: The sources.
        spaces: The task's spaces, if they are known. Otherwise they are those of the first files.
    """
    from pyro_vt.sources.sets import Sources

    groups = [(name, list(items)) for name, items in groupby(_expanded(parts), _kind)]
    functions, sets, held = named_functions(parts), {}, set[str]()
    for place, (name, items) in enumerate(groups):
        if name == "archive":
            sets[place] = [Sources.from_sb3(items, spaces)]
        elif name == "file":
            sets[place] = [Sources.load(item, policies=functions) for item in items]
            held.update(*map(_functions_in, sets[place]))
        elif name == "set":
            sets[place] = [Sources.builtin(item) if isinstance(item, str) else item for item in items]
    spaces = spaces or next((own[0].spaces for own in sets.values()), None)
    if spaces is None:
        raise ValueError("Functions and ONNX files do not say what their spaces are. Give --env.")
    for place, (name, items) in enumerate(groups):
        if name == "onnx":
            sets[place] = [Sources.from_onnx(items, spaces)]
        elif name == "function":
            each = [named_functions([item]) or item for item in items]
            sets[place] = [Sources.from_policies(x, spaces) for x in each if callable(x) or x.keys() - held]
    return Sources.joined([one for place in sorted(sets) for one in sets[place]])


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
