"""Results for people and other programs: CSV and JSON, a notebook's tables, and a page of HTML."""

import base64
import io
import json
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_vt import plots
from pyro_vt.analysis.diagnosis import movement_finding, residuals_finding
from pyro_vt.core import display as markup
from pyro_vt.core.display import PALETTE, as_text, axes, element
from pyro_vt.core.storage import FORMAT_VERSION, PathLike, atomic
from pyro_vt.experiments.config import plain
from pyro_vt.experiments.measures import improvements, interquartile_means

Results = Any
"""A `vt.Results`, whose own module imports this one."""

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_tables(results: Results, folder: Path) -> None:
    """Write ``summary.json``, ``curves.png``, and the tables that have rows as CSV."""
    for name in ("episodes", "evaluations", "trust", "unfinished"):
        if len(table := getattr(results, name)):
            _write_csv(table, folder / f"{name}.csv")
    if results.unfinished.empty:
        (folder / "unfinished.csv").unlink(missing_ok=True)
    summary = {
        "format_version": FORMAT_VERSION,
        "measure": results.measure,
        "methods": _rows(results.table()),
        "steps": _rows(results.steps()),
    }
    if baselines := results.baselines:
        summary["gains"] = {"over": baselines[0], "methods": _rows(results.gains(baselines[0]))}
    with atomic(folder / "summary.json") as path:
        path.write_text(
            json.dumps(summary | {"runs": results.runs}, indent=1, default=plain), encoding="utf-8"
        )
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    results.plot(figure.subplots())
    with atomic(folder / "curves.png") as path:
        figure.savefig(path, dpi=130)


def _rows(table: pd.DataFrame) -> object:
    """Give the rows by their labels, with null for NaN."""
    return json.loads(table.to_json(orient="index", double_precision=15))


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write atomically. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = [name for name in table if pd.api.types.is_string_dtype(table[name])]
    safe = {name: table[name].str.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True) for name in text}
    with atomic(path) as temporary:
        table.assign(**safe).to_csv(temporary, index=False, lineterminator="\n")


def _with_interval(estimate: float, low: float, high: float, form: str = ".3f") -> str:
    return f"{estimate:{form}}" + ("" if np.isnan(low) else f" [{low:{form}}, {high:{form}}]")


def _score_table(results: Results) -> str:
    """Tabulate each method's scores in HTML."""
    middle = interquartile_means(results.scores())
    rows = [
        [
            method,
            _with_interval(*middle.loc[method]),
            *(
                _with_interval(row[x], row[x] - row[f"{x}_margin"], row[x] + row[f"{x}_margin"])
                for x in ("score", "final")
            ),
            f"{row.seconds_per_run:.2f}",
        ]
        for method, row in results.table().iterrows()
    ]
    return markup.table(
        ["Method", "Score, interquartile mean", "Score, mean", "Final return", "Seconds per run"], rows
    )


def _improvement_table(results: Results) -> str:
    """Tabulate `improvements` in HTML, a row and a column for each method."""
    found, methods = improvements(results.scores()), results.methods
    cells = {pair: _with_interval(row.estimate, row.low, row.high, ".2f") for pair, row in found.iterrows()}
    return markup.table(["", *methods], [[a, *(cells.get((a, b), "") for b in methods)] for a in methods])


def results_html(results: Results) -> str:
    """Give the scores with their intervals, and the paired comparisons."""
    parts = [_score_table(results)]
    if len(results.methods) > 1:
        parts += [
            markup.element("p", "How often the row beats the column on the same task:"),
            _improvement_table(results),
        ]
    title = f"{results.config['runs']} runs of {results.config['steps']:,} steps, with 95% intervals"
    return markup.card(title, *parts)


def write_report(results: Results, path: PathLike) -> Path:
    """Write the page atomically, and return its path."""
    title = f"Transfer on {results.config['family']['name']}"
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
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
    if results.baselines:
        yield f"<ul>{''.join(element('li', line) for line in results.verdict().splitlines())}</ul>"
    if missing := int(results.scores().isna().to_numpy().sum()):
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
    yield _wide(_score_table(results))
    yield _picture(partial(_scores, results), "Each run's score.", (9, 0.9 + 0.35 * len(results.methods)))
    if len(results.methods) > 1:
        yield element("h2", "Probability of improvement")
        yield element(
            "p",
            "How often the row's method scores above the column's on the same run, with a 95% bootstrap "
            "interval. A tie counts a half. With under ten runs the intervals are too narrow.",
        )
        yield _wide(_improvement_table(results))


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
