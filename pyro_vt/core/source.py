"""A source: the policy of a solved task, with whatever is known of its values."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import PathLike, State, files_named
from pyro_vt.models import QFunction


class Policy(Protocol):
    """What a source acts by."""

    def outputs(self, obs: Array, spaces: Spaces) -> Array:
        """Map packed observations ``(n, size)`` to what `ActionCodec.choose` takes, ``(n, width)``."""
        ...

    def spec(self) -> State:
        """Describe the policy in arrays and JSON values, with its ``kind``."""
        ...


@dataclass(frozen=True, eq=False)
class Network:
    """An architecture with its weights, shape ``(q.size,)``. It serves as a policy or as a value function."""

    q: QFunction
    weights: Tensor = field(repr=False)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map ``(n, inputs)`` to ``(n, outputs)``."""
        return self.q(self.weights.to(inputs.device), inputs)

    @torch.no_grad()
    def outputs(self, obs: Array, spaces: Spaces) -> Array:
        return self(torch.from_numpy(spaces.encode(obs))).numpy()

    def spec(self) -> State:
        return {"kind": "Network", "q": self.q.spec(), "weights": self.weights}


@dataclass(frozen=True, eq=False)
class Function:
    """The user's own code as a policy.

    Attributes:
        name: The key under which it was given, and is asked for again on loading.
        code: Maps a raw observation to a raw action. If it has a method ``reset``, it is a controller with
            a memory: only a `Memory` shows it real observations, and `outputs` asks copies of it.
        batched: It takes observations along a leading axis, and gives actions likewise.
    """

    name: str
    code: Callable[[Any], Any]
    batched: bool = False

    @property
    def remembers(self) -> bool:
        """Whether its answers depend on what it has seen."""
        return callable(getattr(self.code, "reset", None))

    def fresh(self) -> Any:
        """Return a copy of a controller with a memory, as at the start of an episode."""
        controller: Any = copy.deepcopy(self.code)
        controller.reset()
        return controller

    def outputs(self, obs: Array, spaces: Spaces) -> Array:
        if self.remembers:
            return self.of_each([self.fresh() for _ in obs], obs, spaces)
        if self.batched:
            return self._checked(self.code(spaces.unpack(obs)), (len(obs),), spaces)
        return self.of_each([self.code] * len(obs), obs, spaces)

    def of_each(self, codes: Sequence[Callable[[Any], Any]], obs: Array, spaces: Spaces) -> Array:
        """Give each observation to its own copy of the code."""
        rows = map(spaces.unpack, obs[:, None]) if self.batched else spaces.unpack_each(obs)
        # Copied, since a controller may return an array that it goes on to change.
        actions = [copy.copy(code(row)) for code, row in zip(codes, rows, strict=True)]
        try:
            return spaces.action_codec.outputs_for(actions, (len(obs),))
        except ValueError:  # Find the one at fault, or else they differ only in form.
            return np.stack([self._checked(action, (), spaces) for action in actions])

    def _checked(self, actions: Any, leading: tuple[int, ...], spaces: Spaces) -> Array:
        try:
            return spaces.action_codec.outputs_for(actions, leading)
        except ValueError:
            wanted = f"{leading[0]} actions" if leading else "an action"
            raise ValueError(
                f"The policy {self.name!r} returned {actions!r:.80}, not {wanted} in {spaces.action_space}."
            ) from None

    def spec(self) -> State:
        return {"kind": "Function", "name": self.name, "batched": self.batched}


