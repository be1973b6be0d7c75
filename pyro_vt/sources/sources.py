"""Sets of solved tasks."""

import warnings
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
from pyro_vt.core.storage import PathLike, State, load_state, reading, save_state
from pyro_vt.models import MissingModuleError, QFunction, rebuild
from pyro_vt.sources.arguments import Modules, chosen_names, module_list

if TYPE_CHECKING:
    import pandas as pd

    from pyro_vt.agents.agent import Agent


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
    weights: Tensor = field(repr=False)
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
    def train(envs: gym.Env[Any, Any] | Iterable[gym.Env[Any, Any]], steps: int, **options: Any) -> "Sources":
        """Solve each environment here; see `pyro_vt.agents.training.train` for the options."""
        from pyro_vt.agents.training import train

        return train(envs, steps, **options)

    @staticmethod
    def from_sb3(
        paths: PathLike | Iterable[PathLike], env: gym.Env[Any, Any] | Spaces | None = None, **options: Any
    ) -> "Sources":
        """Read Stable-Baselines3 DQN archives; see `pyro_vt.sources.sb3.read.from_sb3` for the options."""
        from pyro_vt.sources.sb3.read import from_sb3

        return from_sb3(paths, env, **options)

    @staticmethod
    def from_modules(modules: Modules, env: gym.Env[Any, Any] | Spaces, **options: Any) -> "Sources":
        """Copy Torch modules; see `pyro_vt.sources.modules.from_modules` for the options."""
        from pyro_vt.sources.modules import from_modules

        return from_modules(modules, env, **options)

    @classmethod
    def from_agents(cls, agents: Iterable["Agent"], *, names: Sequence[str] | None = None) -> "Sources":
        """Copy the Q-functions that agents have learned so far."""
        agents = list(agents)
        names = chosen_names(names, [f"{agent.method} agent" for agent in agents])
        return cls.joined([cls._of_agent(agent, name) for agent, name in zip(agents, names, strict=True)])

    @classmethod
    def _of_agent(cls, agent: "Agent", name: str) -> "Sources":
        q, weights = agent.learner.point_estimate(0)
        source = Source(name, q, weights.detach().cpu().clone())
        return cls([source], agent.spaces, agent.gamma, getattr(agent.sources, "family", None))

    @classmethod
    def joined(cls, sets: Sequence["Sources"]) -> "Sources":
        """Put sets together, keeping the discount and the family where they agree on them."""
        for one in sets[1:]:
            sets[0].spaces.require_match(one.spaces, f"source {one.names[0]!r}")
        gammas, homes = {one.gamma for one in sets} - {None}, {one.family for one in sets}
        if len(gammas) > 1:
            warnings.warn(
                "The sources were trained with different discounts, so the set records none. "
                "Give the agent or the family a gamma.",
                stacklevel=3,
            )
        gamma, family = (values.pop() if len(values) == 1 else None for values in (gammas, homes))
        return cls([member for one in sets for member in one], sets[0].spaces, gamma, family)  # type: ignore[arg-type]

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
        size = self.architecture.size
        return torch.stack([member.weights for member in self]).view(-1, size)

    def q_values(self, obs: Any) -> "np.ndarray[Any, Any]":
        """Return each member's action values for raw observations, shape ``(sources, ..., actions)``."""
        packed = self.spaces.pack_many(obs)
        inputs = torch.as_tensor(self.spaces.encode(packed.reshape(-1, self.spaces.size)))
        with torch.no_grad():
            values = torch.stack([member.q(member.weights, inputs) for member in self])
        return values.numpy().reshape(len(self), *packed.shape[:-1], self.spaces.actions)

    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> "Sources":
        """Draw `count` members without replacement."""
        if not 1 <= count <= len(self):
            raise ValueError(f"Cannot draw {count} sources from a set of {len(self)}.")
        return self[np.random.default_rng(seed).choice(len(self), count, replace=False).tolist()]

    def table(self) -> "pd.DataFrame":
        """List the members with their sizes and, where known, their scores and tasks."""
        import pandas as pd

        rows = [{"weights": member.q.size, "score": member.score, **member.task} for member in self]
        return pd.DataFrame(rows, index=pd.Index(self.names, name="source")).dropna(axis=1, how="all")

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

    def __add__(self, other: "Sources | Agent") -> "Sources":
        if isinstance(other, Sources):
            return self.joined([self, other])
        return self + self.from_agents([other]) if hasattr(other, "learner") else NotImplemented

    def save(self, path: PathLike) -> None:
        """Write the set to one file, atomically."""
        save_state(path, "sources", self.state_dict())

    @classmethod
    def load(cls, path: PathLike, *, modules: Modules = ()) -> "Sources":
        """Read a set from `save`. Any module of yours but a plain network is needed again in `modules`."""
        state, modules = load_state(path, "sources"), module_list(modules)  # Its errors are not the file's.
        with reading(path, "sources"):
            return cls.from_state(state, modules)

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
    def from_state(cls, state: Mapping[str, Any], modules: Modules = ()) -> "Sources":
        """Rebuild a set from `state_dict`."""
        members, given = [], module_list(modules)
        for member in state["members"]:
            try:
                q = rebuild(member["q"], given)
            except MissingModuleError as error:
                raise ValueError(f"Source {member['name']!r} {error}") from None
            members.append(Source(**member | {"q": q, "weights": torch.as_tensor(member["weights"])}))
        spaces = Spaces.from_state(state["spaces"])
        for source in {member.q: member for member in reversed(members)}.values():
            _require_fit(source, spaces)
        return cls(members, spaces, state["gamma"], state["family"])

    def _repr_html_(self) -> str:
        from pyro_vt.inspection.displays import sources_html

        return sources_html(self)

    def __repr__(self) -> str:
        shown = ", ".join(self.names[:5]) + (", ..." if len(self) > 5 else "")
        return f"Sources({len(self)}: {shown})"


@torch.no_grad()
def _require_fit(source: Source, spaces: Spaces) -> None:
    try:
        shape = source.q(source.weights, torch.as_tensor(spaces.encode(spaces.example[None]))).shape
    except RuntimeError:
        shape = None
    if shape != (1, spaces.actions):
        raise ValueError(f"Source {source.name!r} does not fit {spaces}.")
