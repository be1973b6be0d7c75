"""Drawing the finite-sample study."""

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats


def plot_finite_sample(study: pd.DataFrame) -> Figure:
    """Draw the mean Bellman error against N and against distance, with 95% intervals over problems.

    Args:
        study: What `finite_sample_study` returns.

    Returns:
        A figure with one row of two panels for each method. It needs no display; call ``savefig``.
    """
    cells = study.groupby(["method", "samples", "shift"], as_index=False).agg(
        distance=("distance", "mean"), error=("error", "mean"), sem=("error", "sem"), n=("error", "size")
    )
    cells["margin"] = cells["sem"] * stats.t.ppf(0.975, cells["n"] - 1)
    methods = study["method"].unique()
    figure = Figure(figsize=(9, 3.2 * len(methods)), layout="constrained")
    panels = (("samples", "shift", "transitions, N"), ("distance", "samples", "distance to the sources"))
    for method, row in zip(
        methods, figure.subplots(len(methods), 2, sharey=True, squeeze=False), strict=True
    ):
        for axes, (x, by, label) in zip(row, panels, strict=True):
            for level, line in cells[cells["method"] == method].groupby(by):
                axes.errorbar(line[x], line["error"], line["margin"], marker="o", capsize=2, label=f"{level}")
            axes.set(xlabel=label, xscale="log" if x == "samples" else "linear", yscale="log", title=method)
            axes.legend(title=by, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        row[0].set_ylabel("expected Bellman error")
    return figure
