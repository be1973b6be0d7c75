"""Sources from ONNX files, run by onnxruntime."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from pyro_vt.core.settings import import_extra
from pyro_vt.core.source import Source, named_files
from pyro_vt.core.spaces import Array, Spaces, leaves
from pyro_vt.core.storage import PathLike, State


def from_onnx(
    paths: PathLike | Iterable[PathLike],
    env: gym.Env[Any, Any] | Spaces,
    *,
    names: Sequence[str] | None = None,
    output: str | None = None,
) -> tuple[list[Source], Spaces]:
    """Read ONNX models that map observations to actions, or to a score for each discrete action.

    A model takes one observation or a batch, in the environment's shape or flattened with categories
    one-hot. For a Dict it may instead have an input named after each key, and for a Tuple one for each part.

    Args:
        paths: One or more files, a folder, or a pattern such as ``agents/*.onnx``.
        env: An environment with their spaces, or those spaces.
        names: A name for each. By default the file's.
        output: The output to act by. By default ``action`` or ``actions``, or else the first.
    """
    files, names = named_files(paths, names, ".onnx", "ONNX file", "torch.onnx.export")
    spaces, onnx, sources = Spaces.of(env), import_extra("onnx", "onnx"), []
    import_extra("onnxruntime", "onnx")
    for file, name in zip(files, names, strict=True):
        try:
            model = onnx.load(file, format="protobuf")  # This takes in any weights kept in a file beside it.
            found = [x.name for x in model.graph.output]
            if not found or output not in (None, *found):
                raise ValueError(f"its outputs are {found}")
            chosen = output or min(found, key=lambda x: x not in ("action", "actions"))
            policy = Onnx(model.SerializeToString(), chosen)
            policy.outputs(np.tile(spaces.example, (2, 1)), spaces)
        except Exception as error:  # The errors of onnx, protobuf and onnxruntime have no other base.
            raise ValueError(f"Cannot use {file} as a source: {str(error).rstrip('.')}.") from None
        sources.append(Source(name, policy=policy))
    return sources, spaces


@dataclass(frozen=True)
class _Input:
    """One of a model's inputs. Its `shape` has -1 for a free size, which the first may be."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, node: Any) -> _Input:
        kind = node.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(size if isinstance(size, int) else -1 for size in node.shape)
        return cls(node.name, "float32" if kind == "float" else kind, shape)

    @property
    def batched(self) -> bool:
        return self.shape[:1] == (-1,)

    @property
    def size(self) -> int:
        return math.prod(self.shape[self.batched :])

    def shaped(self, rows: Array) -> Array:
        return rows.astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Onnx:
    """An ONNX model as a policy. It is data, so it is stored with its set.

    Attributes:
        content: The model, with its weights.
        output: The name of the output that gives actions or their scores.
    """

    content: bytes = field(repr=False)
    output: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Onnx, (self.content, self.output)  # A session cannot be pickled.

    @cached_property
    def _session(self) -> Any:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # Else every source keeps a spinning thread for each core.
        options.log_severity_level = 3
        return runtime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])

    @cached_property
    def _inputs(self) -> list[_Input]:
        return [_Input.of(node) for node in self._session.get_inputs()]

    def outputs(self, obs: Array, spaces: Spaces) -> Array:
        pieces = list(zip(self._inputs, self._pieces(obs, spaces), strict=True))

        def run(rows: slice) -> Array:
            return self._session.run([self.output], {x.name: x.shaped(piece[rows]) for x, piece in pieces})[0]

        if all(x.batched for x in self._inputs):
            result = run(slice(None))
        else:
            result = np.stack([run(slice(row, row + 1)) for row in range(len(obs))])
        codec = spaces.action_codec
        if result.size == len(obs) * math.prod(codec.shape):
            return codec.outputs_for(result, (len(obs),))
        if result.size != len(obs) * codec.width:
            raise ValueError(
                f"its output {self.output!r} has shape {result.shape} for {len(obs)} observations, which is "
                f"neither their actions in {spaces.action_space} nor their scores. Name another as output="
            )
        return result.reshape(len(obs), codec.width).astype(np.float32)

    def _pieces(self, obs: Array, spaces: Spaces) -> list[Array]:
        """Cut packed observations into a piece for each input."""
        if len(self._inputs) == 1:
            one_hot = self._inputs[0].size == spaces.inputs > spaces.size
            pieces = [spaces.encode(obs) if one_hot else obs]
        else:
            parts = dict(leaves(spaces.observation_space))
            pieces = np.split(obs, np.cumsum([math.prod(x.shape or ()) for x in parts.values()])[:-1], -1)
            if isinstance(spaces.observation_space, gym.spaces.Dict):
                named = dict(zip(parts, pieces, strict=True))
                pieces = [named[x.name] for x in self._inputs if x.name in named]
        sizes = [x.size for x in self._inputs]
        if sizes != [piece.shape[1] for piece in pieces] or sum(sizes) < spaces.size:
            shapes = {x.name: x.shape for x in self._inputs}
            raise ValueError(f"its inputs {shapes} are not observations from {spaces.observation_space}")
        return pieces

    def spec(self) -> State:
        return {"kind": "Onnx", "content": np.frombuffer(self.content, np.uint8), "output": self.output}
