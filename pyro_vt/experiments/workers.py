"""Doing independent pieces of work on several cores, or on a Dask cluster, with one bar for all."""

import os
import pickle
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyro_vt.core import display
from pyro_vt.core.settings import import_extra

ATTEMPTS = 3
"""A job is given up after this many local workers have died on it."""
GRACE = 10.0
"""Seconds that local workers get to save their work when they are told to stop."""
INTERVAL = 0.25
"""Seconds between reports of progress."""

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_ONE_AT_A_TIME = threading.RLock()  # Pyro's handlers are shared by the threads of a Dask worker.


def check_workers(workers: int | None, scheduler: str | None) -> None:
    """Refuse a count of workers that makes no sense, or a scheduler that does not answer."""
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise ValueError(f"workers must be at least 1, or None for one per core, got {workers!r}.")
    if scheduler is not None:
        _client(scheduler).close()


def in_parallel[Result](
    work: Callable[..., Result],
    jobs: Sequence[tuple[Any, ...]],
    workers: int | None,
    scheduler: str | None = None,
) -> Generator[Result]:
    """Yield ``work(*job)`` for each job as it finishes, each computed on one thread.

    When a worker dies, its job goes to another, and no other job is disturbed. Closing the generator
    sends SIGTERM to the local workers that are busy, and abandons the rest.

    Args:
        work: The function.
        jobs: Its arguments.
        workers: Local processes to use; None for one per core. With one, the caller's process works.
        scheduler: The address of a Dask scheduler, whose workers are then used instead.
    """
    import joblib

    calls = [partial(_on_one_thread, work, job) for job in jobs]
    count = min(workers or joblib.cpu_count(), len(jobs))
    if scheduler is not None and calls:
        return _on_cluster(calls, scheduler)
    return _on_processes(calls, count) if count > 1 else (call() for call in calls)


def _on_one_thread[Result](work: Callable[..., Result], job: tuple[Any, ...]) -> Result:
    """Run a job so that its arithmetic, and so its result, does not depend on the machine's cores."""
    from pyro_vt.core.runtime import one_thread

    with _ONE_AT_A_TIME, one_thread():
        return work(*job)


def _client(scheduler: str) -> Any:
    return import_extra("distributed", "dask").Client(scheduler, set_as_default=False)


def _on_cluster[Result](calls: Sequence[Callable[[], Result]], scheduler: str) -> Generator[Result]:
    distributed = import_extra("distributed", "dask")

    def load_and_call(pickled: bytes) -> Any:
        """Unpickle within the task. A worker that fails to unpickle a task itself quits, and Dask waits.

        Being local, this function travels as code, so the worker needs nothing of ours to receive it.
        """
        try:
            call = pickle.loads(pickled)
        except Exception as error:
            raise ImportError(
                f"A Dask worker cannot load the job ({type(error).__name__}: {error}). Every worker needs "
                "pyro-vt, Torch and your own modules, in the same versions as here."
            ) from error
        return call()

    with _client(scheduler) as client:
        futures = [
            client.submit(load_and_call, distributed.protocol.pickle.dumps(x), pure=False) for x in calls
        ]
        for future in distributed.as_completed(futures, loop=client.loop):
            result = future.result()
            future.release()  # Or Dask would compute it again, should the worker that holds it die.
            yield result


def _on_processes[Result](calls: Sequence[Callable[[], Result]], count: int) -> Generator[Result]:
    """Give each worker a pool of its own, because a death ends every job of a pool."""
    from joblib.externals import loky

    watched, lifeline = Pipe(duplex=False)
    start = partial(loky.ProcessPoolExecutor, 1, initializer=_serve, initargs=(watched,), env=_ONE_THREAD)
    pools = [start() for _ in range(count)]
    waiting, free = deque(range(len(calls))), list(range(count))
    running: dict[Future[Result], tuple[int, int]] = {}
    deaths: Counter[int] = Counter()
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.popleft(), free.pop()
                try:
                    running[pools[slot].submit(calls[job])] = job, slot
                except loky.BrokenProcessPool:
                    pools[slot] = start()
                    running[pools[slot].submit(calls[job])] = job, slot
            # Finished jobs are handed over before any other's error is raised.
            for future in sorted(
                wait(running, None, FIRST_COMPLETED).done, key=lambda x: bool(x.exception())
            ):
                job, slot = running.pop(future)
                free.append(slot)
                if not isinstance(
                    future.exception(), loky.process_executor.TerminatedWorkerError | SystemExit
                ):
                    yield future.result()
                    continue
                deaths[job] += 1
                waiting.appendleft(job)
                if deaths[job] == ATTEMPTS:
                    raise ChildProcessError(
                        f"{ATTEMPTS} workers died on the same job. If memory ran out, use fewer workers "
                        "or smaller chunks. If an environment crashes its process, try it with one worker."
                    ) from future.exception()
    finally:
        if running:
            lifeline.close()
            wait(running, GRACE)
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _serve(lifeline: Connection) -> None:
    """Leave Ctrl-C to the parent. Stop when it closes its end of the `lifeline`, as its death does too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        with suppress(EOFError):
            lifeline.recv()
        os.kill(os.getpid(), signal.SIGTERM)
        _ONE_AT_A_TIME.acquire(timeout=GRACE)  # A job that catches the signal may first save its work.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@dataclass
class Reporter:
    """Notes a job's steps, a few times a second, in a small file where the bar finds them."""

    path: Path | None
    _due: float = 0.0

    def __call__(self, steps: int) -> None:
        if self.path is not None and (now := time.monotonic()) >= self._due:
            self._due = now + INTERVAL
            self.note(steps)

    def note(self, steps: int) -> None:
        """Note `steps` at once."""
        if self.path is not None:
            with suppress(OSError):  # A worker on another machine has no such folder.
                self.path.write_text(str(steps))


@contextmanager
def counter(title: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Show a bar, and yield the function that tells it how much is done of how much."""
    with display.progress(title, None, shown=shown) as move:
        yield lambda done, total: move(completed=done, total=total)


@contextmanager
def progress_bar[Job](
    title: str, runs: Mapping[Job, int], steps: int, shown: bool
) -> Iterator[dict[Job, Reporter]]:
    """Yield a reporter for each job, given how many `runs` of `steps` steps each holds."""
    if not shown:
        yield {job: Reporter(None) for job in runs}
        return
    with TemporaryDirectory() as folder, counter(title) as count:
        sizes, finished = list(runs.values()), threading.Event()

        def watch() -> None:
            done: dict[int, int] = {}
            while not finished.wait(INTERVAL):
                done |= {int(p.name): int(text) for p in Path(folder).iterdir() if (text := p.read_text())}
                count(sum(sizes[job] * taken for job, taken in done.items()), steps * sum(sizes))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield {job: Reporter(Path(folder, str(index))) for index, job in enumerate(runs)}
        finally:
            finished.set()
            watcher.join()
