"""How the package's objects show themselves in a notebook."""

from typing import TYPE_CHECKING, Any

from pyro_vt.inspection import markup
from pyro_vt.inspection.wording import short

if TYPE_CHECKING:
    from pyro_vt.agents.base import BaseAgent
    from pyro_vt.core.history import History
    from pyro_vt.sources.sources import Sources

LATEST_EPISODES = 10


def sources_html(sources: "Sources") -> str:
    """List the members with their sizes, scores and tasks."""
    members = sources.table().dropna(axis="columns", how="all").map(short)
    title = f"{len(sources)} sources" + (f" from the family {sources.family}" if sources.family else "")
    return markup.card(title, members.to_html(max_rows=20, border=0, escape=True))


def _progress(history: "History") -> dict[str, object]:
    episodes = history.episodes
    rows: dict[str, object] = {"Steps": f"{history.steps:,}", "Episodes": f"{len(episodes):,}"}
    if count := min(max(len(episodes) // 2, 1), len(episodes), LATEST_EPISODES):
        first, last = (part.discounted_return.mean() for part in (episodes.head(count), episodes.tail(count)))
        rows["Discounted return"] = f"{first:.3g} over the first {count}, {last:.3g} over the latest {count}"
    return rows


def history_html(history: "History") -> str:
    """Say how much has happened, and how the returns have changed."""
    names = dict.fromkeys(name.partition("/")[0] for name in history.metrics.columns[3:])
    rows = _progress(history) | ({"Metrics": ", ".join(names)} if names else {})
    return markup.card(f"History of {history.method}", markup.facts(rows))


def agent_html(agent: "BaseAgent") -> str:
    """Describe the task, the progress and any posterior, with the settings folded away."""
    rows: dict[str, object] = {"Task": getattr(getattr(agent.env, "spec", None), "id", agent.spaces)}
    rows |= _progress(agent.history)
    if (guide := getattr(agent.learner, "guide", None)) is not None:
        posterior: Any = agent
        name = short(getattr(guide, "inner", guide)).partition("(")[0]
        rows["Posterior"] = f"{name} over {posterior.model.q.size:,} weights"
        trusted = list(posterior.trust().items())[:3]
        rows["Most trusted"] = ", ".join(f"{source} ({share:.0%})" for source, share in trusted)
    settings = {"seed": agent.seed, "gamma": agent.gamma} | agent.settings
    folded = markup.facts({name: short(value) for name, value in settings.items()})
    title = f"{type(agent).__name__}: {agent.history.method}"
    return markup.card(title, markup.facts(rows), f"<details><summary>Settings</summary>{folded}</details>")
