"""Stored files: nested dictionaries of arrays and JSON values, in one safetensors file."""

import json
import os
import uuid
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


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is wholly on disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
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

    header = {
        "format": f"pyro-vt {kind}",
        "version": str(FORMAT_VERSION),
        "state": json.dumps(state, default=set_aside),
    }
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, header))


def load_state(path: PathLike, kind: str) -> State:
    """Read what `save_state` wrote; tensors come back as NumPy arrays."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = file.metadata() or {}
            if (found := header.get("format")) != f"pyro-vt {kind}":
                raise ValueError(f"it holds {found or 'tensors from another program'}")
            require_version(int(header["version"]))
            return json.loads(
                header["state"], object_hook=lambda x: file.get_tensor(x[_ARRAY]) if _ARRAY in x else x
            )
    except (safetensors.SafetensorError, KeyError) as error:
        cause = f"it is truncated, damaged or in another format ({error})"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"Cannot read {path} as pyro-vt {kind}: {cause}.")


def require_version(version: int) -> None:
    """Raise if a file comes from a later release."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"its format version {version} is newer than this release's {FORMAT_VERSION}; upgrade pyro-vt"
        )
