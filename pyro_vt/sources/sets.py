"""Sets of solved tasks."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, overload

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from pyro_vt.core import display, families
from pyro_vt.core.identity import without_code
from pyro_vt.core.learner import DEFAULT_GAMMA
from pyro_vt.core.runtime import torch_defaults
from pyro_vt.core.settings import import_object, require_known
from pyro_vt.core.source import Function, Network, Policy, Source, chosen_names, common_architecture
from pyro_vt.core.spaces import Array, Spaces, layout
from pyro_vt.core.storage import PathLike, State, load_state, reading, save_state
from pyro_vt.models import MissingModuleError, QFunction, rebuild
from pyro_vt.sources.modules import Modules, from_modules, module_list
from pyro_vt.sources.onnx import Onnx, from_onnx
from pyro_vt.sources.sb3 import from_sb3
from pyro_vt.sources.training import train

if TYPE_CHECKING:
    import pandas as pd

Code = Callable[[Any], Any] | str
Policies = Mapping[str, Code] | Sequence[Code] | Code
"""Functions by name, or by their own names. Each may be given as ``module:name``."""


class Learned(Protocol):
    """What a source can be made of, such as `vt.Agent`."""

    method: Any
    spaces: Spaces
    gamma: float
    sources: Any

    def as_source(self) -> Source:
        """Return a copy of the deployed policy."""
        ...


class Sources:
    """Policies for tasks with the same spaces. Index by position, name, list or mask, and combine with ``+``.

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
    def builtin(cls, name: str) -> Sources:
        """Load a set that ships with the package, such as ``"rooms"``."""
        require_known(name, [path.stem for path in families.FOLDER.glob("*.safetensors")], "source set")
        return cls.load(families.FOLDER / f"{name}.safetensors")

    @classmethod
    def train(
        cls, envs: gym.Env[Any, Any] | Iterable[gym.Env[Any, Any]], steps: int, **options: Any
    ) -> Sources:
        """Solve each environment here; see `pyro_vt.sources.training.train` for the options."""
        return cls._gathered(*train(envs, steps, **options))

    @classmethod
    def from_sb3(
        cls,
        paths: PathLike | Iterable[PathLike],
        env: gym.Env[Any, Any] | Spaces | None = None,
        **options: Any,
    ) -> Sources:
        """Read Stable-Baselines3 archives; see `pyro_vt.sources.sb3.from_sb3` for the options."""
        with torch_defaults():
            return cls._gathered(*from_sb3(paths, env, **options))

    @classmethod
    def from_modules(cls, modules: Modules, env: gym.Env[Any, Any] | Spaces, **options: Any) -> Sources:
        """Copy Torch modules; see `pyro_vt.sources.modules.from_modules` for the options."""
        with torch_defaults():
            return cls._gathered(*from_modules(modules, env, **options))

    @classmethod
    def from_onnx(
        cls, paths: PathLike | Iterable[PathLike], env: gym.Env[Any, Any] | Spaces, **options: Any
    ) -> Sources:
        """Read ONNX policies; see `pyro_vt.sources.onnx.from_onnx` for the options."""
        return cls._gathered(*from_onnx(paths, env, **options))

    @classmethod
    def from_policies(
        cls, policies: Policies, env: gym.Env[Any, Any] | Spaces, *, batched: bool = False
    ) -> Sources:
        """Take functions that map one observation to one action, such as hand-written controllers.

        An object with a method ``reset()``, such as a PID, is a controller with a memory. An agent resets
        it at the start of each episode and shows it each real observation once. Any other observation
        goes to a `copy.deepcopy` of it.

        Args:
            policies: A mapping from names to functions, or functions that go by their own names. Each may
                be given as ``module:name``.
            env: An environment with their spaces, or those spaces.
            batched: They take observations along a leading axis, and give actions likewise.
        """
        spaces = Spaces.of(env)
        functions = [Function(name, code, batched) for name, code in _by_name(policies).items()]
        for function in functions:
            try:
                _ = function.remembers and function.fresh()
            except TypeError as error:
                raise ValueError(
                    f"The policy {function.name!r} has a memory, so it must allow copy.deepcopy and a "
                    f"reset() with no arguments: {error}."
                ) from error
        return cls([Source(function.name, policy=function) for function in functions], spaces)

    @classmethod
    def from_agents(cls, agents: Iterable[Learned], *, names: Sequence[str] | None = None) -> Sources:
        """Copy the policies that agents have deployed so far."""
        agents = list(agents)
        names = chosen_names(names, [f"{agent.method} agent" for agent in agents])
        sets = []
        for agent, name in zip(agents, names, strict=True):
            source = replace(agent.as_source(), name=name, task={}, score=None)
            sets.append(cls([source], agent.spaces, agent.gamma, getattr(agent.sources, "family", None)))
        return cls.joined(sets)

    @classmethod
    def joined(cls, sets: Sequence[Sources]) -> Sources:
        """Put sets together, keeping the discount and the family where they agree on them."""
        for one in sets[1:]:
            sets[0].spaces.require_match(one.spaces, f"source {one.names[0]!r}")
        members = [x if x.gamma is not None else replace(x, gamma=one.gamma) for one in sets for x in one]
        homes = {one.family for one in sets}
        return cls._gathered(members, sets[0].spaces, homes.pop() if len(homes) == 1 else None)

    @classmethod
    def _gathered(cls, members: Sequence[Source], spaces: Spaces, family: str | None = None) -> Sources:
        """Make a set of sources that each know their own discount, if anything does."""
        gammas = {member.gamma for member in members} - {None}
        if len(gammas) > 1:
            if all(member.q is not None for member in members):
                warnings.warn(
                    "The sources were trained with different discounts, so the set records none. "
                    "Give the agent or the family a gamma.",
                    stacklevel=3,
                )
            return cls(members, spaces, None, family)
        return cls(
            [replace(member, gamma=None) for member in members], spaces, next(iter(gammas), None), family
        )

    @property
    def names(self) -> list[str]:
        """The members' names."""
        return list(self._members)

    @property
    def architecture(self) -> QFunction:
        """The one architecture of all members, which the weight-space methods need."""
        return common_architecture(self)

    @property
    def weights(self) -> Tensor:
        """The weights of the members' Q-functions, shape ``(sources, size)``."""
        size = self.architecture.size
        return torch.stack([member.q_network.weights for member in self]).view(-1, size)

    def _of_each(self, obs: Any, read: Callable[[Source, Array], Array]) -> Array:
        """Read something off every member at raw observations, giving ``(sources, ..., *its shape)``."""
        packed = self.spaces.pack_many(obs)
        with torch_defaults():
            found = np.stack([read(member, packed.reshape(-1, self.spaces.size)) for member in self])
        return found.reshape(len(self), *packed.shape[:-1], *found.shape[2:])

    def actions(self, obs: Any, allowed: Any = None) -> Array:
        """Return each member's greedy action for raw observations, shape ``(sources, ...)``.

        A controller with a memory answers as at the start of an episode. `allowed` is as for `Agent.act`.
        """
        codec = self.spaces.action_codec
        outputs = self._of_each(obs, lambda source, rows: source.actor.outputs(rows, self.spaces))
        return codec.unpack(codec.choose(outputs, None if allowed is None else codec.limits(allowed)))

    def q_values(self, obs: Any, actions: Any = None) -> Array:
        """Return each member's values of Discrete actions, shape ``(sources, ..., actions)``.

        Given an action for each observation, as a Box needs, return their values, ``(sources, ...)``.
        """
        if actions is not None:
            codec = self.spaces.action_codec
            actions = codec.pack(actions, self.spaces.pack_many(obs).shape[:-1]).reshape(-1, *codec.shape)
        return self._of_each(obs, lambda source, rows: source.q_values(rows, self.spaces, actions))

    def state_values(self, obs: Any) -> Array:
        """Return each member's value of following its own policy, shape ``(sources, ...)``."""
        return self._of_each(obs, lambda source, rows: source.state_values(rows, self.spaces))

    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> Sources:
        """Draw `count` members without replacement."""
        if not 1 <= count <= len(self):
            raise ValueError(f"Cannot draw {count} sources from a set of {len(self)}.")
        return self[np.random.default_rng(seed).choice(len(self), count, replace=False).tolist()]

    def table(self) -> pd.DataFrame:
        """List the members with their sizes and, where known, their scores and tasks."""
        import pandas as pd

        rows = [
            {"weights": sum(x.q.size for x in member.networks), "score": member.score, **member.task}
            for member in self
        ]
        return pd.DataFrame(rows, index=pd.Index(self.names, name="source")).dropna(axis=1, how="all")

    @property
    def default_gamma(self) -> float:
        """The discount for an agent on these: theirs, the largest if they differ, or else 0.99."""
        known = [gamma for gamma in (self.gamma, *(member.gamma for member in self)) if gamma is not None]
        return max(known, default=DEFAULT_GAMMA)

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Source]:
        return iter(self._members.values())

    def __contains__(self, item: object) -> bool:
        return item in (self._members if isinstance(item, str) else self._members.values())

    @overload
    def __getitem__(self, key: int | str) -> Source: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: slice | Sequence[int | str]) -> Sources: ...
    def __getitem__(self, key: Any) -> Source | Sources:
        if isinstance(key, str):
            require_known(key, self._members, "source")
            return self._members[key]
        if isinstance(key, int | np.integer):
            return list(self)[key]
        if isinstance(key, slice) or np.asarray(key).dtype == bool:
            key = np.arange(len(self))[key]
        return Sources([self[one] for one in key], self.spaces, self.gamma, self.family)

    def __add__(self, other: Sources | Learned) -> Sources:
        if isinstance(other, Sources):
            return self.joined([self, other])
        return self + self.from_agents([other]) if hasattr(other, "as_source") else NotImplemented

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the set atomically. Unless asked, only a file of sources with these spaces is replaced."""

        def objection() -> str | None:
            alike = layout(load_state(path, "sources", ["spaces"])["spaces"]) == layout(
                self.spaces.state_dict()
            )
            return None if alike else "holds sources for other spaces"

        save_state(path, "sources", self.state_dict(), None if overwrite else objection)

    @classmethod
    def load(cls, path: PathLike, *, modules: Modules = (), policies: Policies | None = None) -> Sources:
        """Read a set from `save`. Code is never stored, so yours is needed again.

        Args:
            path: The file.
            modules: Any Torch module of yours that is not a plain network.
            policies: The functions that `from_policies` was given.
        """
        state, modules = load_state(path, "sources"), module_list(modules)  # Its errors are not the file's.
        with reading(path, "sources"):
            return cls.from_state(state, modules, policies)

    def state_dict(self) -> State:
        """Describe the set in arrays and JSON values."""
        members = [
            {key: x.spec() if key in _DESCRIBED and x is not None else x for key, x in vars(member).items()}
            for member in self
        ]
        return {
            "members": members,
            "spaces": self.spaces.state_dict(),
            "gamma": self.gamma,
            "family": self.family,
        }

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], modules: Modules = (), policies: Policies | None = None
    ) -> Sources:
        """Rebuild a set from `state_dict`."""
        spaces, functions, members = Spaces.from_state(state["spaces"]), _by_name(policies or {}), []
        with torch_defaults():
            for member in state["members"]:
                try:
                    members.append(_rebuilt(member, module_list(modules), functions))
                except MissingModuleError as error:
                    raise ValueError(f"Source {member['name']!r} {error}") from None
            for source in {
                tuple(x.q for x in member.networks): member for member in reversed(members)
            }.values():
                _require_fit(source, spaces)
        return cls(members, spaces, state["gamma"], state["family"])

    def _repr_html_(self) -> str:
        title = f"{len(self)} sources" + (f" from the family {self.family}" if self.family else "")
        return display.card(
            title, self.table().map(display.short).to_html(max_rows=20, border=0, escape=True)
        )

    def __repr__(self) -> str:
        shown = ", ".join(self.names[:5]) + (", ..." if len(self) > 5 else "")
        return f"Sources({len(self)}: {shown})"


_DESCRIBED = ("q", "policy", "critic", "value")


def _by_name(policies: Policies) -> dict[str, Callable[[Any], Any]]:
    """Name and import the user's functions."""
    if not isinstance(policies, Mapping):
        listed = [policies] if isinstance(policies, str) or callable(policies) else list(policies)
        names = [without_code(x)["$code"] if callable(x) else str(x).rpartition(":")[2] for x in listed]
        if len(set(names)) < len(names):
            raise ValueError(f"The policies are called {names}. Give a dictionary with a name for each.")
        policies = dict(zip(names, listed, strict=True))
    functions = {str(name): import_object(x) if isinstance(x, str) else x for name, x in policies.items()}
    for name, code in functions.items():
        if not callable(code) or isinstance(code, type):
            raise TypeError(
                f"The policy {name!r} must be a function of an observation, or an object that can be called "
                f"with one (not its class), got {code!r:.80}."
            )
    return functions


