"""A log of transitions, ready to learn from."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_vt.core.actions import BoxCodec
from pyro_vt.core.learner import Steps
from pyro_vt.core.settings import import_extra
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import PathLike
from pyro_vt.logs import columns, times
from pyro_vt.logs.columns import Names, as_list, named, roles_of, space_order
from pyro_vt.logs.files import read_log


@dataclass(frozen=True, repr=False, eq=False)
class Transitions:
    """What another controller did and earned. Make it by a ``from_`` method, for `Agent.fit`.

    Attributes:
        logged: One entry for each row of the table, with the actions and limits as they were logged.
        used: Which rows are transitions. The last of a chain is none if its successor is unknown.
        rows: The rows' labels.
        roles: The columns that were read, by the part that each plays.
        obs_columns: The column of each number in an observation.
        action_names: If given, each entry of a logged action is a position in its own list of these.
    """

    logged: Steps
    used: Array
    rows: pd.Index
    roles: dict[str, Any]
    obs_columns: list[Hashable]
    action_names: list[Sequence[Any]] | None

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        obs: Names | None = None,
        action: Names | None = None,
        reward: Hashable | None = None,
        next_obs: Names | None = None,
        episode: Hashable | None = None,
        time: Hashable | None = None,
        terminated: Hashable | None = None,
        truncated: Hashable | None = None,
        duration: Hashable | None = None,
        allowed: Names | None = None,
        actions: Sequence[Any] | None = None,
        max_gap: Any = None,
        time_format: str | None = None,
    ) -> Transitions:
        """Read a table whose every row has an observation, the action taken there, and what that paid.

        A column with a usual name, such as ``rewards``, ``terminals`` or ``episode_id``, need not be given.
        To ignore one, give False for its part. An episode's last row may hold only an observation.
        Times may be numbers, times of day, or dates in figures or with English months.

        Args:
            frame: The table, oldest row first. The other arguments name its columns.
            obs: The observation's numbers, in the space's order. A cell may hold an array of them.
                Columns that are named after a Dict's keys may come in any order.
            action: The action as the environment takes it, in one column or several, or one of `actions`.
            reward: The reward that followed this row's action.
            next_obs: Where the step ended, in the order of `obs`. Where it is empty, the following row's.
            episode: A change in it breaks the chain.
            time: A gap in it breaks the chain, and so does a step backward.
            terminated: True where the task was over after this row's action.
            truncated: True where the episode was cut short after this row's action.
            duration: How long the action took, for the average-reward methods.
            allowed: A flag for each action, true where it was allowed in this row's observation. For a Box,
                the least of each entry and then the greatest.
            actions: What the log calls the actions, in the order of the action space. For a MultiDiscrete,
                one such list for all its columns, or one for each.
            max_gap: The longest interval that is no gap, such as ``"20min"``. By default 1.5 medians.
            time_format: The `strftime` format of times as text, where day and month could be confused.
        """
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"Expected a DataFrame, got {frame!r:.80}. Transitions.from_file reads files.")
        if frame.empty:
            raise ValueError("The log has no rows.")
        given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "episode": episode}
        given |= {"time": time, "terminated": terminated, "truncated": truncated}
        frame = _with_index(frame)
        table = _Table(frame, roles_of(frame.columns, given | {"duration": duration, "allowed": allowed}))
        chosen, names = table.choices(actions)
        final = table.empty("reward") & np.all([columns.empty(x) for x in chosen], 0)  # Only an observation.
        ended, cut = table.ends(final)

        # Whether the next row holds the observation that this one's action led to.
        follows = ~final[:-1] & (final[1:] | ~(ended | cut)[:-1]) & ~table.flags("first", ~final)[1:]
        follows = np.append(table.unbroken(follows, final, max_gap, time_format), False)
        for flags in (ended, cut):
            flags[:-1] |= (flags & final)[1:] & follows[:-1]
        here, obs_columns = table.numbers("obs")
        there, known = np.where(follows[:, None], np.roll(here, -1, 0), here), follows
        if "next_obs" in table.roles and (stated := ~table.empty("next_obs")).any():
            successors = table.numbers("next_obs", stated)[0]
            if successors.shape != here.shape:
                raise ValueError(
                    f"obs has {here.shape[1]} numbers a row, but next_obs has {successors.shape[1]}."
                )
            there, known = np.where(stated[:, None], successors, there), follows | stated
            follows = follows & (there.astype(np.float32) == np.roll(here, -1, 0).astype(np.float32)).all(-1)
        used = (known | ended) & ~final
        if not used.any():
            raise ValueError("No row of the log follows from another. Sort it by episode and then by time.")
        cut = ~ended & ~(follows & np.roll(used, -1))

        taken = np.hstack([_actions(x, used) for x in chosen])
        paid, lasted = columns.number(table.column("reward"), used), np.ones(len(frame))
        if "duration" in table.roles:
            lasted = columns.number(table.column("duration"), used)
            columns.refuse(table.column("duration"), used & (lasted <= 0), "which is not positive")
        limits = next_limits = None
        if "allowed" in table.roles:
            limits = table.numbers("allowed", used)[0].astype(float)
            # Where no action follows, none need be allowed. NaN stands for no limit.
            limits[~used & (table.empty("allowed") | ~limits.any(-1))] = np.nan
            next_limits = np.where((follows & ~ended)[:, None], np.roll(limits, -1, 0), np.nan)
        taken = taken[:, 0] if taken.shape[1] == 1 else taken
        logged = Steps(here, taken, paid, there, ended, cut, lasted, next_limits, limits)
        return cls(logged, used, frame.index, table.roles, obs_columns, names)

    @classmethod
    def from_file(
        cls, path: PathLike, *, decimal: str | None = None, encoding: str = "utf-8-sig", **options: Any
    ) -> Transitions:
        """Read a CSV or Parquet file. Errors count a CSV file's rows as a spreadsheet does.

        A CSV file may be separated by commas, semicolons, tabs or bars, and may have decimal commas and
        thousands marks. Its header must be within the first 50 lines.

        Args:
            path: The file.
            decimal: ``"."`` or ``","``, for a CSV file whose numbers could be read either way.
            encoding: A CSV file's encoding.
            **options: As for `from_frame`.
        """
        try:
            return cls.from_frame(read_log(path, options, decimal, encoding), **options)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def from_minari(cls, dataset: Any) -> Transitions:
        """Read a Minari dataset, or the one with this id on the local disk. It needs the ``minari`` extra."""
        if isinstance(dataset, str):
            dataset = import_extra("minari", "minari").load_dataset(dataset)
        spaces, episodes = Spaces(dataset.observation_space, dataset.action_space), {}
        for episode in dataset.iterate_episodes():
            obs = spaces.pack_many(episode.observations).astype(np.uint8 if spaces.pixels.all() else float)
            fields = {"obs": obs, "action": episode.actions, "reward": episode.rewards}
            fields |= {"terminated": episode.terminations, "truncated": episode.truncations}
            fields |= {name: x for name, x in (episode.infos or {}).items() if name == "action_mask"}
            episodes[episode.id] = pd.DataFrame({name: pd.Series(list(x)) for name, x in fields.items()})
        frame = pd.concat(episodes, names=["episode", "step"]) if episodes else pd.DataFrame()
        return replace(cls.from_frame(frame), obs_columns=list(spaces.labels))

    def steps(self, spaces: Spaces) -> Steps:
        """Check the log against a task's spaces, and return its transitions as learners take them."""
        if self.logged.obs.shape[1] != spaces.size:
            raise ValueError(
                f"The log has {len(self.obs_columns)} numbers for each observation, in {self.roles['obs']}, "
                f"but {spaces.observation_space} has {spaces.size}. Name its columns, in order, in obs."
            )
        logged, order = self.logged.take(self.used), space_order(self.obs_columns, spaces.labels)
        kind = np.result_type(logged.obs, np.float32)
        obs, next_obs = (x.take(order, 1).astype(kind, copy=False) for x in (logged.obs, logged.next_obs))
        self._checked(spaces.check, obs)
        self._checked(spaces.check, next_obs, "the successor of ")
        low, high, _ = spaces.entries
        if (outside := ((obs < low) | (obs > high)).mean(0) > 0.5).any():
            warnings.warn(
                f"The column {self.obs_columns[order[outside.argmax()]]!r} is mostly outside the bounds of "
                f"{spaces.observation_space}. Check the order and units of {self.roles['obs']}.",
                stacklevel=3,
            )
        next_allowed, allowed = (self._limits(spaces, x) for x in (logged.next_allowed, logged.allowed))
        logged = logged._replace(obs=obs, action=self._packed(spaces), next_obs=next_obs)
        return logged._replace(next_allowed=next_allowed, allowed=allowed)

    def _packed(self, spaces: Spaces) -> Array:
        codec, space, actions = spaces.action_codec, spaces.action_space, self.logged.action
        if actions[0].size != codec.example.size:
            raise ValueError(
                f"The log has {actions[0].size} numbers for each action, in {self.roles['action']}, "
                f"but {space} has {codec.example.size}. Name its columns, in order, in action."
            )
        if self.action_names is None:
            given = np.flatnonzero(~np.isnan(actions.reshape(len(actions), -1)).any(-1))
            if fault := _first_fault(lambda x: codec.pack(x, x.shape[:1]), actions[given]):
                cells = pd.Series(actions.tolist(), self.rows, name=str(self.roles["action"]))
                columns.refuse(cells.iloc[given[fault[0]] :], True, f"which is not an action of {space}")
            return codec.pack(actions[self.used], (len(self),))
        counts = list(map(len, self.action_names))
        if counts != np.ravel(getattr(codec, "counts", [])).tolist():
            raise ValueError(f"actions has {', '.join(map(str, counts))} entries, but the space is {space}.")
        return actions[self.used].reshape(-1, *codec.shape).astype(np.int64)

    def _limits(self, spaces: Spaces, limits: Array | None) -> Array | None:
        if limits is None:
            return None
        codec, space = spaces.action_codec, spaces.action_space
        if limits.shape[1] != codec.unlimited.size:
            raise ValueError(
                f"allowed has {limits.shape[1]} entries, but {space} needs {codec.unlimited.size}."
            )
        limits = np.where(np.isnan(limits), codec.unlimited.ravel(), limits)
        if isinstance(codec, BoxCodec):
            return self._checked(
                lambda x: codec.limits(x.swapaxes(0, 1)), limits.reshape(-1, 2, *codec.space.shape)
            )
        return self._checked(codec.limits, limits)

    def _checked(self, convert: Callable[[Array], Array], values: Array, note: str = "") -> Array:
        """Convert a value for each transition, naming the row of any that is refused."""
        try:
            return convert(values)
        except ValueError as error:
            row, cause = _first_fault(convert, values) or (0, error)
            raise ValueError(f"In {note}row {self.rows[self.used][row]}: {cause}") from None

    @property
    def chains(self) -> int:
        """How many unbroken sequences of transitions there are."""
        return int((self.logged.terminated | self.logged.truncated)[self.used].sum())

    def __len__(self) -> int:
        return int(self.used.sum())

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} in {self.chains:,} chains, from {len(self.rows):,} rows)"


