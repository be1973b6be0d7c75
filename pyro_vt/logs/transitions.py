"""A log of transitions, ready to learn from."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import PathLike
from pyro_vt.logs import columns, times
from pyro_vt.logs.files import read_log
from pyro_vt.logs.roles import Names, as_list, space_order


@dataclass(frozen=True, repr=False, eq=False)
class Transitions:
    """What another controller did and earned. Make it by `from_frame` or `from_file`, for `Agent.fit`.

    Attributes:
        logged: One entry for each row of the table, with the actions as they were logged.
        used: Which rows are transitions. The last of a chain is none if its successor is unknown.
        rows: The rows' labels.
        roles: The columns that were read, under the keywords of `from_frame`.
        obs_columns: The column of each number in an observation.
        action_names: If given, logged actions are positions among these and so in the action space.
    """

    logged: Steps
    used: Array
    rows: pd.Index
    roles: dict[str, Any]
    obs_columns: list[Hashable]
    action_names: Sequence[Any] | None

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        obs: Names,
        action: Hashable,
        reward: Hashable,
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
    ) -> "Transitions":
        """Read a table whose every row has an observation, the action taken there, and what that paid.

        Args:
            frame: The table, oldest row first. The other arguments name its columns.
            obs: The observation's numbers, in the space's order. A cell may hold an array of them.
                Columns that are named after a Dict's keys may come in any order.
            action: The action as the environment takes it, or one of `actions`.
            reward: The reward that followed this row's action.
            next_obs: Where the step ended, in the order of `obs`. By default, the following row's.
            episode: A change in it breaks the chain.
            time: A gap in it breaks the chain, and so does a step backward.
            terminated: True where the task was over after this row's action.
            truncated: True where the episode was cut short after this row's action.
            duration: How long the action took, for the average-reward methods.
            allowed: One column for each action, true where it was allowed in this row's observation.
            actions: What the log calls the actions, in the order of the action space.
            max_gap: The longest interval that is no gap, such as ``"20min"``. By default 1.5 medians.
            time_format: The `strftime` format of times as text, where day and month could be confused.
        """
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"Expected a DataFrame, got {frame!r:.80}. Transitions.from_file reads files.")
        if frame.empty:
            raise ValueError("The log has no rows.")

        def numbers(names: Names) -> tuple[Array, list[Hashable]]:
            each = [(columns.numbers(columns.column(frame, name)), name) for name in as_list(names)]
            return np.hstack([x for x, _ in each]), [name for x, name in each for _ in range(x.shape[1])]

        def number(name: Hashable) -> Array:
            cells = columns.column(frame, name)
            values = columns.numbers(cells)
            columns.refuse(cells, values.shape[1] != 1, "where one number is needed")
            return values[:, 0]

        def flags(name: Hashable | None) -> Array:
            return np.zeros(len(frame), bool) if name is None else columns.flags(columns.column(frame, name))

        (here, obs_columns), paid, ended = numbers(obs), number(reward), flags(terminated)
        chosen = columns.column(frame, action)
        if actions is None and pd.api.types.is_string_dtype(chosen):
            why = "which is no action's number. If actions have names, list those in actions"
            columns.refuse(chosen, pd.to_numeric(chosen, errors="coerce").isna(), why)
        taken = number(action) if actions is None else columns.positions(chosen, actions)
        lasted = np.ones(len(frame))
        if duration is not None:
            lasted = number(duration)
            columns.refuse(columns.column(frame, duration), lasted <= 0, "which is not positive")

        follows = ~(ended | flags(truncated))[:-1]  # Whether the next row continues this one.
        if episode is not None:
            follows &= np.diff(pd.factorize(columns.column(frame, episode))[0]) == 0
        if time is not None:
            follows &= ~times.breaks(columns.column(frame, time), follows, max_gap, time_format)
        follows = np.append(follows, False)
        if next_obs is None:
            there, used = np.where(follows[:, None], np.roll(here, -1, 0), here), follows | ended
        else:
            there, used = numbers(next_obs)[0], np.ones(len(frame), bool)
            if there.shape != here.shape:
                raise ValueError(f"obs has {here.shape[1]} numbers a row, but next_obs has {there.shape[1]}.")
            follows &= (np.float32(there) == np.float32(np.roll(here, -1, 0))).all(-1)
        if not used.any():
            raise ValueError("No row of the log follows from another. Sort it by episode and then by time.")
        cut = ~ended & ~(follows & np.roll(used, -1))

        next_allowed = None
        if allowed is not None:
            masks = np.stack([flags(name) for name in as_list(allowed)], -1)
            columns.refuse(chosen, ~masks.any(-1), "where no action is allowed")
            next_allowed = np.roll(masks, -1, 0) | ~follows[:, None]
        roles = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "episode": episode}
        roles |= {"time": time, "terminated": terminated, "truncated": truncated}
        roles |= {"duration": duration, "allowed": allowed}
        logged = Steps(here, taken, paid, there, ended, cut, lasted, next_allowed)
        given = {role: name for role, name in roles.items() if name is not None}
        return cls(logged, used, frame.index, given, obs_columns, actions)

    @classmethod
    def from_file(
        cls, path: PathLike, *, decimal: str | None = None, encoding: str = "utf-8-sig", **options: Any
    ) -> "Transitions":
        """Read a CSV or Parquet file. Errors count a CSV file's rows as a spreadsheet does.

        Args:
            path: The file.
            decimal: ``"."`` or ``","``, for a CSV file whose numbers could be read either way.
            encoding: A CSV file's encoding.
            **options: As for `from_frame`. A column named after its keyword, such as ``reward`` or
                ``time``, need not be given. Nor need `obs`, if one column is left or all that are left are
                numbered, as ``x0, x1``. `next_obs` is by default their namesakes that start with ``next_``.
        """
        try:
            frame, whole = read_log(path, options, decimal, encoding)
            return cls.from_frame(frame, **whole)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def steps(self, spaces: Spaces) -> Steps:
        """Check the log against a task's spaces, and return its transitions as learners take them."""
        logged = self.logged
        if logged.obs.shape[1] != spaces.size:
            raise ValueError(
                f"The log has {logged.obs.shape[1]} numbers for each observation, in {self.roles['obs']}, "
                f"but {spaces.observation_space} has {spaces.size}. Name its columns, in order, in obs."
            )
        order = space_order(self.obs_columns, spaces.labels)
        logged = logged._replace(obs=logged.obs.take(order, 1), next_obs=logged.next_obs.take(order, 1))
        masks = None if logged.next_allowed is None else logged.next_allowed.T
        for name, each in {"actions": self.action_names, "allowed": masks}.items():
            if each is not None and len(each) != spaces.actions:
                raise ValueError(f"{name} has {len(each)} entries, but the space is {spaces.action_space}.")
        index = logged.action - (spaces.first_action if self.action_names is None else 0)
        columns.refuse(
            pd.Series(logged.action, self.rows, name=self.roles["action"]),
            ~np.isin(index, np.arange(spaces.actions)),
            f"which is not an action of {spaces.action_space}",
        )
        for packed in (logged.obs, logged.next_obs):
            self._check(spaces, packed)
        low, high, _ = spaces.entries
        if (outside := ((logged.obs < low) | (logged.obs > high)).mean(0) > 0.5).any():
            warnings.warn(
                f"The column {self.obs_columns[order[outside.argmax()]]!r} is mostly outside the bounds of "
                f"{spaces.observation_space}. Check the order and units of {self.roles['obs']}.",
                stacklevel=3,
            )
        return logged._replace(action=index.astype(np.int64)).take(self.used)

    def _check(self, spaces: Spaces, packed: Array, first: int = 0) -> None:
        """Check observations all at once, halving to find the row at fault."""
        try:
            spaces.check(packed)
        except ValueError as error:
            if len(packed) == 1:
                raise ValueError(f"In row {self.rows[first]}: {error}") from None
        else:
            return
        half = len(packed) // 2
        self._check(spaces, packed[:half], first)
        self._check(spaces, packed[half:], first + half)

    @property
    def chains(self) -> int:
        """How many unbroken sequences of transitions there are."""
        return int((self.logged.terminated | self.logged.truncated)[self.used].sum())

    def __len__(self) -> int:
        return int(self.used.sum())

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} in {self.chains:,} chains, from {len(self.rows):,} rows)"
