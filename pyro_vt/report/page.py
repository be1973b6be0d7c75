"""An experiment's results as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_vt import plots
from pyro_vt.analysis.diagnosis import movement_finding, residuals_finding
from pyro_vt.core import display as markup
from pyro_vt.core.display import PALETTE, as_text, axes, element
from pyro_vt.core.storage import PathLike, atomic
from pyro_vt.experiments.results import Results
from pyro_vt.report.tables import improvement_table, score_table

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(results: Results, path: PathLike) -> Path:
    """Write the page atomically, and return its path."""
    title = f"Transfer on {results.config['family']['name']}"
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"{element('title', title)}<style>{style}</style>"
    )
    body = "\n".join(
        [element("h1", title), *_comparison(results), *_diagnostics(results), *_configuration(results)]
    )
    with atomic(path) as temporary:
        page = f'<!doctype html>\n<html lang="en"><head>{head}</head>\n<body>{body}</body></html>\n'
        temporary.write_text(page, encoding="utf-8")
    return Path(path)


def _picture(draw: Callable[..., Any], description: str, size: tuple[float, float] = (5.8, 3.2)) -> str:
    figure = Figure(figsize=size, layout="constrained")
    draw(ax=figure.subplots())
    with io.BytesIO() as file:
        figure.savefig(file, format="png", dpi=130)
        data = base64.b64encode(file.getvalue()).decode()
    caption = element("figcaption", description)
    return f'<figure><img alt="A plot" src="data:image/png;base64,{data}">{caption}</figure>'


def _wide(table: str) -> str:
    return f'<div class="wide">{table}</div>'


def _comparison(results: Results) -> Iterator[str]:
    config = results.config
    yield element(
        "p",
        f"{config['runs']} runs of {config['steps']:,} steps, seed {config['seed']}. Each run has its own "
        "task and sources, the same for every method.",
    )
    if results.from_scratch:
        yield f"<ul>{''.join(element('li', line) for line in results.verdict().splitlines())}</ul>"
    if missing := int(results.scores().isna().sum(axis=None)):
        yield element("p", f"{missing} of the planned runs failed or are not done, and are left out.")
    if results.episodes.empty:
        return
    yield element("h2", "Learning curves")
    yield _picture(results.plot, "The mean over runs, with its 95% interval.", (9, 4))
    yield element("h2", "Scores")
    yield element(
        "p",
        f"A run's score gives each step its episode's {results.measure.replace('_', ' ')}, and averages. "
        "The interquartile mean leaves out the best and worst quarters of the runs. Brackets hold 95% "
        "intervals: by the bootstrap for it, and by Student's t for the means.",
    )
    yield _wide(score_table(results))
    yield _picture(partial(_scores, results), "Each run's score.", (9, 0.9 + 0.35 * len(results.methods)))
    if len(results.methods) > 1:
        yield element("h2", "Probability of improvement")
        yield element(
            "p",
            "How often the row's method scores above the column's on the same run, with a 95% bootstrap "
            "interval. A tie counts a half. With under ten runs the intervals are too narrow.",
        )
        yield _wide(improvement_table(results))


def _scores(results: Results, ax: Axes) -> None:
    scores = results.scores()
    for index, method in enumerate(scores):
        heights = index + np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1]
        axes(ax).plot(
            scores[method], heights, "o", color=PALETTE[index % len(PALETTE)], alpha=0.7, markersize=5
        )
    ax.set_yticks(range(scores.shape[1]), [as_text(method) for method in scores])
    ax.set(xlabel="Score", ylim=(scores.shape[1] - 0.5, -0.5))


def _diagnostics(results: Results) -> Iterator[str]:
    yield element("h2", "Diagnostics")
    if results.diagnostics.empty:
        yield element("p", "None of these methods keeps a posterior.")
        return
    yield element("p", "The posterior at the end of a run. Each figure is the median over runs.")
    for method, own in results.diagnostics.groupby("method", sort=False):
        figures = own.drop(columns=["method", "run"]).median().dropna().to_dict()
        residuals = residuals_finding(figures)
        yield element("h3", method)
        shares = results.trust[results.trust.method == method].groupby("run").trust
        yield markup.facts(
            {
                "Sources": f"The most trusted source holds {shares.max().median():.0%} of a run's trust, and "
                f"{max(1 - shares.sum().median(), 0):.0%} goes to no source.",
                "Movement": movement_finding(figures).text,
                "Residuals" + " (!)" * residuals.flagged: residuals.text,
            }
        )
        recorded = results.metrics[results.metrics.method == method].dropna(axis=1, how="all")
        yield '<div class="pair">'
        if "trust/0" in recorded:
            run = int(recorded.run.min())
            yield _picture(
                partial(plots.trust, results, method=method, run=run), f"Trust in the sources, in run {run}."
            )
        if "elbo" in recorded:
            yield _picture(partial(plots.elbo, results, method=method), "The ELBO's terms, median over runs.")
        yield "</div>"


def _configuration(results: Results) -> Iterator[str]:
    yield element("h2", "Configuration")
    yield f"<details><summary>config.toml</summary>{element('pre', tomli_w.dumps(results.config))}</details>"