def _first_fault(convert: Callable[[Array], Array], values: Array) -> tuple[int, ValueError] | None:
    """Find the first row that `convert` refuses, by halving."""
    try:
        convert(values)
    except ValueError as error:
        if (half := len(values) // 2) and (earlier := _first_fault(convert, values[:half])):
            return earlier
        later = _first_fault(convert, values[half:]) if half else None
        return (half + later[0], later[1]) if later else (0, error)
    return None


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Make columns of the index's named levels, and of an index of times."""
    index = frame.index
    if isinstance(index, pd.DatetimeIndex) and index.name is None:
        index = index.rename("timestamp")
    levels = {x: index.get_level_values(x) for x in index.names if isinstance(x, str) and x not in frame}
    return frame.assign(**levels) if levels else frame


def _actions(chosen: pd.Series, used: Array) -> Array:
    """Read a column of actions, with NaN where an unused row has none."""
    missing = columns.empty(chosen)
    columns.require(chosen, missing & used)
    try:
        return np.where(missing[:, None], np.nan, columns.numbers(chosen, used))
    except ValueError as error:
        raise ValueError(f"{error} If actions have names, list those in actions.") from None


@dataclass(frozen=True)
class _Table:
    """A table's columns, by the part that they play."""

    frame: pd.DataFrame
    roles: dict[str, Any]

    def column(self, role: str) -> pd.Series:
        return columns.column(self.frame, self.roles[role])

    def columns(self, role: str) -> list[pd.Series]:
        return [
            x for name in named(self.roles, [role]) for x in columns.by_key(columns.column(self.frame, name))
        ]

    def empty(self, role: str) -> Array:
        return np.all([columns.empty(x) for x in self.columns(role)], 0)

    def numbers(self, role: str, needed: Any = True) -> tuple[Array, list[Hashable]]:
        """Return a part's numbers, and the name of each one's column."""
        each = [(columns.numbers(x, needed), x.name) for x in self.columns(role)]
        return np.hstack([x for x, _ in each]), [name for x, name in each for _ in range(x.shape[1])]

    def flags(self, role: str, needed: Any) -> Array:
        return (
            columns.flags(self.column(role), needed)
            if role in self.roles
            else np.zeros(len(self.frame), bool)
        )

    def choices(self, actions: Sequence[Any] | None) -> tuple[list[pd.Series], list[Sequence[Any]] | None]:
        """Return the action's columns, as positions if `actions` names them, and each column's names."""
        chosen = self.columns("action")
        if actions is None:
            return chosen, None
        names = list(actions) if all(np.ndim(x) for x in actions) else [list(actions)] * len(chosen)
        if len(names) != len(chosen):
            raise ValueError(
                f"actions has {len(names)} lists, for the columns {as_list(self.roles['action'])}."
            )
        return [
            pd.Series(columns.positions(x, own), x.index, name=x.name)
            for x, own in zip(chosen, names, strict=True)
        ], names

    def ends(self, final: Array) -> tuple[Array, Array]:
        """Say where the task was over, and where an episode was cut short."""
        ended, cut, done = (self.flags(role, ~final) for role in ("terminated", "truncated", "done"))
        if "terminated" in self.roles:
            return ended, cut | (done & ~ended)
        if done.any() and "truncated" not in self.roles:
            name = self.roles["done"]
            why = (
                f"but an episode can end in two ways. Give terminated={name!r} if the task was then over, or "
                f"truncated={name!r} if it was cut short, as by a time limit (--terminated or --truncated)"
            )
            columns.refuse(self.column("done"), done, why)
        return done & ~cut, cut

    def unbroken(self, follows: Array, final: Array, max_gap: Any, time_format: str | None) -> Array:
        """Keep the links between rows that no episode, clock or count of steps breaks."""
        for labels in self.columns("episode"):
            follows = follows & ~columns.changes(labels)
        for role in ("step",) if "time" in self.roles else ("step", "date"):
            if role in self.roles:
                follows = follows & ~times.skips(self.column(role), follows)
        if "time" not in self.roles:
            if max_gap is not None:
                raise ValueError("max_gap needs a column of times. Name one (time= or --time).")
            return follows
        clock = self.column("time")
        if "date" in self.roles and "%d" in (time_format or "%d"):
            clock = times.on_date(self.column("date"), clock)
        columns.require(clock, columns.empty(clock) & ~final)
        # A final observation may repeat the time of its action.
        clock = clock.mask(final & np.append(False, ~columns.changes(clock))) if final.any() else clock
        return follows & ~times.breaks(
            clock, follows, max_gap, time_format, ordered="next_obs" not in self.roles
        )