@dataclass(frozen=True, eq=False)
class Source:
    """One solved task: a policy, which may also have values.

    Attributes:
        name: What tables and plots call it.
        q: The architecture of its Q-function over Discrete actions, if it has one.
        weights: That function's, shape ``(q.size,)``.
        task: The task's parameters, where known.
        score: Its greedy policy's mean discounted return on that task, where known.
        origin: Names the initial weights that training started from, where known.
        policy: What it acts by, unless it is greedy in `q`. Its outputs are never taken for values.
        critic: Its Q-function over Box actions. The input is an encoded observation and then a packed action.
        value: Its state-value function.
        gamma: The discount of its values, where that differs from its set's.
    """

    name: str
    q: QFunction | None = None
    weights: Tensor | None = field(default=None, repr=False)
    task: Mapping[str, Any] = field(default_factory=dict)
    score: float | None = None
    origin: str | None = None
    policy: Policy | None = None
    critic: Network | None = None
    value: Network | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        if (self.q is None) != (self.weights is None) or (self.q is None and self.policy is None):
            raise ValueError(f"Source {self.name!r} needs a policy, or a Q-function with its weights.")
        for network in self.networks:
            if network.weights.shape != (network.q.size,):
                raise ValueError(
                    f"Source {self.name!r} has {network.weights.numel()} weights but needs {network.q.size}."
                )
            if not network.weights.isfinite().all():
                raise ValueError(f"Source {self.name!r} has a NaN or infinite weight.")

    @property
    def q_network(self) -> Network:
        """Its Q-function over Discrete actions, for a method that cannot do without."""
        if self.q is None or self.weights is None:
            raise ValueError(
                f"Source {self.name!r} is a policy with no Q-values over Discrete actions, which are needed "
                'here. Leave it out, or use the default method or "bandit", which take any policy.'
            )
        return Network(self.q, self.weights)

    @property
    def actor(self) -> Policy:
        """What it acts by."""
        return self.q_network if self.policy is None else self.policy

    @property
    def networks(self) -> list[Network]:
        """All the networks that it holds."""
        parts = (None if self.q is None else self.q_network, self.policy, self.critic, self.value)
        return [part for part in parts if isinstance(part, Network)]

    @torch.no_grad()
    def q_values(self, obs: Array, spaces: Spaces, actions: Array | None = None) -> Array:
        """Give the values ``(n, actions)`` of Discrete actions, or ``(n,)`` of packed `actions`."""
        if actions is not None and self.critic is not None:
            inputs = np.concatenate([spaces.encode(obs), actions], -1, dtype=np.float32)
            return self.critic(torch.from_numpy(inputs)).numpy()[:, 0]
        if actions is not None and self.q is None:
            raise ValueError(f"Source {self.name!r} is a policy with no Q-values.")
        values = self.q_network.outputs(obs, spaces)
        return values if actions is None else values[np.arange(len(obs)), actions]

    def state_values(self, obs: Array, spaces: Spaces) -> Array:
        """Give the value ``(n,)`` of following the policy from each packed observation."""
        if self.value is not None:
            return self.value.outputs(obs, spaces)[:, 0]
        if self.q is None and self.critic is None:
            raise ValueError(f"Source {self.name!r} is a policy with no values.")
        return self.q_values(obs, spaces, spaces.action_codec.choose(self.actor.outputs(obs, spaces), None))


def chosen_names(given: Sequence[str] | None, defaults: Sequence[str]) -> Sequence[str]:
    """Return one name for each new source."""
    if not defaults:
        raise ValueError("A set of sources needs at least one member.")
    if given is not None and (isinstance(given, str) or len(given) != len(defaults)):
        raise ValueError(
            f"names must be a list with one for each of the {len(defaults)} sources, got {given!r}."
        )
    return [str(name) for name in given or defaults]


def named_files(
    paths: PathLike | Iterable[PathLike], names: Sequence[str] | None, suffix: str, kind: str, writer: str
) -> tuple[list[Path], Sequence[str]]:
    """Expand paths, folders and patterns, and name each file with as many folders as tell them apart."""
    files = []
    for given in paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"Expected the path of a file, got {given!r:.80}. Write one with {writer}.")
        path = Path(given).expanduser()
        found = [x for x in (path, Path(f"{path}{suffix}")) if x.is_file()][:1] or files_named(path, suffix)
        if not found:
            raise FileNotFoundError(f"There is no {kind} at {path}.")
        files += found
    parts = [file.absolute().with_suffix("").parts for file in files]
    depth = 1
    while len({x[-depth:] for x in parts}) < len(set(parts)):
        depth += 1
    return files, chosen_names(names, ["/".join(x[-depth:]) for x in parts])


def common_architecture(sources: Iterable[Source]) -> QFunction:
    """Return the one architecture of the sources' Q-functions, which the weight-space methods need."""
    first, *others = sources
    for other in others:
        if other.q_network.q != first.q_network.q:
            raise ValueError(
                f"Sources {first.name!r} and {other.name!r} differ in architecture, so their weights "
                'cannot be compared. Use method="fvt", which works on their outputs.'
            )
    return first.q_network.q
