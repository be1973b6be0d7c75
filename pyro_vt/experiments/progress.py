"""Progress of chunks in any process, passed through small files and shown as one bar."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.progress import Progress

INTERVAL = 0.25


@dataclass
class Reporter:
    """Notes a chunk's steps, a few times a second, where the bar finds them."""

    path: Path | None
    _due: float = 0.0

    def __call__(self, steps: int) -> None:
        if self.path is not None and (now := time.monotonic()) >= self._due:
            self._due = now + INTERVAL
            with suppress(OSError):  # A worker on another machine has no such folder.
                self.path.write_text(str(steps))


@contextmanager
def progress_bar(
    title: str, runs: Mapping[int, int], steps: int, shown: bool
) -> Iterator[dict[int, Reporter]]:
    """Yield a reporter for each job, given how many `runs` of `steps` steps each holds."""
    if not shown:
        yield {job: Reporter(None) for job in runs}
        return
    with TemporaryDirectory() as folder, Progress(console=Console(stderr=True), transient=True) as bar:
        task, finished = bar.add_task(title, total=steps * sum(runs.values())), threading.Event()

        def watch() -> None:
            done: dict[int, int] = {}
            while not finished.wait(INTERVAL):
                done |= {int(p.name): int(text) for p in Path(folder).iterdir() if (text := p.read_text())}
                bar.update(task, completed=sum(runs[job] * count for job, count in done.items()))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield {job: Reporter(Path(folder, str(job))) for job in runs}
        finally:
            finished.set()
            watcher.join()
