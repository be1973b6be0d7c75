"""A Gaussian prior for each table entry, fitted to agents that were trained on related tasks.

A source is taken to hold ``mean + level + own`` in an entry. The *level* is common to a row: one subtask's
entries for all its children in one state. It moves with the task's gain and rewards, and changes no choice.
So the prior's variance is that of the entry's *own* part. Where the sources rank the children alike, as in
navigation, it is small however much their values differ.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State, load_state
from pyro_vt.hierarchy.values import Key, TableName, Tables

AGENT_KIND = "hierarchical agent"
SWEEPS = 3
"""How often the means and the levels are fitted in turn, since each source knows other entries."""


@dataclass(frozen=True)
class TablePrior:
    """What sources say of a hierarchy's tables and gains. Fit it once to start many agents from it.

    Attributes:
        count: The number of sources.
        structure: Their method, graph and subtasks, which a target must share.
        tables: The entries' means and variances, as `Tables.state_dict` gives them.
        deviations: Each source's own part of each entry, ``(sources, entries)``; zero where it knew none.
            None in a file from release 0.1.0.
        gain: The sources' mean gain.
        gains: Each subtask's mean gain.
        mean_duration: The mean duration of their steps.
    """

    count: int
    structure: State
    tables: State
    deviations: Array | None
    gain: float
    gains: dict[str, float]
    mean_duration: float

    @classmethod
    def fit(cls, sources: Sequence[Any]) -> Self:
        """Fit a prior to trained `HierarchicalAgent` objects, or the files that they were saved to."""
        states = [_learner_state(source) for source in sources]
        if not states:
            raise ValueError("There are no sources. Give at least one trained HierarchicalAgent.")
        for index, state in enumerate(states):
            require_alike(state["structure"], states[0]["structure"], f"Source {index}", "source 0")
            if not state["rule"]["steps"]:
                raise ValueError(f"Source {index} has taken no steps. Train it with learn first.")
        rules = [state["rule"] for state in states]
        tables, deviations = pooled([state["tables"] for state in states])
        return cls(
            len(states),
            states[0]["structure"],
            tables.state_dict(),
            deviations,
            float(np.mean([rule["gain"]["value"] for rule in rules])),
            {path: float(np.mean([x["gains"][path]["value"] for x in rules])) for path in rules[0]["gains"]},
            float(np.mean([rule["clock"] / rule["steps"] for rule in rules])),
        )

    def state_dict(self) -> State:
        """Return the constructor's keywords."""
        return asdict(self)

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"TablePrior({self.count} sources, {len(self.tables['values']) - 1} entries)"


def require_alike(theirs: State, ours: State, they: str, we: str) -> None:
    """Raise unless two learners' tables mean the same."""
    for name, own in ours.items():
        if theirs[name] != own:
            raise ValueError(
                f"{they} and {we} differ in their {name}: {theirs[name]} against {own}. "
                "Tables carry over only between agents with one method, graph and lookahead."
            )


def _learner_state(source: Any) -> State:
    if isinstance(source, str | os.PathLike):
        state: State = load_state(source, AGENT_KIND)["loop"]["learner"]
    else:
        state = source.learner.state_dict() if getattr(source, "kind", None) == AGENT_KIND else {}
    if "structure" not in state:
        raise ValueError(
            f"A source must be a HierarchicalAgent with tables, or its file; got {source!r:.80}."
        )
    return state


def pooled(sources: Sequence[State]) -> tuple[Tables, Array]:
    """Return each entry's mean and variance over the sources that updated it, and their deviations."""
    entries: dict[tuple[TableName, Key], int] = {}
    records = []
    for index, state in enumerate(sources):
        own = Tables(state["alpha"])
        own.load_state_dict(state)
        records += [
            (
                index,
                entries.setdefault((name, key), len(entries)),
                own.values[at],
                own.counts[at],
                own.stays[at],
                own.alpha,
            )
            for name, table in own.entries.items()
            for key, at in table.items()
            if own.counts[at]
        ]
    source, entry, value, count, stays, alpha = map(np.array, zip(*records, strict=True))
    weight = 1 - (1 - alpha) ** count  # The share of an entry that is no longer its initial zero.
    table_of = _numbered([name for name, _ in entries])
    row_of = row_numbers(entries)
    source_row = np.unique(source * len(entries) + row_of[entry], return_inverse=True)[1]

    def sums(groups: Array, x: Array | float) -> Array:
        return np.bincount(groups, weight * x)

    level = np.zeros(len(value))
    for _ in range(SWEEPS):
        mean = sums(entry, value - level) / sums(entry, 1.0)
        level = (sums(source_row, value - mean[entry]) / sums(source_row, 1.0))[source_row]
    deviations = np.zeros((len(sources), len(entries)), np.float32)
    deviations[source, entry] = own_part = value - mean[entry] - level
    squares = own_part**2
    freedom = (1 - weight / sums(source_row, 1.0)[source_row]) * (1 - weight / sums(entry, 1.0)[entry])
    # Few sources say little of one entry's variance, so its table's counts as one more of them.
    of_table = sums(table_of[entry], squares) / np.maximum(sums(table_of[entry], freedom), 1e-9)
    variance = (sums(entry, squares) + of_table[table_of]) / (sums(entry, freedom) + 1)
    counts, exits = (
        np.ceil(np.bincount(entry, x) / len(sources)).astype(int) for x in (count, count - stays)
    )

    tables = Tables(sources[0]["alpha"])
    for at, (name, key) in enumerate(entries):
        tables.add(name, key, float(mean[at]), float(variance[at]), int(counts[at]))
        tables.new_variances[name] = float(of_table[table_of[at]])
    tables.stays[1:] = (counts - exits).tolist()
    return tables, deviations


def row_numbers(entries: Iterable[tuple[TableName, Key]]) -> Array:
    """Give one number to the entries of each row: a subtask's entries for its children in one state."""
    return _numbered([(name.part, name.caller or name.child, key) for name, key in entries])


def _numbered(labels: Sequence[Any]) -> Array:
    """Give equal labels one number, counting from zero."""
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])
