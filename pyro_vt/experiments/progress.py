"""Progress of chunks in any process, passed through small files and shown as one bar."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

INTERVAL = 0.25

Job = TypeVar("Job")


@dataclass
class Reporter:
    """Notes a chunk's steps, a few times a second, where the bar finds them."""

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
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (shown and console.is_terminal)) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def progress_bar(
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
