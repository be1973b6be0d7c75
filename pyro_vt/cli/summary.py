"""What ``run`` prints: the scores, whether transfer helps, and from which source."""

from typing import TYPE_CHECKING

import typer

from pyro_vt.cli.output import print_table
from pyro_vt.core.display import short

if TYPE_CHECKING:
    from pyro_vt.experiments.results import Results

RUNS_SHOWN = 10


def print_results(results: "Results") -> None:
    """Print the table of methods, the verdict, and the sources that the first method relied on."""
    rows = [
        [str(label), _interval(score, score_margin), _interval(final, final_margin), f"{seconds:.2f}"]
        for label, score, score_margin, final, final_margin, seconds in results.table().itertuples()
    ]
    config, measure = results.config, results.measure.replace("_", " ")
    title = f"{config['runs']} runs of {config['steps']:,} steps: {measure}, with 95% intervals"
    print_table(title, ["method", "score", "final", "seconds per run"], rows)
    if verdict := results.verdict():
        typer.echo(verdict)
    best = results.most_trusted()
    if len(best):
        label = best.method[0]
        rows = [
            [str(row.run), _task(row.task), row.source, f"{row.trust:.2f}"]
            for row in best[best.method == label].head(RUNS_SHOWN).itertuples()
        ]
        title = f"The source that {label} trusts most, by run (all are in trust.csv)"
        print_table(title, ["run", "task", "source", "trust"], rows)


def _interval(mean: float, margin: float) -> str:
    return f"{mean:.3f} ± {margin:.3f}".removesuffix(" ± nan").replace("nan", "-")


def _task(task: dict[str, object]) -> str:
    return ", ".join(f"{name}={short(value)}" for name, value in task.items())[:100]
