"""Torch and Pyro as learners need them: a device, random streams, and no process-wide surprises."""

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro.params.param_store import ParamStoreDict
from pyro.poutine.runtime import _PYRO_STACK

from pyro_vt.core.learner import BatchLearner, Setup
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings
from pyro_vt.core.spaces import Array

WORTH_THREADS = 50_000
"""Networks with fewer weights run on one thread. Waking others costs more than their small operations."""

_PROCESS = threading.RLock()  # Pyro's handlers and Torch's default type are shared by all threads.


def require_device(device: str) -> None:
    """Refuse a device that Torch does not know, or that this machine or build of Torch lacks."""
    try:
        torch.device(device)
    except RuntimeError, TypeError:
        raise ValueError(f'Unknown device {device!r}. Use "cpu", or "cuda" for a GPU.') from None
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"The device {device!r} cannot be used: {str(error).strip():.200}. "
            'Use device="cpu", or install a build of Torch that suits this machine\'s GPU.'
        ) from None


def to_device(array: Array, device: str) -> torch.Tensor:
    """Make a tensor of an array. On the CPU this is several times quicker than `torch.as_tensor`."""
    return torch.from_numpy(array) if device == "cpu" else torch.as_tensor(array, device=device)


class TorchStreams:
    """One Torch generator per run."""

    def __init__(self, seeds: Sequence[Seed], purpose: str, device: str = "cpu") -> None:
        self.generators = [torch.Generator(device).manual_seed(seed.integer(purpose)) for seed in seeds]

    def state_dict(self) -> dict[str, Any]:
        """Return the generators' positions."""
        return {"positions": np.stack([generator.get_state().numpy() for generator in self.generators])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Move the generators to saved positions."""
        for generator, position in zip(self.generators, state["positions"], strict=True):
            if len(position) == len(generator.get_state()):
                generator.set_state(torch.tensor(position))
            else:  # Another kind of device has another generator, so the position can only seed it.
                generator.manual_seed(zlib.crc32(position.tobytes()))


@contextmanager
def _changed(get: Callable[[], Any], put: Callable[[Any], None], value: Any) -> Iterator[None]:
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def one_thread() -> AbstractContextManager[None]:
    """Run Torch's operations on the calling thread, and put its setting back afterward."""
    return _changed(torch.get_num_threads, torch.set_num_threads, 1)


def torch_defaults(*, threaded: bool = True) -> AbstractContextManager[None]:
    """Suspend the caller's settings of Torch, and any of their Pyro handlers, which would change results."""
    return _Defaults(threaded)


class _Defaults:
    """Every step enters this twice. A generator and an `ExitStack` would cost a small network a tenth."""

    def __init__(self, threaded: bool) -> None:
        self._threaded, self._threads = threaded, 1
        self._entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        _PROCESS.acquire()
        try:
            self._threads = 1 if self._threaded else torch.get_num_threads()
            if self._threads > 1:
                torch.set_num_threads(1)
            for override in _overrides():
                override.__enter__()
                self._entered.append(override)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            while self._entered:
                self._entered.pop().__exit__(None, None, None)
            if self._threads > 1:
                torch.set_num_threads(self._threads)
        finally:
            _PROCESS.release()


def _overrides() -> Iterator[AbstractContextManager[Any]]:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        yield torch.inference_mode(False)  # Which enables gradients too.
    if torch.get_default_dtype() != torch.float32:
        yield _changed(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
    if torch._C._len_torch_function_stack() and torch.get_default_device().type != "cpu":
        yield torch.device("cpu")
    if torch._C._is_any_autocast_enabled():
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            yield torch.autocast(kind, enabled=False)
    if torch.is_anomaly_enabled():
        yield torch.autograd.set_detect_anomaly(False)
    if _PYRO_STACK:
        yield pyro.poutine.block()
    if pyro.nn.module._MODULE_LOCAL_PARAMS:
        yield pyro.settings.context(module_local_params=False)


class TorchLearner(BatchLearner):
    """Base of the learners that use Torch. They are built and called under `torch_defaults`.

    Attributes:
        network_size: The number of weights of the largest network that a step evaluates.
    """

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        require_device(setup.device)
        sizes = [x.q.size for sources in setup.sources for source in sources or () for x in source.networks]
        self.network_size: int = max(sizes, default=0)

    @classmethod
    def build(cls, setup: Setup, settings: Settings) -> BatchLearner:
        with torch_defaults():
            return super().build(setup, settings)

    def context(self) -> AbstractContextManager[None]:
        return torch_defaults(threaded=self.network_size >= WORTH_THREADS)


class Scope:
    """A private Pyro parameter store, entered with validation off."""

    def __init__(self) -> None:
        self._store = ParamStoreDict()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        # The store's own `scope` strips parameters of the links by which a running SVI.step finds them.
        with _PROCESS, pyro.validation_enabled(False):
            shared = pyro.get_param_store()
            outer, shared.__dict__ = vars(shared), vars(self._store)
            try:
                yield
            finally:
                shared.__dict__ = outer
