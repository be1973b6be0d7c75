"""The posterior over table entries beside its prior: trust in the sources, a diagnosis, and draws for ArviZ.

As in the prior, only differences within a row count, since a shift common to a row changes no choice.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse, special

from pyro_vt.analysis.diagnosis import LEAST_COVERAGE, Diagnosis, Finding, sources_finding
from pyro_vt.analysis.inference_data import container
from pyro_vt.core.agent import BaseAgent
from pyro_vt.core.spaces import Array
from pyro_vt.hierarchy.prior import TablePrior, row_numbers
from pyro_vt.hierarchy.values import TableName, Tables

NAMING = [*TableName._fields, "key"]
DEFAULT_ENTRIES = 100
LEAST_LEARNED = 0.5
"""The prior is judged by the entries in which the agent's own updates have at least this weight."""
NO_VARIANCE = 1e-18


class TableBelief:
    """Compares an agent's tables with the prior that they began as. Arrays run over the prior's entries.

    Attributes:
        learned: The weight of the agent's own updates in each entry.
        moves: How far each entry has moved, apart from its row's shift.
        informative: Whether an entry has a prior variance and has been updated, as has another in its row.
    """

    def __init__(self, tables: Tables, prior: TablePrior) -> None:
        self.tables, self.prior, self.start = tables, prior, Tables(tables.alpha)
        self.start.load_state_dict(prior.tables)
        known = slice(1, len(self.start) + 1)  # The agent's own entries come after these.
        self.variances = np.array(self.start.variances[known])
        self.learned = 1 - (1 - tables.alpha) ** np.subtract(tables.counts[known], self.start.counts[known])
        labels = {at: (name, key) for name, table in self.start.entries.items() for key, at in table.items()}
        rows = row_numbers([labels[at] for at in sorted(labels)])
        self._rows = sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
        self.moves = self._centred(np.subtract(tables.values[known], self.start.values[known]))
        updated = self.learned > 0
        self.informative = (
            updated & (updated @ self._rows.T @ self._rows > 1) & (self.variances > NO_VARIANCE)
        )

    def _centred(self, x: Array) -> Array:
        """Subtract each row's mean over the entries that the agent has updated; ``(..., entries)``."""
        weights = np.maximum(self.learned @ self._rows.T, np.finfo(float).tiny)
        return x - ((x * self.learned) @ self._rows.T / weights) @ self._rows

    def trust(self) -> dict[str, float]:
        """Share each row among the sources by their likelihoods, and average where they disagree."""
        if self.prior.deviations is None:
            raise ValueError(
                "This agent's prior was saved by pyro-vt 0.1.0, which kept nothing of each source apart. "
                "Only an agent built from the sources themselves can say which it resembles."
            )
        weights = self.learned * self.informative
        errors = (self.moves - self._centred(self.prior.deviations)) ** 2 / (self.variances + NO_VARIANCE)
        by_row = special.softmax(-0.5 * (weights * errors) @ self._rows.T, axis=0)
        disagreement = (weights * self.variances) @ self._rows.T
        shares = np.average(by_row, axis=1, weights=disagreement if disagreement.any() else None)
        return {f"source-{at}": float(shares[at]) for at in np.argsort(-shares, kind="stable")}

    def _known_trust(self) -> dict[str, float]:
        return {} if self.prior.deviations is None else self.trust()

    def diagnose(self) -> Diagnosis:
        """See `HierarchicalAgent.diagnose`."""
        trust = self._known_trust()
        findings = {"sources": sources_finding(trust)} if trust else {}
        figures = {
            "entries": float(len(self.start)),
            "entries_updated": float(np.count_nonzero(self.learned)),
            "entries_new": float(np.count_nonzero(self.tables.counts[len(self.start) + 1 :])),
        }
        findings["movement"] = Finding(
            "The agent has updated {entries_updated:,.0f} of the prior's {entries:,.0f} entries, and "
            "{entries_new:,.0f} that no source knew. An entry's deviation is what remains of the prior's: "
            "it leaves out the noise of the updates.".format(**figures)
        )
        judged = self.informative & (self.learned >= LEAST_LEARNED)
        if not (self.variances > NO_VARIANCE).any():
            findings["prior"] = Finding("The sources do not differ, so the prior is a copy with no spread.")
        elif not judged.any():
            findings["prior"] = Finding("Too few updates to check the prior against.")
        else:
            surprise = abs(self.moves[judged]) / np.sqrt(self.variances[judged])
            figures |= {"moved": float(np.median(surprise)), "coverage": float(np.mean(surprise <= 1.96))}
            text = (
                "The entries learned here lie a median of {moved:.2f} prior standard deviations from the "
                "prior's mean, and {coverage:.0%} are within its 95% interval.".format(**figures)
            )
            fails = figures["coverage"] < LEAST_COVERAGE
            advice = " The prior is too narrow for this task: add sources that are more like it."
            findings["prior"] = Finding(text + advice * fails, fails)
        return Diagnosis(findings, figures, trust)

    def to_arviz(self, agent: BaseAgent, entries: pd.DataFrame | None, draws: int) -> Any:
        """See `HierarchicalAgent.to_arviz`."""
        both = self.tables.frame().merge(self.start.frame(), "left", NAMING, suffixes=("", "_prior"))
        if entries is None:
            both["updated"] = both.updates > both.updates_prior
            both = both.sort_values(["updated", "std_prior"], ascending=False).head(DEFAULT_ENTRIES)
        elif isinstance(entries, pd.DataFrame) and set(NAMING) <= set(entries):
            both = entries[NAMING].drop_duplicates().merge(both)
        else:
            raise ValueError(f"entries must be rows of agent.tables(), got {entries!r:.80}.")
        if both.empty:
            raise ValueError("entries names none of this agent's. Choose rows of agent.tables().")
        names = both[NAMING].to_numpy().tolist()
        unknown = [self.start.new_variances.get(TableName(*name[:3]), 0.0) ** 0.5 for name in names]
        both = both.fillna({"mean_prior": 0.0, "std_prior": pd.Series(unknown, both.index)})
        labels = [" ".join(filter(None, map(str, name))) for name in names]
        rng = np.random.default_rng(agent.learner.setup.seeds[0].integer("table draws"))
        axes = {"chain": [0], "draw": np.arange(draws), "entry": labels}

        def drawn(suffix: str) -> xr.Dataset:
            values = rng.normal(both["mean" + suffix], both["std" + suffix], (1, draws, len(both)))
            return xr.Dataset({"value": (tuple(axes), values)}, axes)

        trust = self._known_trust()
        constants = xr.Dataset(
            {"updates": ("entry", both.updates.to_numpy()), "trust": ("source", list(trust.values()))},
            {"entry": labels, "source": list(trust)},
        )
        groups = {"posterior": drawn(""), "prior": drawn("_prior"), "constant_data": constants}
        return container(agent, groups, "independent Gaussian draws: R-hat and ESS say nothing of them")
