"""Sets of solved tasks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from pyro_vt import families
from pyro_vt.core.settings import require_known
from pyro_vt.core.spaces import Spaces
from pyro_vt.core.storage import PathLike, State, load_state, save_state
from pyro_vt.models import MLP, QFunction

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Source:
    """One solved task.

    Attributes:
        name: What tables and plots call it.
        q: Its architecture.
        weights: Shape ``(q.size,)``.
        task: The task's parameters, where known.
        score: Its greedy policy's mean discounted return on that task, where known.
        origin: Names the initial weights that training started from, where known.
    """

    name: str
    q: QFunction
    weights: Tensor
    task: Mapping[str, Any] = field(default_factory=dict)
    score: float | None = None
    origin: str | None = None

    def __post_init__(self) -> None:
        if self.weights.shape != (self.q.size,):
            raise ValueError(
                f"Source {self.name!r} has {self.weights.numel()} weights but needs {self.q.size}."
            )
        if not self.weights.isfinite().all():
            raise ValueError(f"Source {self.name!r} has a NaN or infinite weight.")


class Sources:
    """Q-functions for tasks with the same spaces. Index by position, name or list, and combine with ``+``.

    Args:
        members: The sources. A repeated name gets a number added.
        spaces: Their spaces.
        gamma: The discount that they were trained with, where known.
        family: The built-in family that they come from, whose settings the paper's methods then use.
    """

    def __init__(
        self, members: Iterable[Source], spaces: Spaces, gamma: float | None = None, family: str | None = None
    ) -> None:
        self._members: dict[str, Source] = {}
        repeats: Counter[str] = Counter()
        for member in members:
            name = member.name
            while name in self._members:
                repeats[member.name] += 1
                name = f"{member.name} ({repeats[member.name] + 1})"
            self._members[name] = member if name == member.name else replace(member, name=name)
        if not self._members:
            raise ValueError("A set of sources needs at least one member.")
        self.spaces, self.gamma, self.family = spaces, gamma, family

    @classmethod
    def builtin(cls, name: str) -> "Sources":
        """Load a set that ships with the package, such as ``"rooms"``."""
        require_known(name, [path.stem for path in families.FOLDER.glob("*.safetensors")], "source set")
        return cls.load(families.FOLDER / f"{name}.safetensors")

    @staticmethod
    def train(envs: Sequence[gym.Env[Any, Any]], steps: int, **options: Any) -> "Sources":
        """Solve each environment here; see `pyro_vt.sources.training.train` for the options."""
        from pyro_vt.sources.training import train

        return train(envs, steps, **options)

    @property
    def names(self) -> list[str]:
        """The members' names."""
        return list(self._members)

    @property
    def architecture(self) -> QFunction:
        """The one architecture of all members, which the weight-space methods need."""
        first, *others = self
        for other in others:
            if other.q != first.q:
                raise ValueError(
                    f"Sources {first.name!r} and {other.name!r} differ in architecture, so their weights "
                    'cannot be compared. Use method="fvt", which works on their outputs.'
                )
        return first.q

    @property
    def weights(self) -> Tensor:
        """The members' weights, shape ``(sources, size)``."""
        return torch.stack([member.weights for member in self]).view(-1, self.architecture.size)

    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> "Sources":
        """Draw `count` members without replacement."""
        if not 1 <= count <= len(self):
            raise ValueError(f"Cannot draw {count} sources from a set of {len(self)}.")
        return self[np.random.default_rng(seed).choice(len(self), count, replace=False).tolist()]

    def table(self) -> "pd.DataFrame":
        """List the members with their sizes, scores and tasks."""
        import pandas as pd

        rows = [{"weights": member.q.size, "score": member.score, **member.task} for member in self]
        return pd.DataFrame(rows, index=pd.Index(self.names, name="source"))

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Source]:
        return iter(self._members.values())

    @overload
    def __getitem__(self, key: int | str) -> Source: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: slice | Sequence[int | str]) -> "Sources": ...
    def __getitem__(self, key: Any) -> "Source | Sources":
        if isinstance(key, str):
            require_known(key, self._members, "source")
            return self._members[key]
        if isinstance(key, int | np.integer):
            return list(self)[key]
        members = list(self)[key] if isinstance(key, slice) else [self[one] for one in key]
        return Sources(members, self.spaces, self.gamma, self.family)

    def __add__(self, other: "Sources") -> "Sources":
        if not isinstance(other, Sources):
            return NotImplemented
        self.spaces.require_match(other.spaces, "the second set")
        gammas = {self.gamma, other.gamma} - {None}
        family = self.family if self.family == other.family else None
        return Sources([*self, *other], self.spaces, gammas.pop() if len(gammas) == 1 else None, family)

    def save(self, path: PathLike) -> None:
        """Write the set to one file, atomically."""
        save_state(path, "sources", self.state_dict())

    @classmethod
    def load(cls, path: PathLike) -> "Sources":
        """Read a set from `save`."""
        return cls.from_state(load_state(path, "sources"))

    def state_dict(self) -> State:
        """Describe the set in arrays and JSON values."""
        members = [vars(member) | {"q": member.q.spec()} for member in self]
        return {
            "members": members,
            "spaces": self.spaces.state_dict(),
            "gamma": self.gamma,
            "family": self.family,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Sources":
        """Rebuild a set from `state_dict`."""
        members = [
            Source(
                **member | {"q": MLP.from_spec(member["q"]), "weights": torch.as_tensor(member["weights"])}
            )
            for member in state["members"]
        ]
        return cls(members, Spaces.from_state(state["spaces"]), state["gamma"], state["family"])

    def __repr__(self) -> str:
        shown = ", ".join(self.names[:5]) + (", ..." if len(self) > 5 else "")
        return f"Sources({len(self)}: {shown})"
