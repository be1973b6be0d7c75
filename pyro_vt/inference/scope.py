"""Keeping an agent's Pyro state apart from everyone else's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
from pyro.params.param_store import ParamStoreDict

_HANDLERS = threading.RLock()  # Pyro's stack of effect handlers is shared by all threads.


class Scope:
    """A private parameter store, entered with Pyro's validation off."""

    def __init__(self) -> None:
        self._store = ParamStoreDict()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        # The store's own `scope` strips parameters of the links by which a running SVI.step finds them.
        with _HANDLERS, pyro.validation_enabled(False):
            shared = pyro.get_param_store()
            outer, shared.__dict__ = vars(shared), vars(self._store)
            try:
                yield
            finally:
                shared.__dict__ = outer
