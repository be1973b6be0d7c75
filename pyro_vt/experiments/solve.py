"""Training a family's sources."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from pyro_vt.algorithms.methods import METHODS
from pyro_vt.core.learner import DEFAULT_GAMMA
from pyro_vt.core.method import Method
from pyro_vt.core.settings import Settings, known_keys
from pyro_vt.core.spaces import Spaces
from pyro_vt.experiments.config import plain
from pyro_vt.experiments.family import Family, Task, recorded
from pyro_vt.experiments.workers import in_parallel
from pyro_vt.sources.sets import Sources
from pyro_vt.sources.training import train

_SUPPLIED = ("envs", "eval_envs", "tasks", "first_run", "gamma", "progress")


class Budget(Settings):
    """The keys of a ``training`` table that are not passed on as they are to `Sources.train`.

    Attributes:
        steps: Steps for each source.
        count: How many sources.
        seed: Fixes their tasks and their training.
        names: What to call them. By default the family's name and a number.
        env: Extra keywords for the environments that they are trained, but not scored, in.
        chunk_runs: Sources that are trained together, by one worker.
    """

    steps: int = Field(ge=1, le=1_000_000_000)
    count: int = Field(10, ge=1, le=10_000)
    seed: int = Field(0, ge=0)
    names: list[str] | None = None
    env: dict[str, Any] = Field(default_factory=dict)
    chunk_runs: int = Field(25, ge=1, le=1_000)


@dataclass(frozen=True)
class Training:
    """A family's checked ``training`` table, with its `tasks` by the names of their sources."""

    family: Family
    budget: Budget
    options: Mapping[str, Any]
    tasks: Mapping[str, Task]

    @classmethod
    def of(cls, family: Family, overrides: Mapping[str, Any] | None = None) -> Training:
        """Check the table, with `overrides` laid over it."""
        given = {**family.training, **(overrides or {})}
        method = Method.named(given.get("method", "ddqn"), METHODS)
        parameters = inspect.signature(train).parameters
        own = [k for k, x in parameters.items() if x.kind is x.KEYWORD_ONLY and k not in _SUPPLIED]
        options = known_keys(given, {*Budget.model_fields, *own, *method.setting_names}, "training")
        budget = Budget.parse(
            {k: options.pop(k) for k in Budget.model_fields if k in options}, "training key"
        )
        method.settings({key: value for key, value in options.items() if key not in own})
        names = budget.names or [f"{family.name}-{index}" for index in range(budget.count)]
        if len(set(names[: budget.count])) < budget.count:
            raise ValueError(f"training.names needs {budget.count} different names, got {names}.")
        tasks = family.tasks_to_solve(budget.count, budget.seed)
        return cls(family, budget, options, dict(zip(names, tasks, strict=False)))

    @property
    def gamma(self) -> float:
        """The discount. It does not come from the family's sources, which these may replace."""
        return DEFAULT_GAMMA if self.family.gamma is None else self.family.gamma

    def spaces(self) -> Spaces:
        """Build each environment once, and return their common spaces."""
        return self.family.spaces_of([task | self.budget.env for task in self.tasks.values()])

    def part(self, first: int) -> tuple[int, Sources]:
        """Train one chunk of sources, starting from the `first`."""
        family, budget = self.family, self.budget
        names = list(self.tasks)[first : first + budget.chunk_runs]
        tasks = [self.tasks[name] for name in names]
        with ExitStack() as stack:
            return first, Sources.train(
                [stack.enter_context(family.make(task | budget.env)) for task in tasks],
                budget.steps,
                eval_envs=[stack.enter_context(family.make(task)) for task in tasks],
                tasks=list(map(recorded, tasks)),
                names=names,
                seed=budget.seed,
                first_run=first,
                gamma=self.gamma,
                **self.options,
            )

    @property
    def key(self) -> str:
        """Name everything that the result depends on."""
        parts = [self.family.env, self.gamma, dict(self.budget), self.options, self.tasks]
        return hashlib.sha256(repr(plain(parts)).encode()).hexdigest()[:12]


def solve(
    family: Family,
    options: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    out: Path | None = None,
) -> Sources:
    """Train the sources that a family's ``training`` table describes.

    Args:
        family: The family.
        options: Overrides for that table.
        workers: Processes to use; None for one per core.
        scheduler: The address of a Dask scheduler, whose workers are then used instead.
        progress: Called with the number of sources done, and of all.
        out: A file to save the set to. Until then finished chunks lie beside it, so that the same
            call continues after an interruption.
    """
    training = Training.of(family, options)
    spaces, count = training.spaces(), training.budget.count
    firsts = range(0, count, training.budget.chunk_runs)
    paths = {} if out is None else {i: out.with_name(f".{out.name}.{training.key}-{i}") for i in firsts}
    parts = {first: Sources.load(path) for first, path in paths.items() if path.exists()}
    jobs = [(first,) for first in firsts if first not in parts]
    with closing(in_parallel(training.part, jobs, workers, scheduler)) as finished:
        for first, part in finished:
            parts[first] = part
            if paths:
                part.save(paths[first])
            if progress:
                progress(sum(map(len, parts.values())), count)
    solved = Sources(
        [member for first in firsts for member in parts[first]], spaces, training.gamma, family.name
    )
    if out is not None:
        solved.save(out)
    for path in paths.values():
        path.unlink()
    return solved
