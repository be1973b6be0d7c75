"""What an experiment found."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_vt.core.settings import require_known
from pyro_vt.core.storage import PathLike
from pyro_vt.experiments import measures
from pyro_vt.experiments.chunks import load_chunk
from pyro_vt.experiments.folder import stored_config

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVE_POINTS = 300

_OUTCOMES = {"length": int, "return": float, "discounted_return": float}
_COLUMNS: dict[str, dict[str, type]] = {
    "episodes": {"end_step": int, **_OUTCOMES},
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
    folder: Path | None

    @classmethod
    def load(cls, folder: PathLike) -> "Results":
        """Read the folder that an experiment wrote, warning if it is not complete. No code is run."""
        folder = Path(folder)
        config = stored_config(folder)
        paths = folder.glob("chunks/[0-9]*-[0-9]*.safetensors")
        chunks = [load_chunk(x) for x in sorted(paths, key=lambda x: tuple(map(int, x.stem.split("-"))))]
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
        """What scores and curves average: ``discounted_return``, or ``reward_per_step`` given a window."""
        return "reward_per_step" if self.config["family"].get("window") else "discounted_return"

    @property
    def _measured(self) -> pd.DataFrame:
        return self.episodes.assign(reward_per_step=self.episodes["return"] / self.episodes.length)

    def scores(self, at: int | None = None) -> pd.DataFrame:
        """Return the score over the first `at` steps (by default all): a row per run, a column per method."""
        steps = self.config["steps"]
        if at is not None and not 1 <= at <= steps:
            raise ValueError(f"at must be between 1 and the experiment's {steps} steps, got {at}.")
        scores = measures.scores(self._measured, at or steps, self.measure).unstack("method")
        return scores.reindex(index=pd.RangeIndex(self.config["runs"], name="run"), columns=self.methods)

    @property
    def from_scratch(self) -> list[str]:
        """The labels of the methods that learn from scratch, the best scoring first."""
        scratch = [
            label
            for label, entry in self.config["methods"].items()
            if entry["method"] in ("nt", "ddqn") and entry.get("start") != "source"
        ]
        return list(self.scores()[scratch].mean().dropna().sort_values(ascending=False).index)

    def gains(self, over: str | None = None, at: int | None = None) -> pd.DataFrame:
        """Compare each other method with one, run by run.

        Args:
            over: Its label. By default the best of the methods that learn from scratch.
            at: Score only the first so many steps.

        Returns:
            By method: the mean ``gain`` in score, its 95% ``margin``, the runs in which the method is
            ``ahead``, and the ``runs`` that both finished.
        """
        if over is None and not self.from_scratch:
            raise ValueError("No method learns from scratch. Run ddqn too, or name a method to compare with.")
        over = self.from_scratch[0] if over is None else over
        require_known(over, self.methods, "label")
        scores = self.scores(at)
        paired = scores.drop(columns=over).sub(scores[over], axis=0)
        gain, margin = measures.mean_and_margin(paired)
        columns = {"gain": gain, "margin": margin, "ahead": (paired > 0).sum(), "runs": paired.count()}
        return pd.DataFrame(columns, index=paired.columns)

    def verdict(self) -> str:
        """Say, in a line for each method, whether it beats learning from scratch and by how much.

        The text is empty for an experiment with neither sources nor a method that learns from scratch.
        """
        scratch, lines = self.from_scratch, []
        if not scratch:
            advice = "To learn whether transfer helps, add a method that learns from scratch: ddqn."
            return advice if any(run["sources"] for run in self.runs) else ""
        for label, gain, margin, ahead, runs in self.gains().drop(scratch[1:]).itertuples():
            finding = "helps" if gain > margin else "hurts" if gain < -margin else "makes no clear difference"
            lines.append(
                f"{label} {finding}: {gain:+.3f} ± {margin:.3f} in score over learning from scratch "
                f"({scratch[0]}), ahead in {ahead} of {runs} runs."
                if runs > 1
                else f"{label} needs at least two runs to be compared with {scratch[0]}."
            )
        return "\n".join(lines) or "Every method here learns from scratch."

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
        return pd.concat(frames, ignore_index=True)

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

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the learning curves with their 95% intervals."""
        from pyro_vt.core.display import learning_curves

        last, window = self.config["family"]["curve_episodes"], self.config["family"].get("window")
        if window:
            return learning_curves(self.curves(), f"Reward per step, last {last * window:,} steps", ax=ax)
        return learning_curves(self.curves(), f"Discounted return, last {last} episodes", ax=ax)

    def report(self, path: PathLike | None = None) -> Path:
        """Write curves, comparisons and diagnostics as one page, by default ``report.html`` in `folder`."""
        from pyro_vt.report.page import write_report

        return write_report(self, path or Path(self.folder or "", "report.html"))

    def _repr_html_(self) -> str:
        from pyro_vt.report.tables import results_html

        return results_html(self)

    def __repr__(self) -> str:
        return self.table().to_string(float_format="{:.3f}".format)
