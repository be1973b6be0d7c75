"""Keeping an agent's Pyro state apart from everyone else's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro

_HANDLERS = threading.RLock()  # Pyro's stack of effect handlers is shared by all threads.


class Scope:
    """A private parameter store, entered with Pyro's validation off."""

    def __init__(self) -> None:
        self._parameters: dict[str, dict[str, object]] = {"params": {}, "constraints": {}}

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with _HANDLERS, pyro.get_param_store().scope(self._parameters), pyro.validation_enabled(False):
            yield
