"""The ``fit`` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pyro_vt.cli.options import Assignments, Seed, given
from pyro_vt.cli.output import holds, print_table, require_ours

if TYPE_CHECKING:
    from pyro_vt.agent import Agent

Origin = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCES",
        help="Source files, SB3 .zip archives or a built-in set; or an agent to go on with.",
    ),
]


def _columns(text: str) -> Any:
    return typer.Option(metavar="A,B,...", help=text)


def _column(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=text)


def fit(
    sources: Origin,
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="A CSV or Parquet file with a row for each step.")
    ],
    out: Annotated[Path, typer.Option(help="The agent's file to write.")],
    obs: Annotated[
        list[str] | None, _columns("The observation, in order, unless that is obs_0, obs_1...")
    ] = None,
    action: Annotated[str, _column("The action taken.")] = "action",
    reward: Annotated[str, _column("What that action paid.")] = "reward",
    next_obs: Annotated[list[str] | None, _columns("Where it led. By default the next row.")] = None,
    episode: Annotated[str | None, _column("A change in it breaks the chain.")] = None,
    time: Annotated[str | None, _column("A gap in it breaks the chain.")] = None,
    terminated: Annotated[str | None, _column("True where the task ended.")] = None,
    truncated: Annotated[str | None, _column("True where an episode was cut short.")] = None,
    duration: Annotated[str | None, _column("How long the action took.")] = None,
    allowed: Annotated[list[str] | None, _columns("For each action, whether it was allowed.")] = None,
    actions: Annotated[list[str] | None, _columns("What the log calls the actions, in order.")] = None,
    max_gap: Annotated[str | None, typer.Option(help="The longest interval that is no gap: 20min.")] = None,
    time_format: Annotated[str | None, typer.Option(help="Such as '%d/%m/%Y %H:%M'.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if it is in doubt.")] = None,
    encoding: Annotated[str, typer.Option(help="A CSV file's encoding.")] = "utf-8-sig",
    method: Annotated[str | None, typer.Option(help="A method, or your own package:Class.")] = None,
    seed: Seed = None,
    assignments: Assignments = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an agent at OUT.")] = False,
) -> None:
    """Make an agent from sources and a log, and say which sources explain the log."""
    from pyro_vt.logs.transitions import Transitions

    require_ours(out, "agent")
    if out.exists() and not overwrite:
        raise ValueError(
            f"{out} holds an agent, which may have learned since. Add --overwrite to replace it."
        )
    agent = _agent(sources, given(method=method, seed=seed), assignments or [])
    lists = {"obs": obs, "next_obs": next_obs, "allowed": allowed, "actions": actions}
    logged = Transitions.from_file(
        log,
        action=action,
        reward=reward,
        episode=episode,
        time=time,
        terminated=terminated,
        truncated=truncated,
        duration=duration,
        max_gap=max_gap,
        time_format=time_format,
        decimal=decimal,
        encoding=encoding,
        **{role: _split(names) for role, names in lists.items()},
    )
    agent.fit(logged)
    agent.save(out)
    read = "; ".join(
        f"{role} = {x if isinstance(x, str) else ', '.join(x)}" for role, x in logged.roles.items()
    )
    typer.echo(f"Columns: {read}")
    typer.echo(f"Fitted {agent.history.method} to {len(logged):,} transitions in {logged.chains:,} chains.")
    if hasattr(agent.learner, "trust"):
        trust = agent.trust()
        rows = [[name, f"{share:.3f}"] for name, share in trust.items()]
        rows.append(["(none of them)", f"{max(1 - sum(trust.values()), 0):.3f}"])
        print_table("Which sources explain the log", ["source", "trust"], rows)
    typer.echo(f"The agent is in {out}")


def _agent(sources: list[str], options: dict[str, Any], assignments: list[str]) -> "Agent":
    """Load the agent that `sources` names, or make one from them."""
    from pyro_vt.agent import Agent
    from pyro_vt.experiments.config import override
    from pyro_vt.experiments.source_files import load_sources

    if len(sources) == 1 and holds(sources[0], "agent"):
        if options or assignments:
            raise ValueError(
                f"{sources[0]} is an agent, which keeps its settings: drop --method, --seed and --set."
            )
        return Agent.load(sources[0])
    override(options, *assignments)
    solved, settings = load_sources(sources), options.pop("settings", {})
    return Agent(solved.spaces, solved, **{"seed": 0} | options | settings)


def _split(names: list[str] | None) -> list[str] | None:
    """Take one option with commas, or the option repeated, when a name may hold commas itself."""
    return [name.strip() for name in names[0].split(",")] if names and len(names) == 1 else names or None
