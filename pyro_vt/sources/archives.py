"""The files that Stable-Baselines3 writes, read as data. Nothing that they name is imported or called."""

import base64
import io
import json
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor

from pyro_vt.core.spaces import Array

LARGEST_MEMBER = 512 * 2**20
"""Bytes that one member may hold once expanded."""

LARGEST_EXPANSION, ALWAYS_ALLOWED = 100, 16 * 2**20
"""Beyond `ALWAYS_ALLOWED` bytes, a member may be at most this many times its compressed size."""

MOST_INPUTS = 10_000_000

INCONSISTENT = (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, AssertionError)
"""What using a file's contents raises, besides `ValueError`, where they are not what they should be."""

_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, MemoryError, *INCONSISTENT)


class Pickled:
    """Stands in for any class or function that a pickle names, and only keeps what it is given.

    An object's attributes become its own. One that stands for a NumPy array or number converts to that.
    """

    __slots__ = ("__dict__", "_arguments", "_state")
    _arguments: tuple[Any, ...]
    _state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Pickled":
        self = super().__new__(cls)
        self._arguments, self._state = arguments, None
        return self

    def __setstate__(self, state: Any) -> None:
        self._state = state
        if isinstance(state, dict):  # NumPy would follow a raw pointer in an __array_interface__.
            vars(self).update({key: x for key, x in state.items() if not key.startswith("__")})

    def __call__(self, *arguments: Any) -> "Pickled":
        return Pickled(*arguments)

    __setitem__ = extend = __call__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        shape: Any
        order: Any
        match type(self).__name__, self._arguments, self._state:
            case "scalar", (kind, content), _:
                shape, order = (), "C"
            case "_frombuffer", (content, kind, shape, order), _:
                pass
            case "_reconstruct", _, (_, shape, kind, by_columns, content):
                order = "F" if by_columns else "C"
            case name, _, _:
                raise ValueError(f"it has a {name} where numbers belong")
        return np.frombuffer(content, _dtype(kind)).reshape(shape, order=order)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return dict if name == "OrderedDict" else type(name, (Pickled,), {"__module__": module})


def unpickled(content: bytes) -> Any:
    """Read a pickle, with a `Pickled` in place of everything but plain data."""
    try:
        return _DataUnpickler(io.BytesIO(content)).load()
    except (pickle.UnpicklingError, ValueError, *_DAMAGE) as error:
        raise ValueError(f"its pickle is truncated or damaged ({error})") from None


def _dtype(kind: Pickled | str) -> np.dtype[Any]:
    dtype = np.dtype(kind if isinstance(kind, str) else f"{kind._state[1]}{kind._arguments[0]}")
    if dtype.kind not in "biuf":
        raise ValueError(f"it has an array of {dtype} where numbers belong")
    return dtype


