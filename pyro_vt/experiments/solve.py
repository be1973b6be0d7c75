"""Training a family's sources."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro_vt.experiments.family import Family, Task
from pyro_vt.experiments.workers import in_parallel
from pyro_vt.sources.sources import Sources

TASKS_AT_ONCE = 25


def solve(
    family: Family,
    options: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sources:
    """Train the sources that a family's ``training`` table describes.

    Args:
        family: The family.
        options: Overrides for that table.
        workers: Processes to use; None for one per core.
        progress: Called with the number of sources done, and of all.
    """
    options = {"seed": 0, **family.training, **(options or {})}
    if "steps" not in options:
        raise ValueError("To train sources, the family needs training.steps: the steps for each source.")
    tasks = family.tasks_to_solve(options.pop("count", 10), options["seed"])
    jobs = [(family, tasks[i : i + TASKS_AT_ONCE], i, options) for i in range(0, len(tasks), TASKS_AT_ONCE)]
    parts: dict[int, Sources] = {}
    for first, part in in_parallel(_solve_part, jobs, workers):
        parts[first] = part
        if progress:
            progress(sum(map(len, parts.values())), len(tasks))
    members = [member for first in sorted(parts) for member in parts[first]]
    return Sources(members, parts[0].spaces, family.gamma, family.name)


def _solve_part(
    family: Family, tasks: list[Task], first: int, options: Mapping[str, Any]
) -> tuple[int, Sources]:
    options = dict(options)
    only_in_training = options.pop("env", {})
    names = options.pop("names", None) or [f"{family.name}-{index}" for index in range(first + len(tasks))]
    return first, Sources.train(
        [family.make(task | only_in_training) for task in tasks],
        eval_envs=[family.make(task) for task in tasks],
        tasks=tasks,
        names=names[first : first + len(tasks)],
        first_run=first,
        gamma=family.gamma,
        **options,
    )
