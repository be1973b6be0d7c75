"""What an experiment found."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd

from pyro_vt.core.settings import require_known
from pyro_vt.core.storage import PathLike
from pyro_vt.experiments import measures
from pyro_vt.experiments.config import Measure
from pyro_vt.experiments.folder import chunk_files, load_chunk, stored_config

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVE_POINTS = 300
SIMPLE_METHODS = ("bandit", "mean", "gpi", "ft", "ft-greedy", "nt", "ddqn")
"""The alternatives that anyone could write, which a verdict compares the other methods with."""

_OUTCOMES = {"length": int, "return": float, "discounted_return": float}
_COLUMNS: dict[str, dict[str, type]] = {
    "episodes": {"end_step": int, **_OUTCOMES},
    "cuts": {"end_step": int},
    "windows": {"end_step": int, "length": int, "return": float},
    "metrics": {"step": int},
    "evaluations": {"step": int, "episode": int, **_OUTCOMES},
    "trust": {"source": int, "trust": float},
    "diagnostics": {},
    "unfinished": {"step": int, "failed": bool, "cause": str, "traceback": str},
}


@dataclass(frozen=True, repr=False)
class Results:
    """The outcome of `pyro_vt.run`.

    Attributes:
        config: The resolved configuration.
        episodes: ``method, run, end_step, length, return, discounted_return``.
        metrics: The learners' diagnostics by ``method, run, step``.
        runs: Each run's ``task`` and the names of its ``sources``.
        seconds: Processor time by method.
        evaluations: The greedy policy's episodes, if the experiment had ``eval_every``:
            ``method, run, step, episode, length, return, discounted_return``.
        trust: How far each run relied on each source in the end, for the methods that say:
            ``method, run, source, trust``.
        unfinished: Runs that failed or that a callback stopped: ``method, run, step, failed, cause,
            traceback``. A failed run is in no other table.
        diagnostics: The final posteriors' movement and TD errors by ``method, run``; see `Agent.diagnose`.
        cuts: ``method, run, end_step`` of the episodes that an interruption or the end of a run cut short.
            Their returns are unknown, so only reward per step counts them.
        windows: For runs in which no episode ended: ``method, run, end_step, length, return`` of equal parts.
        folder: Where the results are stored, if they are.
    """

    config: Mapping[str, Any]
    episodes: pd.DataFrame
    metrics: pd.DataFrame
    runs: list[dict[str, Any]]
    seconds: Mapping[str, float]
    evaluations: pd.DataFrame
    trust: pd.DataFrame
    unfinished: pd.DataFrame
    diagnostics: pd.DataFrame
    cuts: pd.DataFrame
    windows: pd.DataFrame
    folder: Path | None

    @classmethod
    def load(cls, folder: PathLike) -> Results:
        """Read the folder that an experiment wrote, warning if it is not complete. No code is run."""
        folder = Path(folder)
        config = stored_config(folder)
        chunks = [load_chunk(path) for path in chunk_files(folder)]
        if not chunks:
            raise ValueError(f"The experiment in {folder} has finished no runs. Its command continues it.")
        done, planned = sum(len(chunk["runs"]) for chunk in chunks), config["runs"] * len(config["methods"])
        if done < planned:
            warnings.warn(f"{folder} has {done} of {planned} runs. Its command does the rest.", stacklevel=2)

        def table(name: str) -> pd.DataFrame:
            kinds = {"run": int, **_COLUMNS[name]}
            parts = [pd.DataFrame(x[name]).assign(method=x["label"]) for x in chunks if x[name]]
            whole = pd.concat(parts or [pd.DataFrame(columns=["method", *kinds])], ignore_index=True)
            return whole[["method", *whole.columns.drop("method")]].astype(kinds)

        tables = {name: table(name) for name in _COLUMNS}
        runs = {run["run"]: run for chunk in chunks for run in chunk["runs"]}
        trust = tables["trust"]
        trust["source"] = [runs[run]["sources"][at] for run, at in zip(trust.run, trust.source, strict=True)]
        seconds = {own: sum(x["seconds"] for x in chunks if x["label"] == own) for own in config["methods"]}
        return cls(config, runs=[runs[run] for run in sorted(runs)], seconds=seconds, folder=folder, **tables)

    @property
    def methods(self) -> list[str]:
        """The labels, in the experiment's order."""
        return list(self.config["methods"])

    @property
    def measure(self) -> str:
        """What scores and curves average: ``discounted_return``, ``return`` or ``reward_per_step``."""
        endless = self.config["family"].get("window") or (
            len(self.windows) and _among(self.episodes, self.windows, "run").all()
        )
        return self.config.get("measure") or ("reward_per_step" if endless else "discounted_return")

    def with_measure(self, measure: Measure) -> Results:
        """Return the same results with another `measure`, such as the undiscounted ``"return"``."""
        require_known(measure, get_args(Measure), "measure")
        return replace(self, config={**self.config, "measure": measure})

    @property
    def _measured(self) -> pd.DataFrame:
        """The rows that `measure` is taken from."""
        if self.measure != "reward_per_step":
            return self.episodes[~_among(self.episodes, self.cuts, "run", "end_step")]
        parts = [self.episodes[~_among(self.episodes, self.windows, "run")], self.windows]
        rows = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
        return rows.assign(reward_per_step=rows["return"] / rows.length)

    def steps(self) -> pd.DataFrame:
        """Count each method's environment steps, over all runs that did not fail.

        Returns:
            Those of ``learning``, the ``overtime`` beyond them that finished the last episodes, and those of
            ``evaluation``.
        """
        taken = self.episodes.groupby(["method", "run"]).length.sum()
        learning = taken.clip(upper=self.config["steps"])
        columns = {
            "learning": learning.groupby("method").sum(),
            "overtime": (taken - learning).groupby("method").sum(),
            "evaluation": self.evaluations.groupby("method").length.sum(),
        }
        index = pd.Index(self.methods, name="method")
        return pd.DataFrame({name: x.reindex(index, fill_value=0) for name, x in columns.items()})

    def scores(self, at: int | None = None) -> pd.DataFrame:
        """Return the score over the first `at` steps (by default all): a row per run, a column per method."""
        steps = self.config["steps"]
        if at is not None and not 1 <= at <= steps:
            raise ValueError(f"at must be between 1 and the experiment's {steps} steps, got {at}.")
        scores = measures.scores(self._measured, at or steps, self.measure).unstack("method")
        return scores.reindex(index=pd.RangeIndex(self.config["runs"], name="run"), columns=self.methods)

    @property
    def baselines(self) -> list[str]:
        """The labels of the simple alternatives, the best scoring first."""
        simple = [label for label, x in self.config["methods"].items() if x["method"] in SIMPLE_METHODS]
        return list(self.scores()[simple].mean().dropna().sort_values(ascending=False, kind="stable").index)

    @property
    def from_scratch(self) -> list[str]:
        """Those of the `baselines` that use no sources."""
        entries = {label: self.config["methods"][label] for label in self.baselines}
        return [k for k, x in entries.items() if x["method"] in ("nt", "ddqn") and x.get("start") != "source"]

    def gains(self, over: str | None = None, at: int | None = None) -> pd.DataFrame:
        """Compare each other method with one, run by run.

        Args:
            over: Its label. By default the best of the `baselines`.
            at: Score only the first so many steps.

        Returns:
            By method: the mean ``gain`` in score, its 95% ``margin``, the runs in which the method is
            ``ahead``, and the ``runs`` that both finished.
        """
        if over is None and (over := next(iter(self.baselines), None)) is None:
            raise ValueError(
                "No method is a simple baseline. Run bandit too, or name a method to compare with."
            )
        require_known(over, self.methods, "label")
        scores = self.scores(at)
        paired = scores.drop(columns=over).sub(scores[over], axis=0)
        gain, margin = measures.mean_and_margin(paired)
        columns = {"gain": gain, "margin": margin, "ahead": (paired > 0).sum(), "runs": paired.count()}
        return pd.DataFrame(columns, index=paired.columns)

    def verdict(self) -> str:
        """Say whether each method beats the best simple alternative, and by how much it beats the others.

        Where all methods are `baselines`, those that use sources are each compared with the rest.
        """
        baselines, scratch, lines = self.baselines, self.from_scratch, []
        gains = {label: self.gains(label) for label in baselines}
        judged = [x for x in self.methods if x not in baselines] or [x for x in baselines if x not in scratch]
        for label in judged:
            if not (others := [x for x in baselines if x != label]):
                continue
            best, *rest = others
            gain, margin, ahead, runs = gains[best].loc[label]
            if runs < 2:
                lines.append(f"{label} needs at least two runs to be compared with {best}.")
                continue
            finding = "helps" if gain > margin else "hurts" if gain < -margin else "makes no clear difference"
            what = "learning from scratch" if set(others) <= set(scratch) else "the best simple alternative"
            further = [f"{gains[x].gain[label]:+.3f} ± {gains[x].margin[label]:.3f} over {x}" for x in rest]
            lines.append(
                f"{label} {finding}: {gain:+.3f} ± {margin:.3f} in score over {what} ({best}), "
                f"ahead in {ahead:.0f} of {runs:.0f} runs{'; ' * bool(rest)}{', '.join(further)}."
            )
        if scratch and not judged:
            lines.append("Every method here learns from scratch.")
        methods = [entry["method"] for entry in self.config["methods"].values()]
        if any(run["sources"] for run in self.runs) and "bandit" not in methods:
            lines.append("To learn whether a method beats choosing among the sources, add the method bandit.")
        return "\n".join(lines)

    def most_trusted(self) -> pd.DataFrame:
        """Name each run's most trusted source: ``method, run, source, trust, task``."""
        best = self.trust.loc[self.trust.dropna().groupby(["method", "run"], sort=False).trust.idxmax()]
        tasks = {run["run"]: run["task"] for run in self.runs}
        return best.assign(task=[tasks[run] for run in best.run]).reset_index(drop=True)

    def curves(self) -> pd.DataFrame:
        """Return the mean `measure` of the latest episodes: ``method, step, mean, margin``."""
        steps = np.unique(np.linspace(0, self.config["steps"], CURVE_POINTS + 1)[1:].round().astype(int))
        last = self.config["family"]["curve_episodes"]
        frames = []
        for label, own in self._measured.groupby("method", sort=False):
            by_run = [
                measures.trailing_returns(run, steps, last, self.measure) for _, run in own.groupby("run")
            ]
            mean, margin = measures.mean_and_margin(by_run)
            # Until every run has ended an episode, the mean would hold only the quickest ones.
            mean = np.where(np.isnan(by_run).any(0), np.nan, mean)
            frames.append(pd.DataFrame({"method": label, "step": steps, "mean": mean, "margin": margin}))
        return pd.concat(
            frames or [pd.DataFrame(columns=["method", "step", "mean", "margin"])], ignore_index=True
        )

    def table(self) -> pd.DataFrame:
        """Give each method's score and final curve value with 95% margins, and its time per run."""
        score, margin = measures.mean_and_margin(self.scores())
        final = self.curves().groupby("method").tail(1).set_index("method").reindex(self.methods)
        columns = {
            "score": score,
            "score_margin": margin,
            "final": final["mean"],
            "final_margin": final.margin,
        }
        seconds = pd.Series(self.seconds) / self.config["runs"]
        return pd.DataFrame(
            {**columns, "seconds_per_run": seconds}, index=pd.Index(self.methods, name="method")
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the learning curves with their 95% intervals."""
        from pyro_vt.core.display import learning_curves

        last, window = self.config["family"]["curve_episodes"], self.config["family"].get("window")
        if self.measure == "reward_per_step" and len(self.windows):
            window = self.windows.length.max()
        span = f"{last * window:,} steps" if window else f"{last} episodes"
        return learning_curves(
            self.curves(), f"{self.measure.replace('_', ' ').capitalize()}, last {span}", ax=ax
        )

    def report(self, path: PathLike | None = None) -> Path:
        """Write curves, comparisons and diagnostics as one page, by default ``report.html`` in `folder`."""
        from pyro_vt.experiments.report import write_report

        return write_report(self, path or Path(self.folder or "", "report.html"))

    def _repr_html_(self) -> str:
        from pyro_vt.experiments.report import results_html

        return results_html(self)

    def __repr__(self) -> str:
        return self.table().to_string(float_format="{:.3f}".format)


def _among(rows: pd.DataFrame, others: pd.DataFrame, *keys: str) -> Any:
    """Say which of the `rows` share their method and these `keys` with one of the `others`."""
    if others.empty:
        return np.zeros(len(rows), bool)
    own, theirs = (pd.MultiIndex.from_frame(table[["method", *keys]]) for table in (rows, others))
    return own.isin(theirs)
