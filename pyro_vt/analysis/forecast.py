"""What each policy is expected to earn, as a table and as a verdict in plain words."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pyro_vt.algorithms.fvt import FVTLearner
from pyro_vt.algorithms.fvt.forecast import Estimate, Forecaster, observed
from pyro_vt.analysis.dynamics import up_to_date

LONGEST = 10_000
"""The most steps that are forecast."""
NOTABLE = 0.1
"""A note names a share of untried steps from this size."""
LIKELY = 0.95


def forecast(learner: FVTLearner, steps: int) -> pd.DataFrame:
    """Tabulate a one-run learner's sources and its deployed policy; see `Agent.forecast`."""
    if steps > LONGEST:
        raise ValueError(f"A forecast covers at most {LONGEST:,} steps, got {steps:,}.")
    deployment, sources = learner.deployment, learner.setup.sources[0]
    dynamics, known = up_to_date(learner)
    forecaster = Forecaster(dynamics, known, steps, only=learner.logged.only(0, known))
    estimates = list(map(forecaster, sources))
    estimates.append(forecaster(deployed := deployment.planned.get(0, deployment.policies[0])))

    name, against, baseline, doubt = None, None, learner.selectors[0].baseline, 1.0
    if baseline is not None:
        name, against = sources.names[baseline], estimates[baseline]
    elif learner.replay.logged:
        name, controller = "the logged controller", learner.logged.controller(0)
        real = observed(learner.replay.steps(learner.replay.logged_slots).take(0), forecaster.length)
        against = real if controller is None else forecaster(controller)
        if (
            controller is deployed is deployment.logged
        ):  # A copy ties with itself, but may trail its original.
            doubt = estimates[-1].p_better(real)
    chances = np.array([np.nan if against is None else x.p_better(against) for x in estimates])
    chances[-1] = chances[-1].clip(max=doubt)
    rows = [_interval(x) | {"p_better": p, "note": _note(x)} for x, p in zip(estimates, chances, strict=True)]
    table = pd.DataFrame(rows, pd.Index([*sources.names, "agent"], name="policy"))
    table.attrs = {"steps": steps, "deployed": deployment.name(0), "against": name}
    table.attrs |= {"baseline": against and _interval(against), "verdict": _verdict(table)}
    return table


def _interval(estimate: Estimate) -> dict[str, float]:
    margin = float(ndtri(0.95)) * estimate.std
    return {"mean": estimate.mean, "low": estimate.mean - margin, "high": estimate.mean + margin}


def _note(estimate: Estimate) -> str:
    causes = {
        "reach states never seen": estimate.new_states,
        "take actions never tried there": estimate.new_actions,
    }
    return "; ".join(
        f"{share:.0%} of its steps {cause}" for cause, share in causes.items() if share >= NOTABLE
    )


def _verdict(table: pd.DataFrame) -> str:
    agent, against = table.iloc[-1], table.attrs["against"]
    verdict = (
        f"The agent follows {table.attrs['deployed']}, and should earn {agent['mean']:.4g} in "
        f"{table.attrs['steps']:,} steps ({agent.low:.4g} to {agent.high:.4g})."
    )
    if against is None:
        return f"{verdict} There is no baseline or log to set that beside."
    if agent.p_better >= LIKELY:
        return f"{verdict} It is very likely better than {against}."
    if agent.p_better <= 1 - LIKELY:
        return f"{verdict} It is very likely worse than {against}, so keep that for now."
    remedy = " A guarded trial, or a log with some other actions, would show more." * bool(
        (table.note != "").any()
    )
    if table.attrs["deployed"] != against:
        return f"{verdict} The data do not show that it is better than {against}.{remedy}"
    if table.p_better.max() >= LIKELY:
        return f"{verdict} That is the baseline, and {table.p_better.idxmax()} is very likely better."
    return f"{verdict} That is the baseline, and the data show nothing better.{remedy}"
