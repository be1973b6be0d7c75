"""Stored files: nested dictionaries of arrays and JSON values, in one safetensors file."""

import glob
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from pyro_vt.core.spaces import Array

FORMAT_VERSION = 1
State = dict[str, Any]
PathLike = str | os.PathLike[str]

_ARRAY = "$array"
_READERS: dict[str | None, str] = {
    "pyro-vt sources": ", which Sources.load reads",
    "pyro-vt agent": ", which Agent.load reads. Sources.from_agents makes a source of it",
    "pyro-vt hierarchical agent": ", which HierarchicalAgent.load reads",
}


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is wholly on disk."""
    path = Path(path).resolve()  # A link keeps pointing at the file.
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(
            error.errno, f"Cannot write {path}, which is left as it was: {error.strerror}"
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def save_state(path: PathLike, kind: str, state: Mapping[str, Any]) -> None:
    """Write `state` atomically. Its leaves are JSON values, NumPy arrays or Torch tensors."""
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

    text = json.dumps(state, default=set_aside)
    header = {"format": f"pyro-vt {kind}", "version": str(FORMAT_VERSION), "crc32": checksum(text, arrays)}
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, header | {"state": text}))


def files_named(path: Path) -> list[Path]:
    """List a folder's ``.zip`` archives, a file itself, or a pattern's matches, in alphabetical order."""
    if path.is_dir():
        return sorted(path.glob("*.zip"))
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))


def checksum(text: str, arrays: Mapping[str, Array]) -> str:
    """Return the CRC-32 of `text` and then of the arrays' bytes, in the order of their names."""
    crc = zlib.crc32(text.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def load_state(path: PathLike, kind: str) -> State:
    """Read what `save_state` wrote; tensors come back as NumPy arrays."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the {kind} file itself.")
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    with reading(path, kind), safetensors.safe_open(os.fspath(path), "numpy") as file:
        header = file.metadata() or {}
        if (found := header.get("format")) != f"pyro-vt {kind}":
            raise ValueError(f"it holds {found or 'tensors from another program'}{_READERS.get(found, '')}")
        require_version(int(header["version"]))
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["crc32"] != checksum(header["state"], arrays):
            raise ValueError("it is damaged (its checksum does not match)")
        return dict(
            json.loads(header["state"], object_hook=lambda x: arrays[x[_ARRAY]] if _ARRAY in x else x)
        )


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
    except (LookupError, TypeError, AttributeError, RuntimeError, AssertionError, ArithmeticError) as error:
        raise _unreadable(path, kind, f"its contents are inconsistent ({error!r:.200})") from error


def _unreadable(path: PathLike, kind: str, cause: str) -> ValueError:
    return ValueError(f"Cannot read {path} as pyro-vt {kind}: {cause.removesuffix('.')}.")


def require_version(version: int) -> None:
    """Raise if a file comes from a later release."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"its format version {version} is newer than this release's {FORMAT_VERSION}; upgrade pyro-vt"
        )
