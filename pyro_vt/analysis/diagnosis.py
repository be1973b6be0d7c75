"""What an agent believes and how far to credit it, in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass
from textwrap import fill

from pyro_vt.algorithms.posterior import PosteriorLearner
from pyro_vt.analysis.belief import Belief
from pyro_vt.analysis.figures import figures_of
from pyro_vt.analysis.fit import guide_khat, relative_width
from pyro_vt.analysis.wording import (
    Finding,
    guide_finding,
    movement_finding,
    residuals_finding,
    sources_finding,
)
from pyro_vt.core import display as markup

KHAT_MOST_DIMENSIONS = 100
"""Beyond this, k-hat condemns even a guide whose deviations are each just 10% too small."""
KHAT_MOST_TRANSITIONS = 2_000


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The outcome of `Agent.diagnose`. Print it, or let a notebook show it.

    Attributes:
        findings: Answers under ``sources``, ``movement``, ``residuals`` and ``guide``.
        figures: The numbers behind them.
        trust: The reliance on each source, most first.
    """

    findings: Mapping[str, Finding]
    figures: Mapping[str, float]
    trust: Mapping[str, float]

    @property
    def flagged(self) -> list[str]:
        """The topics that call for attention."""
        return [topic for topic, finding in self.findings.items() if finding.flagged]

    def _rows(self) -> dict[str, str]:
        return {topic.capitalize() + " (!)" * x.flagged: x.text for topic, x in self.findings.items()}

    def __repr__(self) -> str:
        rows = self._rows().items()
        return "\n".join(
            fill(text, 100, initial_indent=f"{topic:15}", subsequent_indent=" " * 15) for topic, text in rows
        )

    def _repr_html_(self) -> str:
        return markup.card("Diagnosis", markup.facts(self._rows()))


def diagnose(learner: PosteriorLearner, trust: Mapping[str, float], khat: bool | None) -> Diagnosis:
    """Examine a one-run learner; see `Agent.diagnose`."""
    figures = {name: float(values[0]) for name, values in figures_of(learner).items()}
    findings = {"sources": sources_finding(trust), "movement": movement_finding(figures)}
    if not learner.replay.total:
        nothing = Finding("Nothing to judge by: the agent has seen no transitions yet.")
        return Diagnosis(findings | {"residuals": nothing, "guide": nothing}, figures, trust)
    belief = Belief(learner)
    dimensions = sum(site["value"].numel() for site in belief.particles.latent.values())
    figures["width"] = relative_width(belief)
    skipped = ""
    if figures["width"] == 0 or khat is False:
        skipped = "PSIS k-hat was not computed."
    elif dimensions > KHAT_MOST_DIMENSIONS and not khat:
        skipped = f"PSIS k-hat is left out: in {dimensions:,} dimensions it fails even good guides."
    elif len(learner.replay) > KHAT_MOST_TRANSITIONS and not khat:
        skipped = "PSIS k-hat reads the whole replay, which is long; diagnose(khat=True) computes it."
    else:
        figures["khat"] = guide_khat(belief)
    findings |= {
        "residuals": residuals_finding(figures),
        "guide": guide_finding(figures, skipped, learner.model.psi, getattr(learner, "sampled", "")),
    }
    return Diagnosis(findings, figures, trust)
