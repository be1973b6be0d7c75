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

import torch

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

    def buffers(self, name: str) -> list[bytes]:
        """Lift the bytes of its arrays out of a pickled attribute, without loading it."""
        try:
            operations = list(pickletools.genops(base64.b64decode(self.data[name][":serialized:"])))
        except (KeyError, TypeError, ValueError):
            return []
        # Before protocol 5, NumPy puts the placeholder b"b" in front of its arrays.
        return [bytes(x) for _, x, _ in operations if isinstance(x, bytes | bytearray) and x != b"b"]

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
