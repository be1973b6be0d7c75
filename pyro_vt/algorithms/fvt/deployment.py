"""The policy that `predict`, `evaluate` and `export` follow, kept as a source that no longer changes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vt.algorithms.fvt.advice import Advice
from pyro_vt.algorithms.fvt.returns import SPREAD, Context, Policies
from pyro_vt.algorithms.fvt.selection import Selector
from pyro_vt.algorithms.fvt.values import ValueBelief
from pyro_vt.core.source import Source
from pyro_vt.core.storage import State
from pyro_vt.models import CorrectedQ, Ensemble


class Deployment:
    """Turns each run's deployed policy and its challenger into sources.

    Attributes:
        policies: One for each run: a source, the mean of several, or a snapshot of the correction.
        challengers: Each run's latest snapshot, or None.
    """

    def __init__(self, belief: ValueBelief, selectors: Sequence[Selector]) -> None:
        self.belief, self.selectors, self.sources = belief, selectors, belief.advisers.setup.sources
        self.policies = [self._blend(run) for run in range(len(selectors))]
        self.challengers: list[Source | None] = [None] * len(selectors)

    def renew(self, run: int) -> None:
        """Follow a run's selector, which has deployed a blend or its challenger."""
        challenger = self.challengers[run] if self.selectors[run].deployed.frozen[0] else None
        self.policies[run] = challenger or self._blend(run)

    def trial_values(self, run: int, advice: Advice) -> Tensor:
        """Give the values ``(actions,)`` of the snapshot that a run is trying, from the sources' advice."""
        selector = self.selectors[run]
        deployed = selector.deployed.frozen[0] and selector.deployed.trained[0] == selector.acting.trained[0]
        snapshot = ((None if deployed else self.challengers[run]) or self.policies[run]).q_network
        assert isinstance(snapshot.q, CorrectedQ)
        assert advice.learned is not None
        inputs = snapshot.q.inputs(*(x[run, None].cpu() for x in (advice.inputs, *advice.learned)))
        return snapshot.q.combine(snapshot.weights, *inputs)[0]

    def snapshot(self, run: int, policy: Policies, weights: Any, **parts: Any) -> Source:
        """Copy a run's Q-function to the CPU, with these weights and any stored `parts`."""
        assert isinstance(self.belief.q, CorrectedQ)
        q = self.belief.q.of_run(run)
        parts = {name: x for name, x in vars(q).items() if isinstance(x, Tensor)} | parts
        parts = {name: x if x is None else torch.as_tensor(x).cpu() for name, x in parts.items()}
        name = f"the correction after {policy.trained[0]:,} transitions"
        # A run whose weights overflowed is refused when it acts, and must not stop the others here.
        return Source(name, replace(q, **parts), torch.as_tensor(weights).cpu().nan_to_num())

    def _blend(self, run: int) -> Source:
        chosen = [
            self.sources[run][i] for i in np.flatnonzero(self.selectors[run].deployed.members[0]).tolist()
        ]
        if len(chosen) == 1:
            return chosen[0]
        q, weights = Ensemble(tuple(x.q for x in chosen), "mean"), torch.cat([x.weights for x in chosen])
        return Source(f"the mean of {', '.join(x.name for x in chosen)}", q, weights)

    def without_trials(self, contexts: Mapping[int, Context]) -> None:
        """Deploy from the transitions alone, in runs that have had no trial to go by.

        A policy qualifies only if they show what its actions do. The correction must also lead by as much as
        returns usually differ, since its estimate of its own value is hopeful.
        """
        runs = [run for run, selector in enumerate(self.selectors) if not len(selector.record)]
        if not runs or not isinstance(self.belief.q, CorrectedQ):
            return
        iteration = self.belief.iteration()
        blends = [selector.favourite(contexts[run]) for run, selector in enumerate(self.selectors)]
        for run in np.flatnonzero(~iteration.covers(self._uncorrected(blends))).tolist():
            blends[run] = self.selectors[run].deployed
        optimal = iteration.mean + iteration.shift
        leads = iteration.covers(optimal) * (
            iteration.value(optimal) - iteration.value(self._uncorrected(blends))
        )
        for run in runs:
            selector, context = self.selectors[run], contexts[run]
            if leads[run] > SPREAD * context.scale:
                selector.deployed = selector.snapshot(context)
                self.policies[run] = self.snapshot(run, selector.deployed, optimal[0, run])
            elif blends[run] is not selector.deployed:
                selector.deployed = blends[run]
                self.renew(run)

    def _uncorrected(self, blends: list[Policies]) -> Tensor:
        """Give the weights ``(1, runs, size)`` of blends as they are, without the network."""
        trusts = self.belief.basis.trusts(np.vstack([blend.members for blend in blends]))[:, :-1]
        return self.belief.tensor(np.pad(trusts, [(0, 0), (0, self.belief.q.size - trusts.shape[1])]))[None]

    def _parts(self, source: Source | None, policy: Policies) -> State:
        if source is None or not policy.frozen[0]:
            return {}
        return {name: getattr(source.q, name) for name in self.belief.basis.fitted} | {
            "weights": source.weights
        }

    def state_dict(self) -> State:
        """Return the snapshots' own parts."""
        each = zip(self.policies, self.challengers, self.selectors, strict=True)
        return {"snapshots": [[self._parts(a, x.deployed), self._parts(b, x.challenger)] for a, b, x in each]}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`, after the selectors'."""
        for run, (deployed, challenger) in enumerate(state["snapshots"]):
            selector = self.selectors[run]
            self.policies[run] = (
                self.snapshot(run, selector.deployed, **deployed) if deployed else self._blend(run)
            )
            self.challengers[run] = (
                self.snapshot(run, selector.challenger, **challenger) if challenger else None
            )
