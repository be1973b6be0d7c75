"""Our curves in numbers, beside the paper's."""

import math

import numpy as np
import pandas as pd

from pyro_vt.experiments import measures
from pyro_vt.experiments.family import Family
from pyro_vt.experiments.results import Results
from pyro_vt.reproduce.preset import Figure, Published

SLACK = 1.25
"""A method keeps up with the paper if it reaches the threshold within this multiple of the paper's step."""


def comparison(figure: Figure, curves: pd.DataFrame, ceiling: float | None = None) -> pd.DataFrame:
    """Summarise each method's curve (``method, step, mean, margin``) in one row.

    The columns are ``final`` and its 95% ``margin``; ``reached``, the first step at the threshold,
    infinite for never; ``paper_final``, ``paper_reached`` and ``keeps_up`` where values were
    published; and ``share_of_ceiling`` where `ceiling` is given.
    """
    rows = []
    for label, curve in curves.groupby("method", sort=False):
        final, margin = curve["mean"].iloc[-1], curve.margin.iloc[-1]
        paper = figure.published.get(str(label))
        row = {"method": label, "paper_final": paper and paper.final, "final": final, "margin": margin}
        reached = math.inf
        if figure.threshold is not None:
            reached = min(curve.step[curve["mean"] >= figure.threshold], default=math.inf)
            row |= {"paper_reached": paper and (paper.reached or math.inf), "reached": reached}
        row["share_of_ceiling"] = ceiling and final / ceiling
        row["keeps_up"] = paper and keeps_up(paper, reached, final + np.nan_to_num(margin))
        rows.append(row)
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def keeps_up(paper: Published, reached: float, upper: float) -> bool:
    """Say whether we reach the threshold nearly as early, or our final interval reaches the paper's value."""
    return bool(upper >= paper.final or (paper.reached is not None and reached <= SLACK * paper.reached))


def ceiling_of(family: Family, results: Results) -> float | None:
    """Return the mean score of the sources that solved the runs' own targets, if each has one."""
    scored = [source for source in family.pool or () if source.score is not None and source.task]
    scores = [next((x.score for x in scored if x.task == run["task"]), None) for run in results.runs]
    return None if None in scores else float(np.mean(np.array(scores)))


def by_gradient_step(results: Results) -> pd.DataFrame:
    """Return the curves with ``step`` counting updates.

    A method with the setting ``episodes`` makes one update after so many episodes, and its curve
    holds their mean return, for as many updates as every run has made. Others update after every step.
    """
    curves, frames = results.curves(), []
    for label, settings in results.config["methods"].items():
        if "episodes" not in settings:
            frames.append(curves[curves.method == label])
            continue
        own = results.episodes[results.episodes.method == label]
        updates = own.groupby("run").cumcount() // settings["episodes"]
        batches = own.groupby([own.run, updates]).discounted_return.agg(["mean", "size"])
        whole = batches["mean"][batches["size"] == settings["episodes"]].unstack().dropna(axis="columns")
        mean, margin = measures.mean_and_margin(whole)
        frames.append(pd.DataFrame({"method": label, "step": whole.columns, "mean": mean, "margin": margin}))
    return pd.concat(frames, ignore_index=True)
