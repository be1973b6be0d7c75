"""The members of an archive, within limits on their size."""

import base64
import io
import json
import pickle
import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_vt.core.spaces import Array

LARGEST_MEMBER = 512 * 2**20
"""Bytes that one member may hold once expanded."""

LARGEST_EXPANSION, ALWAYS_ALLOWED = 100, 16 * 2**20
"""Beyond `ALWAYS_ALLOWED` bytes, a member may be at most this many times its compressed size."""

DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    KeyError,
    TypeError,
    AttributeError,
    IndexError,
)
"""What reading a damaged or foreign archive can raise, besides `ValueError`."""


class Archive:
    """A file from ``model.save``.

    Attributes:
        data: The model's attributes. A value that is not JSON appears as a dictionary of its own
            attributes as text, beside a pickle that is never loaded.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data: dict[str, Any] = json.loads(self._read("data"))

    def tensors(self, name: str) -> Any:
        """Read a member that `torch.save` wrote, with Torch's loader that admits only tensors and numbers."""
        content = io.BytesIO(self._read(name))
        with zipfile.ZipFile(content) as inner:
            _require_small(name, inner.infolist())
        content.seek(0)
        try:
            return torch.load(content, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(f"its {name} holds objects other than tensors, which are never loaded") from None

    def floats(self, name: str, rows: int, columns: int) -> Array | None:
        """Lift the numbers of a pickled attribute out of its bytes; None unless they are so many floats.

        The attribute is an array with `rows` rows, or a dictionary of them, which are put side by side.
        """
        try:
            operations = list(pickletools.genops(base64.b64decode(self.data[name][":serialized:"])))
        except (KeyError, TypeError, ValueError):
            return None
        arguments = [argument for _, argument, _ in operations]
        buffers = [x for x in arguments if isinstance(x, bytes | bytearray) and len(x) > 1]
        types = {x for x in arguments if x in ("f4", "f8", "i1", "u1", "i4", "i8")}
        if types not in ({"f4"}, {"f8"}):
            return None
        dtype = np.dtype(types.pop())
        if sum(map(len, buffers)) != rows * columns * dtype.itemsize:
            return None
        return np.hstack([np.frombuffer(buffer, dtype).reshape(rows, -1) for buffer in buffers])

    def _read(self, name: str) -> bytes:
        with zipfile.ZipFile(self.path) as archive:
            if name not in archive.namelist():
                raise ValueError(f"it has no member {name!r}, so Stable-Baselines3 did not write it")
            member = archive.getinfo(name)
            _require_small(name, [member])
            with archive.open(member) as file:
                return file.read(member.file_size)  # Without a count, a false header could expand further.


def _require_small(name: str, members: list[zipfile.ZipInfo]) -> None:
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError(f"its {name} is compressed by a method other than deflate")
    expanded, stored = sum(x.file_size for x in members), sum(x.compress_size for x in members)
    limit = min(max(ALWAYS_ALLOWED, LARGEST_EXPANSION * stored), LARGEST_MEMBER)
    if expanded > limit:
        raise ValueError(
            f"its {name} would expand from {stored:,} to {expanded:,} bytes, past the limit of {limit:,}"
        )