def _rebuilt(member: State, modules: Sequence[Any], functions: Mapping[str, Callable[[Any], Any]]) -> Source:
    def part(spec: State) -> Policy:
        match spec["kind"]:
            case "Network":
                return Network(rebuild(spec["q"], modules), torch.as_tensor(spec["weights"]))
            case "Function":
                return _function(spec, functions)
            case "Onnx":
                return Onnx(spec["content"].tobytes(), spec["output"])
        raise ValueError(f"this release knows no policy of the kind {spec['kind']!r}")

    parts: dict[str, Any] = {key: member[key] and part(member[key]) for key in _DESCRIBED[1:]}
    if member["q"] is not None:
        parts |= {"q": rebuild(member["q"], modules), "weights": torch.as_tensor(member["weights"])}
    return Source(**member | parts)


def _function(spec: State, functions: Mapping[str, Callable[[Any], Any]]) -> Function:
    if (name := spec["name"]) not in functions:
        raise MissingModuleError(
            f"is your own function, and code is never stored. "
            f"Pass it again: load(..., policies={{{name!r}: ...}})."
        )
    return Function(name, functions[name], spec["batched"])


@torch.no_grad()
def _require_fit(source: Source, spaces: Spaces) -> None:
    """Try each network on an example."""
    obs = torch.as_tensor(spaces.encode(spaces.example[None]))
    trials = [
        (source.value, obs, 1),
        (source.critic, torch.cat([obs, obs.new_zeros(1, spaces.actions)], -1), 1),
    ]
    trials += [(x, obs, spaces.actions) for x in source.networks if x not in (source.value, source.critic)]
    try:
        fits = all(
            network is None or network(inputs).shape == (1, width) for network, inputs, width in trials
        )
    except RuntimeError:
        fits = False
    if not fits:
        raise ValueError(f"Source {source.name!r} does not fit {spaces}.")
