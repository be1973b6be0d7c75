"""Stored files: nested dictionaries of arrays and JSON values, in one safetensors file."""

import errno
import glob
import json
import os
import re
import threading
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from pyro_vt.core.migration import FORMAT_VERSION as FORMAT_VERSION
from pyro_vt.core.migration import State as State
from pyro_vt.core.migration import upgraded
from pyro_vt.core.settings import whole
from pyro_vt.core.spaces import Array

PathLike = str | os.PathLike[str]

SECONDS_BETWEEN = 30.0
"""How often a checkpoint is written, unless a number of steps is given."""

INCONSISTENT = (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, AssertionError)
"""What using a file's contents raises, besides `ValueError`, where they are not what they should be."""

_ARRAY = "$array"
_READERS: dict[str | None, str] = {
    "pyro-vt sources": ", which Sources.load reads",
    "pyro-vt agent": ", which Agent.load reads. Sources.from_agents makes a source of it",
    "pyro-vt hierarchical agent": ", which HierarchicalAgent.load reads",
}
_REPLACING = threading.Lock()


class WouldLoseError(FileExistsError, ValueError):
    """A file was not replaced, since something in it would have been lost."""


@contextmanager
def atomic(path: PathLike, last_check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is wholly on disk and `last_check` passes."""
    path = Path(path).resolve()  # A link keeps pointing at the file.
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        temporary.touch()
        mode = (path if path.is_file() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        with _REPLACING:
            last_check()
            temporary.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(
            error.errno, f"Cannot write {path}, which is left as it was: {error.strerror}"
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def save_state(
    path: PathLike, kind: str, state: Mapping[str, Any], objection: Callable[[], str | None] | None = None
) -> None:
    """Write `state` atomically, without copying its arrays.

    Args:
        path: The file.
        kind: What it holds, such as ``"agent"``.
        state: Its leaves are JSON values, NumPy arrays or Torch tensors.
        objection: Says what would be lost with the file of this kind that is at `path`, if anything.
            Where this is given, a file of any other kind is never replaced either.
    """

    def require_replaceable() -> None:
        if objection is None or not Path(path).is_file() or not Path(path).stat().st_size:
            return
        found = kind_of(path)
        if loss := objection() if found == kind else f"holds {f'pyro-vt {found}' if found else 'other data'}":
            raise WouldLoseError(
                f"{path} {loss}, so it is left as it was. Choose another file, or pass overwrite=True."
            )

    text, arrays = _split(state)
    header = {"format": f"pyro-vt {kind}", "version": str(FORMAT_VERSION), "crc32": _checksum(text, arrays)}
    with atomic(path, require_replaceable) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, header | {"state": text})
        except safetensors.SafetensorError as error:
            number = int(match[1]) if (match := re.search(r"os error (\d+)", str(error))) else errno.EIO
            raise OSError(number, os.strerror(number) if match else str(error)) from error


def _split(state: Any, *, sort_keys: bool = False) -> tuple[str, dict[str, Array]]:
    """Separate JSON text from the arrays that it refers to."""
    arrays: dict[str, Array] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if hasattr(value, "detach"):
            value = value.detach().cpu().numpy()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"Cannot store {value!r}: only arrays and JSON values are stored, never code.")
        key = str(len(arrays))
        arrays[key] = np.asarray(value, order="C")
        return {_ARRAY: key}

    return json.dumps(state, default=set_aside, sort_keys=sort_keys), arrays


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    """Return the CRC-32 of `text` and then of the arrays' bytes, in the order of their names."""
    crc = zlib.crc32(text.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def digest(state: Any) -> str:
    """Give a checksum of anything that can be stored. It is the same before saving and after loading."""
    return _checksum(*_split(state, sort_keys=True))


def copied(state: Any) -> State:
    """Return what saving and loading a state would give."""
    text, arrays = _split(state)
    return json.loads(text, object_hook=lambda x: arrays[x[_ARRAY]].copy() if _ARRAY in x else x)


def kind_of(path: PathLike) -> str | None:
    """Say what a file of ours holds, such as ``"agent"``; None for any other file."""
    try:
        with safetensors.safe_open(os.fspath(path), "numpy", backend="pread") as file:
            found = (file.metadata() or {}).get("format", "")
    except safetensors.SafetensorError, OSError:
        return None
    return found.removeprefix("pyro-vt ") if found.startswith("pyro-vt ") else None


def load_state(path: PathLike, kind: str, only: Sequence[str] | None = None) -> State:
    """Read what `save_state` wrote, in the present format. Tensors come back as NumPy arrays.

    Args:
        path: The file.
        kind: What it must hold.
        only: The keys that are needed. The rest of the file may then go unread and unchecked.
    """
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the {kind} file itself.")
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    with reading(path, kind), safetensors.safe_open(os.fspath(path), "numpy", backend="pread") as file:
        header = file.metadata() or {}
        if (found := header.get("format")) != f"pyro-vt {kind}":
            raise ValueError(f"it holds {found or 'tensors from another program'}{_READERS.get(found, '')}")
        require_version(version := int(header["version"]))
        text = header["state"]
        if only is not None and version == FORMAT_VERSION:
            text = json.dumps({key: x for key, x in json.loads(text).items() if key in only})
            read = file.get_tensor
        else:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header["crc32"] != _checksum(text, arrays):
                raise ValueError("it is damaged (its checksum does not match)")
            read = arrays.__getitem__
        state = json.loads(text, object_hook=lambda x: read(x[_ARRAY]) if _ARRAY in x else x)
        return upgraded(dict(state), kind, version)


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Turn whatever a file's contents make go wrong into a `ValueError` that names the file."""
    try:
        yield
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        cause = f"it is truncated, damaged or in another format ({error})"
        if zipfile.is_zipfile(path):
            cause = "it is in another format, a zip archive. Sources.from_sb3 reads Stable-Baselines3's"
        raise _unreadable(path, kind, cause) from None
    except ValueError as error:
        raise _unreadable(path, kind, str(error)) from None
    except INCONSISTENT as error:
        raise _unreadable(path, kind, f"its contents are inconsistent ({error!r:.200})") from error


def _unreadable(path: PathLike, kind: str, cause: str) -> ValueError:
    return ValueError(f"Cannot read {path} as pyro-vt {kind}: {cause.removesuffix('.')}.")


def require_version(version: int) -> None:
    """Raise if a file comes from a later release."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"its format version {version} is newer than this release's {FORMAT_VERSION}; upgrade pyro-vt"
        )


def files_named(path: Path, suffix: str = ".zip") -> list[Path]:
    """List a folder's files with this suffix, a file itself, or a pattern's matches, alphabetically."""
    if path.is_dir():
        return sorted(path.glob(f"*{suffix}"))
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))


class Checkpoint:
    """A file to keep up to date, and how often.

    Args:
        path: The file.
        every: Steps between writes. By default they are `SECONDS_BETWEEN` apart.
    """

    def __init__(self, path: PathLike, every: int | None) -> None:
        self.path = Path(path)
        self.every = None if every is None else whole(every, "checkpoint_every")
        self._written = time.monotonic()

    def due(self, step: int) -> bool:
        """Say whether to write after this step, and if so start the next wait."""
        if self.every is not None:
            return step % self.every == 0
        if late := time.monotonic() - self._written >= SECONDS_BETWEEN:
            self._written = time.monotonic()
        return late
