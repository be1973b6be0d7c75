"""Doing independent pieces of work on several cores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import joblib
import torch

Result = TypeVar("Result")


def in_parallel(
    work: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], workers: int | None
) -> Iterator[Result]:
    """Yield ``work(*job)`` for each job as it finishes, each computed on one thread.

    Args:
        work: The function.
        jobs: Its arguments.
        workers: Processes to use; None for one per core.
    """
    count = max(min(workers or joblib.cpu_count(), len(jobs)), 1)
    parallel = joblib.Parallel(count, return_as="generator_unordered", batch_size=1)
    return parallel(joblib.delayed(_on_one_thread)(work, job) for job in jobs)


def _on_one_thread(work: Callable[..., Result], job: tuple[Any, ...]) -> Result:
    """Run a job so that its arithmetic, and so its result, does not depend on the machine's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return work(*job)
    finally:
        torch.set_num_threads(threads)
