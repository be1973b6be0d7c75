"""Value tables that hold only the entries in use."""

from typing import NamedTuple

import numpy as np

from pyro_vt.core.storage import State

Key = tuple[int, ...]
ZERO = 0
"""An entry that belongs to no table and is always zero."""

_COLUMNS = ("values", "variances", "counts", "stays")


class TableName(NamedTuple):
    """Which part of whose value a table holds.

    Attributes:
        part: ``"V"`` for what an action itself earns, ``"C"`` for what its caller earns afterwards, or
            ``"E"`` for what is earned once the caller has ended.
        caller: The calling subtask; empty for ``"V"``, which callers share.
        child: The action or subtask called.
    """

    part: str
    caller: str
    child: str


class Tables:
    """All the tables of a task graph. An entry is a position in flat lists, given out on first use.

    Args:
        alpha: The step size.

    Attributes:
        entries: For each table, the entry of each key.
        values: The estimate in each entry.
        counts: How often each entry has been updated.
        stays: For a ``C`` entry, how many of those times its child left the caller's variables unchanged.
        variances: The doubt about each entry, which only a prior gives it. An update is a Kalman step with
            the gain `alpha`, and so leaves ``1 - alpha`` of it.
        total: The sum of `values`.
        new_variances: The variance that each table's new entries start with; zero by default.
    """

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self.entries: dict[TableName, dict[Key, int]] = {}
        self.values = [0.0]
        self.counts = [0]
        self.stays = [0]
        self.variances = [0.0]
        self.total = 0.0
        self.new_variances: dict[TableName, float] = {}

    def __len__(self) -> int:
        return len(self.values) - 1

    def find(self, table: TableName, key: Key) -> int:
        """Return an entry, or `ZERO` if it was never used."""
        return self.entries.get(table, {}).get(key, ZERO)

    def entry(self, table: TableName, key: Key) -> int:
        """Return an entry, adding it if it is new."""
        return self.find(table, key) or self.add(table, key, variance=self.new_variances.get(table, 0.0))

    def add(
        self, table: TableName, key: Key, value: float = 0.0, variance: float = 0.0, count: int = 0
    ) -> int:
        """Add an entry, and return it."""
        entry = self.entries.setdefault(table, {})[key] = len(self.values)
        self.values.append(value)
        self.variances.append(variance)
        self.counts.append(count)
        self.stays.append(0)
        self.total += value
        return entry

    def update(self, entry: int, target: float) -> None:
        """Move an entry towards a target."""
        self.counts[entry] += 1
        self.variances[entry] *= 1 - self.alpha
        change = self.alpha * (target - self.values[entry])
        self.values[entry] += change
        self.total += change

    def state_dict(self) -> State:
        """Return each table's keys and entries, and the columns."""
        tables = [
            {
                "name": list(name),
                "keys": np.array(list(rows), np.int64),
                "entries": np.array([*rows.values()]),
            }
            for name, rows in self.entries.items()
        ]
        columns = {name: np.array(getattr(self, name)) for name in _COLUMNS}
        new = [[list(name), variance] for name, variance in self.new_variances.items()]
        return {"tables": tables, "alpha": self.alpha, "total": self.total, "new_variances": new, **columns}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`, but for the step size."""
        self.entries = {
            TableName(*table["name"]): dict(
                zip(map(tuple, table["keys"].tolist()), table["entries"].tolist(), strict=True)
            )
            for table in state["tables"]
        }
        self.total = state["total"]
        self.new_variances = {TableName(*name): variance for name, variance in state["new_variances"]}
        for name in _COLUMNS:
            setattr(self, name, state[name].tolist())
