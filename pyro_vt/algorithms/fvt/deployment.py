"""The policy that `predict`, `evaluate` and `export` follow, kept as a source that no longer changes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vt.algorithms.fvt.advice import Advice
from pyro_vt.algorithms.fvt.lookahead import LookAhead
from pyro_vt.algorithms.fvt.planning import PlannedPolicy
from pyro_vt.algorithms.fvt.returns import AS_IT_IS, CORRECTED, LOOKING_AHEAD, SPREAD, Context, Policies, same
from pyro_vt.algorithms.fvt.selection import Selector
from pyro_vt.algorithms.fvt.values import ValueBelief
from pyro_vt.core.learner import Follower
from pyro_vt.core.memory import Memory, actions_of, follower
from pyro_vt.core.source import Network, Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import MLP, CorrectedQ, Ensemble

COPY = "a copy of the logged controller"


class Deployment:
    """Turns each run's deployed policy and its challenger into sources.

    Attributes:
        policies: One for each run: a source, the mean of several, the logged controller's copy, or a snapshot
            of the correction.
        planned: By run, the look-ahead that improves on that policy, where one is deployed.
        challengers: Each run's latest snapshot, of the correction or the look-ahead, or None.
        logged: The copy of the logged controller, or None.
    """

    def __init__(
        self, belief: ValueBelief, selectors: Sequence[Selector], ahead: Sequence[LookAhead]
    ) -> None:
        self.belief, self.selectors, self.sources = belief, selectors, belief.advisers.setup.sources
        self.ahead, self.spaces = ahead, belief.advisers.spaces
        self.logged: Source | None = None
        self.policies = [self.blend(run, selector.deployed) for run, selector in enumerate(selectors)]
        self.planned: dict[int, PlannedPolicy] = {}
        self.challengers: list[Source | PlannedPolicy | None] = [None] * len(selectors)

    def name(self, run: int) -> str:
        """Say what a run has deployed."""
        return "a look-ahead around " * (run in self.planned) + self.policies[run].name

    def add_logged(self, logged: Source) -> None:
        """Take a newer copy of the logged controller, in place of any that is deployed."""
        for run, policy in enumerate(self.policies):
            if policy is self.logged:
                self.policies[run] = logged
                if run in self.planned:
                    self.planned[run] = replace(self.planned[run], source=logged)
            if isinstance(planned := self.challengers[run], PlannedPolicy) and planned.source is self.logged:
                self.challengers[run] = replace(planned, source=logged)
        self.logged = logged
        for ahead in self.ahead:
            ahead.logged = self.logged

    def challenge(self, run: int) -> None:
        """Take the snapshot that a run's selector is about to try."""
        selector = self.selectors[run]
        if selector.challenger.kind[0] == CORRECTED:
            self.challengers[run] = self.snapshot(run, selector.challenger, self.belief.mean()[run])
        else:
            self.challengers[run] = planned = self.ahead[run].snapshot(self.blend(run, selector.challenger))
            selector.acting = selector.challenger = self._around(run, selector.challenger, planned)

    def renew(self, run: int) -> None:
        """Follow a run's selector, which has deployed a blend or its challenger."""
        self._follow(run, self.challengers[run] if self.selectors[run].deployed.frozen[0] else None)

    def _follow(self, run: int, policy: Source | PlannedPolicy | None) -> None:
        if isinstance(policy, PlannedPolicy):
            self.look_ahead(run, policy)
        else:
            self.policies[run] = policy or self.blend(run, self.selectors[run].deployed)
            self.planned.pop(run, None)

    def look_ahead(self, run: int, planned: PlannedPolicy) -> None:
        """Deploy a snapshot of the look-ahead."""
        self.planned[run], self.policies[run], selector = planned, planned.source, self.selectors[run]
        selector.deployed = self._around(run, selector.deployed, planned).fixed()

    def _around(self, run: int, policy: Policies, planned: PlannedPolicy) -> Policies:
        """Describe a look-ahead by the source that it follows, which rollouts may have changed."""
        own = [x is planned.source for x in (*self.sources[run], self.logged)]
        return policy._replace(members=np.eye(len(own))[[own.index(True)]]) if any(own) else policy

    def _memory(self, run: int, policy: Policies) -> Memory | None:
        return self.belief.advisers.memories.of.get((run, int(policy.members.argmax())))

    def actions(self, run: int, obs: Array, allowed: Array | None) -> Array:
        """Give a run's packed actions for `obs` ``(n, size)``."""
        memory = self._memory(run, self.selectors[run].deployed)
        if run in self.planned:
            return self.planned[run].actions(obs, allowed, memory)
        return actions_of(self.policies[run], self.spaces, obs, allowed, memory)

    def trial_action(self, run: int, obs: Array, allowed: Array | None) -> Array:
        """Give the action ``(1, ...)`` of the look-ahead's snapshot that a run is trying, in its `obs`."""
        planned, memory = self.challengers[run], self._memory(run, self.selectors[run].challenger)
        assert isinstance(planned, PlannedPolicy)
        return planned.actions(obs[run, None], None if allowed is None else allowed[run, None], memory)

    def follower(self) -> Follower:
        """Follow what is deployed now, with memories that nothing else shares."""
        return follower(self.policies, self.spaces, {run: x.actions for run, x in self.planned.items()})

    def trial_values(self, run: int, advice: Advice) -> Tensor:
        """Give the values ``(actions,)`` of the snapshot that a run is trying, from the sources' advice."""
        selector = self.selectors[run]
        source = (
            self.policies[run] if same(selector.acting, selector.deployed)[0, 0] else self.challengers[run]
        )
        assert isinstance(source, Source)
        snapshot = source.q_network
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

    def blend(self, run: int, policy: Policies) -> Source:
        """Give the source, or the mean of several, that a policy starts from."""
        options: list[Any] = [*self.sources[run], self.logged]
        chosen = [options[i] for i in np.flatnonzero(policy.members[0]).tolist()]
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
                self.planned.pop(run, None)
            elif blends[run] is not selector.deployed:
                selector.deployed = blends[run]
                self.renew(run)

    def outearns(self, run: int, other: Source) -> bool:
        """Say whether value iteration shows that a deployed blend of Q-values earns more than a policy."""
        deployed, window = self.selectors[run].deployed, self.belief.window
        if deployed.kind[0] != AS_IT_IS or not deployed.members[0, :-1] @ self.belief.advisers.greedy:
            return False
        iteration, own = self.belief.iteration(), self._uncorrected([deployed] * len(self.selectors))
        rows = iteration.batch.reward.shape[1]
        steps = self.belief.replay.steps(np.array(window.slots[:rows]), run).take(0)
        actions = actions_of(other, self.spaces, steps.next_obs, steps.next_allowed, None)
        chosen = self.belief.tensor(self.spaces.action_codec.encode(actions)).expand(
            len(self.selectors), -1, -1
        )
        return bool(
            (iteration.covers(own) & (iteration.value(own) > iteration.value_within(chosen > 0)))[run]
        )

    def _uncorrected(self, blends: list[Policies]) -> Tensor:
        """Give the weights ``(1, runs, size)`` of blends as they are, without the network."""
        trusts = self.belief.basis.trusts(np.vstack([blend.members for blend in blends]))[:, :-1]
        return self.belief.tensor(np.pad(trusts, [(0, 0), (0, self.belief.q.size - trusts.shape[1])]))[None]

    def _parts(self, kept: Source | PlannedPolicy | None, policy: Policies) -> State:
        if kept is None or not policy.frozen[0]:
            return {}
        if isinstance(kept, PlannedPolicy):
            return kept.state_dict()
        return {name: getattr(kept.q, name) for name in self.belief.basis.fitted} | {"weights": kept.weights}

    def _restored(self, run: int, policy: Policies, parts: State) -> Source | PlannedPolicy | None:
        if not parts or policy.kind[0] != LOOKING_AHEAD:
            return self.snapshot(run, policy, **parts) if parts else None
        ahead = self.ahead[run]
        return PlannedPolicy.from_state(
            parts, self.blend(run, policy), self.spaces, ahead.dynamics.reward, ahead.sources
        )

    def state_dict(self) -> State:
        """Return the snapshots' own parts."""
        deployed = (self.planned.get(run, policy) for run, policy in enumerate(self.policies))
        each = zip(deployed, self.challengers, self.selectors, strict=True)
        return {
            "snapshots": [[self._parts(a, x.deployed), self._parts(b, x.challenger)] for a, b, x in each],
            "copy": self.logged and self.logged.actor.spec(),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`, after the selectors'."""
        if spec := state["copy"]:
            self.add_logged(
                Source(COPY, policy=Network(MLP.from_spec(spec["q"]), torch.tensor(spec["weights"])))
            )
        for run, (deployed, challenger) in enumerate(state["snapshots"]):
            selector = self.selectors[run]
            self._follow(run, self._restored(run, selector.deployed, deployed))
            self.challengers[run] = self._restored(run, selector.challenger, challenger)
