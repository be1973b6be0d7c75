"""The files that Stable-Baselines3 writes: a model's archive, and the ``VecNormalize`` statistics beside it.

Both are read as data. Nothing that their pickles name is imported or called.
"""

import base64
import io
import json
import math
import os
import pickle
import re
import struct
import warnings
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor

from pyro_vt.core.spaces import Array, parts_of
from pyro_vt.core.storage import INCONSISTENT

LARGEST_MEMBER = 512 * 2**20
"""Bytes that one member may hold once expanded."""

LARGEST_EXPANSION, ALWAYS_ALLOWED = 100, 16 * 2**20
"""Beyond `ALWAYS_ALLOWED` bytes, a member may be at most this many times its compressed size."""

MOST_INPUTS = 10_000_000

ONE_STEP = 0.25
"""The largest change in an observation that is put down to a single step."""

DRIFT = 3.0
"""The most standard deviations by which later statistics of the same training may move an observation."""

_FILLER = r"(?<![a-z])(?:(?:vec)?norm(?:ali[sz](?:e|ed|er|ation))?|vec|env|stats|statistics|model)(?![a-z])"
_CHECKPOINT = r"best_model|.*_\d+_steps"
_REMEDY = (
    "Give Sources.from_sb3 the VecNormalize that it was trained with, or that one's file, as normalisation=; "
    "or False if there was none. Save that set to use it from a command"
)
_STORED = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "LongStorage": "<i8"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, MemoryError, *INCONSISTENT)


class Pickled:
    """Stands in for any class or function that a pickle names, and only keeps what it is given.

    An object's attributes become its own. One that stands for a NumPy array or number converts to that.
    """

    __slots__ = ("__dict__", "_arguments", "_state")
    _arguments: tuple[Any, ...]
    _state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> Pickled:
        self = super().__new__(cls)
        self._arguments, self._state = arguments, None
        return self

    def __setstate__(self, state: Any) -> None:
        self._state = state
        if isinstance(state, dict):  # NumPy would follow a raw pointer in an __array_interface__.
            vars(self).update({key: x for key, x in state.items() if not key.startswith("__")})

    def __call__(self, *arguments: Any) -> Pickled:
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
        return OrderedDict if name == "OrderedDict" else type(name, (Pickled,), {"__module__": module})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def unpickled(content: bytes) -> Any:
    """Read a pickle, with a `Pickled` in place of everything but plain data."""
    try:
        return _DataUnpickler(io.BytesIO(content)).load()
    except (pickle.UnpicklingError, ValueError, *_DAMAGE) as error:
        raise ValueError(f"its pickle is truncated or damaged ({error})") from None


def _tensors_before_zip(content: bytes) -> dict[str, Tensor]:
    """Read what Torch saved before 1.6, which it now loads only by running the pickles.

    That is three pickles of header, the dictionary, a list of its storages, and each one's length and bytes.
    """
    stream, kinds, views, storages = io.BytesIO(content), {}, {}, {}
    try:
        *_, described, order = (_DataUnpickler(stream).load() for _ in range(5))
    except pickle.UnpicklingError as error:
        raise EOFError(error) from None
    for name, tensor in dict(described).items():
        if type(tensor).__name__ != "_rebuild_tensor_v2":
            raise pickle.UnpicklingError
        (_, kind, key, *_), *view = tensor._arguments[:4]
        kinds[key], views[name] = np.dtype(_STORED[kind.__name__]), (key, *view)
    for key in order:
        (count,) = struct.unpack("<Q", stream.read(8))
        if (length := count * kinds[key].itemsize) > len(content) - stream.tell():
            raise EOFError("a tensor is cut short")
        storages[key] = torch.tensor(np.frombuffer(stream.read(length), kinds[key]))
    return {name: storages[key].as_strided(size, step, at) for name, (key, at, size, step) in views.items()}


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
        """Read the policy's arrays, admitting only tensors and numbers."""
        content = self._read("policy.pth")
        try:
            if content.startswith(b"PK"):
                _require_small("policy.pth", zipfile.ZipFile(io.BytesIO(content)).infolist())
                weights = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
            else:
                weights = _tensors_before_zip(content)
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


