"""What an experiment found."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_vt.core.storage import FORMAT_VERSION, PathLike, atomic, load_state, require_version
from pyro_vt.experiments import measures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVE_POINTS = 300


@dataclass(frozen=True, repr=False)
class Results:
    """The outcome of `pyro_vt.run`.

    Attributes:
        config: The resolved configuration.
        episodes: ``method, run, end_step, length, return, discounted_return``.
        metrics: The learners' diagnostics by ``method, run, step``.
        runs: Each run's ``task`` and the names of its ``sources``.
        seconds: Processor time by method.
    """

    config: Mapping[str, Any]
    episodes: pd.DataFrame
    metrics: pd.DataFrame
    runs: list[dict[str, Any]]
    seconds: Mapping[str, float]

    @classmethod
    def from_chunks(cls, config: Mapping[str, Any], paths: Iterable[Path]) -> "Results":
        """Join saved chunks, which are in order of method and run."""
        chunks = [load_state(path, "chunk") for path in paths]

        def table(name: str) -> pd.DataFrame:
            parts = [pd.DataFrame({"method": x["label"], **x[name]}) for x in chunks if x[name]]
            return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["method", "run"])

        labels = list(config["methods"])
        runs = [run for chunk in chunks if chunk["label"] == labels[0] for run in chunk["runs"]]
        seconds = {label: sum(x["seconds"] for x in chunks if x["label"] == label) for label in labels}
        return cls(config, table("episodes"), table("metrics"), runs, seconds)

    @classmethod
    def load(cls, folder: PathLike) -> "Results":
        """Read the folder that an experiment wrote."""
        folder = Path(folder)
        config = tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))
        require_version(config["format_version"])
        paths = sorted(folder.glob("chunks/[0-9]*"), key=lambda path: tuple(map(int, path.stem.split("-"))))
        return cls.from_chunks(config, paths)

    @property
    def methods(self) -> list[str]:
        """The labels, in the experiment's order."""
        return list(self.config["methods"])

    def scores(self, at: int | None = None) -> pd.DataFrame:
        """Return the score over the first `at` steps (by default all): a row per run, a column per method."""
        return measures.scores(self.episodes, at or self.config["steps"]).unstack("method")[self.methods]

    def curves(self) -> pd.DataFrame:
        """Return the mean of the latest episodes' discounted returns: ``method, step, mean, margin``."""
        steps = np.unique(np.linspace(0, self.config["steps"], CURVE_POINTS + 1)[1:].round().astype(int))
        last = self.config["family"]["curve_episodes"]
        frames = []
        for label, own in self.episodes.groupby("method", sort=False):
            by_run = [measures.trailing_returns(run, steps, last) for _, run in own.groupby("run")]
            mean, margin = measures.mean_and_margin(by_run)
            # Until every run has ended an episode, the mean would hold only the quickest ones.
            mean = np.where(np.isnan(by_run).any(0), np.nan, mean)
            frames.append(pd.DataFrame({"method": label, "step": steps, "mean": mean, "margin": margin}))
        return pd.concat(frames, ignore_index=True)

    def table(self) -> pd.DataFrame:
        """Give each method's score and final curve value with 95% margins, and its time per run."""
        score, margin = measures.mean_and_margin(self.scores())
        final = self.curves().groupby("method").tail(1).set_index("method")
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
        from pyro_vt.plots.curves import learning_curves

        return learning_curves(self.curves(), self.config["family"]["curve_episodes"], ax=ax)

    def write(self, folder: Path) -> None:
        """Write ``episodes.csv``, ``summary.json`` and ``curves.png``."""
        from matplotlib.figure import Figure

        with atomic(folder / "episodes.csv") as path:
            self.episodes.to_csv(path, index=False)
        methods = json.loads(self.table().to_json(orient="index"))
        summary = {"format_version": FORMAT_VERSION, "methods": methods, "runs": self.runs}
        with atomic(folder / "summary.json") as path:
            path.write_text(json.dumps(summary, indent=1, default=lambda x: x.tolist()), encoding="utf-8")
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        self.plot(figure.subplots())
        with atomic(folder / "curves.png") as path:
            figure.savefig(path, dpi=130)

    def __repr__(self) -> str:
        return self.table().to_string(float_format="{:.3f}".format)
