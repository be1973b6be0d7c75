"""Making Ctrl-C, and calls from other threads, wait until an agent's state is whole."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Held:
    """Inside this context a signal waits for `deliver` or the exit. A second one does not wait.

    Args:
        termination: Hold SIGTERM too, and turn its default effect into `SystemExit`, so that
            ``finally`` blocks run.
    """

    def __init__(self, *, termination: bool = False) -> None:
        self._signals = (signal.SIGINT, signal.SIGTERM) if termination else (signal.SIGINT,)
        self._handlers: dict[int, Any] = {}
        self._waiting: tuple[int, FrameType | None] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other runs handlers.
            for number in self._signals:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._arrive)
        return self

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        impatient, self._waiting = self._waiting is not None, (number, frame)
        if impatient:
            self.deliver()

    def deliver(self) -> None:
        """Give a waiting signal to the handler that it was meant for."""
        if self._waiting is not None:
            (number, frame), self._waiting = self._waiting, None
            if not callable(self._handlers[number]):
                raise SystemExit(128 + number)
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._arrive:  # An environment may have set its own.
                signal.signal(number, handler)
        self.deliver()


class Turns:
    """A re-entrant lock whose holder can let waiting threads through. A plain one would starve them."""

    def __init__(self) -> None:
        self._lock, self._queue = threading.RLock(), threading.Lock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            self._wait()

    def _wait(self) -> None:
        with self._queue:
            self._lock.acquire()

    def give_way(self) -> None:
        """Let a waiting thread take its turn, if there is one. The lock must be held exactly once."""
        if self._queue.locked():
            self._lock.release()
            self._wait()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