@dataclass(frozen=True)
class Statistics:
    """What a ``VecNormalize`` did. The default is nothing.

    Attributes:
        mean: Of the observations, by key for a Dict.
        var: Their variance, likewise.
        clip: The bound on a normalised observation.
        epsilon: Added to every variance.
        return_var: The variance of the discounted return, if rewards were divided by its root.
        stacked: Whether frames were stacked after normalising, so that these serve each frame.
    """

    mean: Any = None
    var: Any = None
    clip: float = 10.0
    epsilon: float = 1e-8
    return_var: float | None = None
    stacked: bool = False

    @classmethod
    def of(cls, given: Any) -> Statistics:
        """Read a ``VecNormalize``, its file, or a mapping of its numbers."""
        if isinstance(given, str | os.PathLike):
            return cls._of_file(Path(given).expanduser())
        if isinstance(given, Mapping):
            if unknown := given.keys() - {"mean", "var", "clip", "epsilon", "return_var"}:
                raise ValueError(
                    f"normalisation takes mean, var, clip, epsilon and return_var, not {min(unknown)!r}. "
                    "Where archives differ, give a list with an entry for each"
                )
            return cls(**given)
        if not hasattr(given, "norm_obs"):
            raise ValueError(
                "normalisation must be a VecNormalize, its file, a mapping with mean and var, or False, "
                f"got a {type(given).__name__}"
            )
        mean = var = None
        if given.norm_obs and isinstance(moments := given.obs_rms, Mapping):
            mean, var = (
                {key: x.mean for key, x in moments.items()},
                {key: x.var for key, x in moments.items()},
            )
        elif given.norm_obs:
            mean, var = moments.mean, moments.var
        return_var = np.asarray(given.ret_rms.var).item() if given.norm_reward else None
        return cls(mean, var, np.asarray(given.clip_obs).item(), np.asarray(given.epsilon).item(), return_var)

    @classmethod
    def _of_file(cls, path: Path) -> Statistics:
        if path.stat().st_size > LARGEST_MEMBER:
            raise ValueError(f"the statistics {path} are past the limit of {LARGEST_MEMBER:,} bytes")
        try:
            if isinstance(content := unpickled(path.read_bytes()), str):
                raise ValueError("it holds text")
            return cls.of(content)
        except (ValueError, *INCONSISTENT) as error:
            raise ValueError(f"the statistics {path} cannot be read: {error}. {_REMEDY}") from None

    @property
    def reward_scale(self) -> float:
        """What turns the model's values into the units of raw rewards."""
        return 1.0 if self.return_var is None else float(np.sqrt(self.return_var + self.epsilon))

    def affine(self, space: gym.Space[Any], key: str | None) -> Array | None:
        """Give the centre, scale and bound ``(3, entries)`` of a Dict's part, or of another whole space."""
        part = members(space)[key]
        if (self.mean is None and self.var is None) or (key is not None and not isinstance(part, gs.Box)):
            return None
        if isinstance(self.mean, Mapping) and isinstance(self.var, Mapping):
            if unknown := (self.mean.keys() | self.var.keys()) - members(space).keys():
                raise ValueError(f"normalisation has the key {min(unknown)!r}, which is not in {space}")
            if key not in self.mean and key not in self.var:
                return None
            mean, var = (self._flat(x.get(key), part) for x in (self.mean, self.var))
        else:
            sizes = [gs.flatdim(x) for x in members(space).values()]
            start = sum(sizes[: list(members(space)).index(key)])
            mean, var = (
                self._flat(x, space)[start : start + gs.flatdim(part)] for x in (self.mean, self.var)
            )
        if not (np.isfinite(mean + var).all() and (var + self.epsilon > 0).all()):
            raise ValueError("normalisation needs finite means and positive variances")
        return np.stack([mean, np.sqrt(var + self.epsilon), np.full_like(mean, self.clip or np.inf)])

    def _flat(self, values: Any, space: gym.Space[Any]) -> Array:
        array = np.asarray([] if values is None else values).astype(float)
        if self.stacked and array.size and array.ndim == len(space.shape or ()):
            array = np.tile(array, np.array(space.shape) // array.shape)
        if array.size != gs.flatdim(space):
            raise ValueError(f"normalisation needs a mean and a var for every number in {space}")
        return array.ravel()


def members(space: gym.Space[Any]) -> dict[str | None, gym.Space[Any]]:
    """Return a Dict's parts by key. Any other space is its own part, under None."""
    return parts_of(space) if isinstance(space, gs.Dict) else {None: space}


def statistics_for(archive: Archive, space: gym.Space[Any], given: Any) -> Statistics:
    """Return the statistics `given`, or those beside the archive. Raise if it needs some and has none."""
    if given is False or (given is None and _never_normalised(archive)):
        return Statistics()
    if given is None:
        given, its_own = _file_beside(archive.path)
        if not its_own:
            if sign := _sign_of_normalisation(archive, space):
                raise ValueError(
                    f"it seems to take normalised observations ({sign}), with no statistics. {_REMEDY}"
                )
            if given is not None and not _contradicts(archive, space, Statistics.of(given)):
                raise ValueError(f"{given.name} lies beside it, but may be another archive's. {_REMEDY}")
            return Statistics()
    stacked = any(seen.size > raw.size for seen, raw in _last_observations(archive, space).values())
    statistics = replace(Statistics.of(given), stacked=stacked)
    if _contradicts(archive, space, statistics):
        warnings.warn(
            f"{archive.path} seems not to have been trained with these statistics. Give normalisation as a "
            "list with an entry for each archive, and False for one that was trained without.",
            stacklevel=5,
        )
    return statistics


def _file_beside(path: Path) -> tuple[Path | None, bool]:
    """Find the statistics whose name best fits an archive's, and say whether they can be no other's."""

    def words(file: Path) -> set[str]:
        return set(re.findall(r"[^\W_]+", re.sub(_FILLER, " ", file.stem.lower())))

    if (zoo := path.parent / path.stem / "vecnormalize.pkl").is_file():
        return zoo, True
    files = [x for x in sorted(path.parent.glob("*.pkl")) if words(x) <= words(path) and _holds_statistics(x)]
    if not files and re.fullmatch(_CHECKPOINT, path.stem):
        # The RL Zoo keeps one for the whole run, in a folder that holds no model of its own.
        files = [x for x in sorted(path.parent.glob("*/vecnormalize.pkl")) if not any(x.parent.glob("*.zip"))]
    if not files:
        return None, False
    best = max(files, key=lambda file: len(words(file)))
    trainings = [
        x
        for x in path.parent.glob("*.zip")
        if words(best) <= words(x) and not re.fullmatch(_CHECKPOINT, x.stem)
    ]
    tied = sum(len(words(file)) == len(words(best)) for file in files) > 1
    return best, not tied and (words(best) == words(path) or len(trainings) <= 1)


def _holds_statistics(file: Path) -> bool:
    with file.open("rb") as stream:
        return "norm" in file.stem.lower() or b"VecNormalize" in stream.read(200)


def _on_policy(archive: Archive) -> bool:
    """Say whether it had no replay. Such a model keeps a raw observation only under ``VecNormalize``."""
    return "buffer_size" not in archive.data


def _never_normalised(archive: Archive) -> bool:
    trained = archive.data.get("_last_obs") is not None
    return _on_policy(archive) and trained and archive.data.get("_last_original_obs") is None


def _last_observations(archive: Archive, space: gym.Space[Any]) -> dict[str | None, list[Array]]:
    """Give each Box's last observations as the model saw them, and raw, each ``(environments, entries)``.

    Where frames were stacked after normalising, the raw one is a single frame.
    """
    boxes = [key for key, part in members(space).items() if isinstance(part, gs.Box)]
    try:
        both = [archive.attribute(name) for name in ("_last_obs", "_last_original_obs")]
        found = {key: [np.asarray(x if key is None else x[key]) for x in both] for key in boxes}
        return {key: [x.reshape(len(x), -1) for x in pair] for key, pair in found.items()}
    except (ValueError, *INCONSISTENT):  # It has not been trained.
        return {}


def _sign_of_normalisation(archive: Archive, space: gym.Space[Any]) -> str | None:
    if _on_policy(archive) and archive.data.get("_last_original_obs") is not None:
        return "it keeps a raw observation as well as the one that it saw"
    for key, (seen, raw) in _last_observations(archive, space).items():
        box: Any = members(space)[key]
        if seen.dtype != raw.dtype:
            return "its last observation is of another type than the raw one"
        outside = [
            ((x < box.low.ravel() - 1e-3) | (x > box.high.ravel() + 1e-3)) & (x != 0) for x in (seen, raw)
        ]
        # Some environments overstep their own bounds, and a stack of frames begins with zeros.
        if outside[0].any() and not outside[1].any() and not _shifted(seen, raw):
            return "its last observation lies outside its observation space"
    return None


def _shifted(seen: Array, raw: Array) -> bool:
    """Say whether they are stacks of frames one step apart, whose bounds are stored out of order."""
    width = seen.shape[1]
    return any(np.array_equal(seen[:, :-n], raw[:, n:]) for n in range(1, width // 2 + 1) if not width % n)


def _contradicts(archive: Archive, space: gym.Space[Any], statistics: Statistics) -> bool:
    """Say whether the archive shows that its observations were not normalised by these statistics."""
    if _on_policy(archive):
        return _never_normalised(archive)
    with_them = without = 0.0
    for key, (seen, raw) in _last_observations(archive, space).items():
        if (affine := statistics.affine(space, key)) is not None:
            (centre, scale, bound), seen = affine, seen.astype(float)
            with_them = max(with_them, abs(np.clip((raw - centre) / scale, -bound, bound) - seen).max())
            without = max(without, abs(raw - seen).max())
    return bool(with_them > np.clip(without, ONE_STEP, DRIFT))