class Archive:
    """A file from ``model.save``.

    Attributes:
        data: The model's attributes. One that is not JSON is a dictionary of its own attributes as text,
            with its pickle under ``:serialized:``.
        members: The names of the files inside.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                cut = file.read(2) == b"PK"
            raise ValueError("it is truncated" if cut else "it is not a zip archive, as model.save writes")
        self.members: list[str] = []
        content = self._read("data")
        if "parameter_list" in self.members:
            raise ValueError("it comes from Stable Baselines 2, on TensorFlow, whose networks are not read")
        try:
            self.data: dict[str, Any] = json.loads(content)
        except ValueError as error:
            raise ValueError(f"its member 'data' is not JSON ({error})") from None

    def attribute(self, name: str) -> Any:
        """Return one of the model's attributes, or None."""
        value = self.data.get(name)
        if isinstance(value, dict) and ":serialized:" in value:
            return unpickled(base64.b64decode(value[":serialized:"]))
        return value

    def space(self, name: str) -> gym.Space[Any]:
        """Rebuild ``observation_space`` or ``action_space``."""
        # The text is all there is of a class that was pickled with its code. The pickle's numbers are exact.
        attributes = self.data[name]
        with suppress(ValueError):
            attributes = attributes | vars(self.attribute(name))
        return _space(attributes, attributes[":type:"])

    def weights(self) -> dict[str, Tensor]:
        """Read the policy's arrays, with Torch's loader that admits only tensors and numbers."""
        content = self._read("policy.pth")
        try:
            if content.startswith(b"PK"):  # Before Torch 1.6 it was not a zip archive, nor compressed.
                _require_small("policy.pth", zipfile.ZipFile(io.BytesIO(content)).infolist())
            weights = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
        except pickle.UnpicklingError:
            raise ValueError(
                "its policy.pth holds objects other than tensors, which are never loaded"
            ) from None
        except _DAMAGE as error:
            raise ValueError(f"its policy.pth is truncated or damaged ({error})") from None
        if 4 * sum(x.numel() for x in weights.values()) > 2 * LARGEST_MEMBER:
            raise ValueError(f"its weights would take more than {2 * LARGEST_MEMBER:,} bytes")
        return weights

    def _read(self, name: str) -> bytes:
        try:
            with zipfile.ZipFile(self.path) as archive:
                self.members = archive.namelist()
                if name not in self.members:
                    raise ValueError(
                        f"it has no member {name!r}, as model.save writes, but {self.members[:4]}"
                    )
                member = archive.getinfo(name)
                _require_small(name, [member])
                if member.flag_bits & 1:
                    raise ValueError("it is encrypted")
                with archive.open(member) as file:
                    return file.read(
                        member.file_size
                    )  # Without a count, a false header could expand further.
        except (OSError, *_DAMAGE) as error:
            raise ValueError(f"it is damaged ({error})") from None


def _require_small(name: str, members: list[zipfile.ZipInfo]) -> None:
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError(f"its {name} is compressed by a method other than deflate")
    expanded, stored = sum(x.file_size for x in members), sum(x.compress_size for x in members)
    limit = min(max(ALWAYS_ALLOWED, LARGEST_EXPANSION * stored), LARGEST_MEMBER)
    if expanded > limit:
        raise ValueError(
            f"its {name} would expand from {stored:,} to {expanded:,} bytes, past the limit of {limit:,}"
        )


def _space(attributes: Mapping[str, Any], kind: str) -> gym.Space[Any]:
    """Build the space that has these attributes, in any release of Gym or Gymnasium."""

    def numbers(name: str, dtype: Any = int) -> Array:
        value = attributes.get(name, 0)
        return np.array(re.findall(r"[^\s\[\](),]+", value) if isinstance(value, str) else value).astype(
            dtype
        )

    if isinstance(parts := attributes.get("spaces"), dict):
        return gs.Dict([(key, _space(vars(x), type(x).__name__)) for key, x in parts.items()])
    shape = (
        tuple(numbers("_shape" if "_shape" in attributes else "shape").flat) if "low" in attributes else ()
    )
    if (
        max(math.prod(map(int, shape)), numbers("nvec").sum(), math.prod(numbers("n").ravel().tolist()))
        > MOST_INPUTS
    ):
        raise ValueError(f"one of its spaces has more than {MOST_INPUTS:,} entries")
    if "low" in attributes:
        dtype = _dtype(attributes["dtype"])
        return gs.Box(
            numbers("low", dtype).reshape(shape), numbers("high", dtype).reshape(shape), shape, dtype
        )
    if "nvec" in attributes:
        return gs.MultiDiscrete(numbers("nvec"), start=numbers("start") + 0 * numbers("nvec"))
    if "MultiBinary" in kind:
        return gs.MultiBinary(numbers("n").ravel().tolist())
    if "n" in attributes:
        return gs.Discrete(numbers("n").item(), start=numbers("start").item())
    raise ValueError(f"it has a space of the unknown kind {kind}")
