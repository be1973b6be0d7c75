"""From figures to verdicts in plain words."""

import math
from collections.abc import Mapping
from typing import NamedTuple

KHAT_LIMIT = 0.7
WIDTH_FACTOR = 1.4
RESIDUAL_FACTOR = 2.0


class Finding(NamedTuple):
    """One answer, and whether it calls for attention."""

    text: str
    flagged: bool = False


def sources_finding(trust: Mapping[str, float]) -> Finding:
    """Name the sources relied on, given their shares in falling order."""
    shares, unspent = list(trust.values()), max(1 - sum(trust.values()), 0)
    rest = f" {unspent:.0%} of its trust goes to no source." if unspent >= 0.005 else ""
    if len(shares) > 1 and max(shares) < 1.25 * min(shares) and unspent < 0.5:
        return Finding(f"The agent relies on all {len(shares)} sources about alike.{rest}")
    leaders = ", ".join(f"{name} ({share:.0%})" for name, share in list(trust.items())[:3] if share >= 0.005)
    if unspent >= 0.5:
        return Finding(
            f"The agent has mostly let go of its sources.{rest}" + (leaders and f" It keeps {leaders}.")
        )
    return Finding(f"The agent relies most on {leaders or 'no single source'}.{rest}")


def movement_finding(figures: Mapping[str, float]) -> Finding:
    """Say how far the posterior has moved and contracted."""
    text = (
        f"The weights have moved {figures['weights_moved']:.2f} prior standard deviations from the prior's "
        f"mean, and their spread is {_percent(figures['weights_spread'])} of the prior's"
    )
    within = figures.get("weights_spread_in_component")
    text += "." if within is None else f" ({_percent(within)} within the leading component)."
    if within is not None and within <= 1 < figures["weights_spread"]:
        text += " The spread has grown because the posterior's components disagree."
    if "values_moved" in figures:
        text += (
            f" At visited states, Q-values have moved by {figures['values_moved']:.2g}, and their standard "
            f"deviation is {figures['values_std']:.2g}, against {figures['values_prior_std']:.2g} "
            "under the prior."
        )
    return Finding(text)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def residuals_finding(figures: Mapping[str, float]) -> Finding:
    """Judge the TD errors against the size that the model expects of them."""
    ratio = figures["residual_ratio"]
    text = (
        f"TD errors (root mean square {figures['residual']:.2g}) are {ratio:.1f} times the size that the "
        f"model expects, and {figures['coverage']:.0%} lie within its 95% interval."
    )
    if not ratio <= RESIDUAL_FACTOR:
        advice = "The agent is overconfident: its standard deviations understate its errors."
        return Finding(f"{text} {advice} Noisy transitions cause this, as does a task not yet learned.", True)
    if ratio < 1 / RESIDUAL_FACTOR:
        return Finding(f"{text} The agent is more cautious than its errors call for.")
    return Finding(
        f"{text} That size is within a factor of {RESIDUAL_FACTOR:g}, which is no cause for alarm."
    )


def guide_finding(figures: Mapping[str, float], skipped: str, psi: float, sampled: str) -> Finding:
    """Judge the guide by its width and k-hat. `skipped` says why k-hat is missing, if it is."""
    width = figures["width"]
    flagged = not 1 / WIDTH_FACTOR <= width <= WIDTH_FACTOR
    if width == 0:
        sentences = ["The guide is too narrow: it is a single point, and says nothing of uncertainty."]
    elif math.isnan(width):
        sentences = ["The guide's width cannot be judged, as it does not sit on a peak of the posterior."]
    else:
        verdict = (
            "has about the right width" if not flagged else "is too narrow" if width < 1 else "is too wide"
        )
        sentences = [f"The guide {verdict}: {width:.2f} times what the posterior's curvature calls for."]
        if flagged:
            sentences.append("More updates, or larger steps on its covariance, would bring it nearer.")
    if (khat := figures.get("khat")) is None:
        sentences.append(skipped)
    elif khat == -math.inf:
        sentences.append(
            "Its density matches the posterior's wherever it draws, so PSIS k-hat has no tail to fit."
        )
    elif khat <= KHAT_LIMIT:
        sentences.append(f"PSIS k-hat is {khat:.2f}, within the limit of {KHAT_LIMIT}.")
    else:
        flagged = True
        sentences.append(
            f"PSIS k-hat is {khat:.2f}, above the limit of {KHAT_LIMIT}: it misses part of the posterior."
        )
    if flagged and psi < 1:
        sentences.append(f"With psi = {psi:g} the updates do not aim at exactly this posterior.")
    if sampled:
        sentences.append(f"It is trained by sampled SVI, as {sampled}.")
    sentences.append("No check here can see a mode that the guide never visits.")
    return Finding(" ".join(sentences), flagged)
