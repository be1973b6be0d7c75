"""Timing entrants in turn, each in a process of its own so that its peak memory is its own."""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

ROUNDS, SECONDS_PER_TURN = 5, 0.1

Work = Callable[[int], object]


class Entrant(NamedTuple):
    """Something to time.

    Attributes:
        build: Returns a function that repeats the work a given number of times. Building is not timed.
        runs: The times are divided by this.
        total: Repeat the work exactly this often and give the mean, where its cost changes on the way.
            By default each turn takes a tenth of a second, and the median is given.
    """

    build: Callable[[], Work]
    runs: int = 1
    total: int | None = None


class Figure(NamedTuple):
    """Processor seconds, and the process's peak memory in megabytes."""

    seconds: float
    megabytes: float


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _serve(entrant: Entrant, line: Connection, imported: float) -> None:
    unseen = imported - _peak()  # A fork does not count the libraries' pages until it touches them.
    work = entrant.build()
    line.send(None)
    while count := line.recv():
        start = time.process_time()
        answer = work(count)
        seconds = time.process_time() - start
        line.send((Figure(seconds / count / entrant.runs, _peak() + unseen), answer))


@contextmanager
def started(entrant: Entrant) -> Iterator[Callable[[int], tuple[Figure, Any]]]:
    """Build an entrant in a new process, and give a function that has it take a turn."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(entrant, theirs, _peak()))
    process.start()
    theirs.close()

    def turn(count: int) -> tuple[Figure, Any]:
        ours.send(count)
        return ours.recv()

    try:
        ours.recv()
        yield turn
    finally:
        process.kill()
        process.join()


def race(entrants: Mapping[str, Entrant]) -> dict[str, Figure]:
    """Let the entrants take turns, so that all meet the same load, and give each one's time per repeat."""
    with ExitStack() as stack:
        turns = {name: stack.enter_context(started(entrant)) for name, entrant in entrants.items()}
        counts = {}
        for name, (_, runs, total) in entrants.items():
            if total is None:
                turns[name](1)
                counts[name] = max(int(SECONDS_PER_TURN / (turns[name](1)[0].seconds * runs)), 1)
            else:
                counts[name] = total // ROUNDS
        rounds = [{name: turn(counts[name])[0] for name, turn in turns.items()} for _ in range(ROUNDS)]
    average = {name: statistics.mean if x.total else statistics.median for name, x in entrants.items()}
    return {
        name: Figure(average[name]([figures[name].seconds for figures in rounds]), last.megabytes)
        for name, last in rounds[-1].items()
    }


_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3)
"""


def command(*words: object) -> tuple[Figure, float]:
    """Run a program, and give its figure and its seconds on the clock.

    A small process starts it, because a program inherits the peak memory of its parent.
    """
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Figure(*map(float, done.stdout.split())), time.perf_counter() - start


def row(name: str, ours: Figure, rival: Figure | None = None) -> None:
    """Print one line of the table."""
    beside = ["", "", ""]
    if rival is not None:
        ratio = rival.seconds / ours.seconds
        beside = [_time(rival.seconds), f"{rival.megabytes:,.0f}", f"{ratio:.{2 if ratio < 3 else 1}f}x"]
    cells([name, _time(ours.seconds), f"{ours.megabytes:,.0f}", *beside])


def heading(text: str) -> None:
    """Print a line that says what the next ones hold."""
    cells([f"**{text}**", "", "", "", "", ""])


def cells(texts: Sequence[str]) -> None:
    """Print a line of a Markdown table."""
    print(f"| {texts[0]:64} | " + " | ".join(f"{text:>9}" for text in texts[1:]) + " |", flush=True)


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
