"""Which candidate policy to try, and which to deploy.

The candidates are each source, blends of those that have Q-values, and the corrected policy on each of
the latter. Looking ahead is tried in place of the blend that it improves on. It keeps learning, as a
corrected policy does. So what gets deployed is a *snapshot* of either, which must earn its place in trials.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import cdist
from scipy.special import expit, log_ndtr, logit, ndtr, softmax

from pyro_vt.algorithms.fvt.returns import (
    AS_IT_IS,
    CORRECTED,
    HUGE,
    LOOKING_AHEAD,
    SPREAD,
    Context,
    Policies,
    Record,
    ReturnsPosterior,
    infer_returns,
    same,
)
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.fvt.trials import Ending, Trial
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import Evidence, ReturnsModel

MOST_BLENDS = 48
"""Candidates besides the sources that are weighed at once."""
APART = 0.95
"""Groups of sources whose disagreement exceeds this are more likely to be followed apart than together."""
EVENLY = 0.1
"""Prior probability that is shared out evenly, however the sources cluster."""
LOG_NONE = -4.0
"""The prior log odds of correcting none of the sources, against all the other corrected policies."""
FAITH = 40.0
"""Trials of learning policies that halve the hope in them. Twice as many of any halve the head start."""
SNAPSHOT_TRIALS = 8
"""Trials after which a deployed snapshot gets fewer. One that leads it, not credibly, gets twice this."""
RENEWAL = 3.0
"""The transitions multiply by this between snapshots of the look-ahead, whose trials are slow."""
FAIR, KEEN = 0.15, 4.0
"""A model of this clarity has an even chance of a first trial. The rest counts so many deviations."""


def groups(agreement: Array, states: int) -> tuple[Array, Array]:
    """Cluster sources into a tree, and share out probability to the largest groups that act alike.

    Args:
        agreement: Between their preferences, as cosines.
        states: How many visited states that rests on.

    Returns:
        Each node's members as a mean ``(2 * sources - 1, sources)``, the root last, and its probability.
    """
    count = len(agreement)
    members, mass = np.eye(2 * count - 1, count), np.zeros(2 * count - 1)
    merges = linkage(np.maximum(1 - agreement, 0)[np.triu_indices(count, 1)], "average") if count > 1 else []
    for node, (left, right, *_) in enumerate(merges, count):
        members[node] = members[int(left)] + members[int(right)]
    sizes, mass[-1] = members.sum(1), 1
    for node, (left, right, distance, _) in reversed(list(enumerate(merges, count))):
        apart = min(1 / (1 + np.exp(20 * (APART - distance))), 0.98) * states / (states + 16)
        children = [int(left), int(right)]
        mass[children] = mass[node] * apart * sizes[children] / sizes[node]
        mass[node] *= 1 - apart
    return members / sizes[:, None], (1 - EVENLY) * mass + EVENLY / len(mass)


def looking_ahead(blend: Policies, context: Context) -> Policies:
    """Describe the look-ahead that improves on one blend."""
    return blend._replace(kind=np.array([LOOKING_AHEAD]), trained=np.array([max(context.trained, 1)]))


class Ranking(NamedTuple):
    """What the trials say of the candidates. The last three look ahead, are deployed, and challenge that.

    Attributes:
        candidates: The policies.
        posterior: Over their returns.
        level: The advantage that those are measured from.
        chances: That each listed candidate is tried next.
        hopeful: The posterior, with what trying a correction may teach it.
    """

    candidates: Policies
    posterior: ReturnsPosterior
    level: float
    chances: Array
    hopeful: ReturnsPosterior


LISTED, AHEAD, DEPLOYED, CHALLENGER = slice(-3), -3, -2, -1


class Selector:
    """One run's candidates, the one on trial and the one deployed.

    Args:
        blendable: Whether each source has Q-values.
        settings: Of the method.
        rng: Behind its draws.
        promised: As in `Context`.
        baseline: The position of the source to start on and fall back on, if there is one.

    Attributes:
        members: Of each candidate: the sources, any logged controller, blends, and last the corrected ones.
        logged: Whether a copy of the logged controller is a candidate. It follows none of the sources.
        acting: The policy on trial.
        deployed: The policy that `predict` follows.
        leader: The blend that was most probably the best.
        challenger: The latest snapshot. It is not `frozen` if there is none, or it has been deployed.
        bar: The advantage that the policy on trial must keep up with.
        unbeaten: The log probability, by returns alone, that each source earns the most of them.
        shares: The probability that each corrected candidate is the best of those.
        uncorrected: The chance that the next trial takes the sources as they are.
        content: From 0 to 1, how nearly the best blend tried earns what the sources' values say.
    """

    _POLICIES = ("acting", "deployed", "leader", "challenger")
    _CANDIDATES = ("logged", "agreement", "members", "kind", "log_prior")
    _INFERRED = ("bar", "unbeaten", "shares", "uncorrected", "content")

    def __init__(
        self,
        blendable: Array,
        settings: FVTSettings,
        rng: np.random.Generator,
        *,
        promised: bool,
        baseline: int | None,
    ) -> None:
        self.blendable, self.count, self.settings, self.rng = blendable, len(blendable), settings, rng
        self.model = ReturnsModel(settings.drift, settings.memory)
        self.baseline, self.logged = baseline, False
        self.regroup(np.eye(self.count + 1), 0)
        self.acting = self.deployed = self.leader = self.challenger = self._policies(
            [self.log_prior[self.kind == AS_IT_IS].argmax() if baseline is None else np.intp(baseline)], 0, 1
        )
        self.record = Record(self.acting)
        self.bar, self.unbeaten = 0.0 if promised else -HUGE, np.zeros(self.count)
        self.shares = softmax(self.log_prior[self.kind == CORRECTED]) if blendable.any() else np.zeros(0)
        self.uncorrected = self.content = 1.0

    def regroup(self, agreement: Array, states: int) -> None:
        """List the candidates, given the `agreement` between the sources and none over so many states."""
        own, count = np.flatnonzero(self.blendable), self.count
        self.agreement, self.members = agreement, np.eye(count + self.logged, count + 1)
        self.kind, self.log_prior = (
            np.zeros(len(self.members), int),
            np.full(len(self.members), -np.log(count)),
        )
        if not len(own):
            return
        means, mass = groups(agreement[np.ix_(own, own)], states)
        nodes = np.zeros((len(means) + 1, count + 1))
        nodes[:-1, own], nodes[-1, -1] = means, 1
        log_mass = np.append(np.log(mass), LOG_NONE) + np.log(len(own) / count)
        self.log_prior[own] = log_mass[: len(own)]
        self.members = np.vstack([self.members, nodes[len(own) : -1], nodes])
        self.kind = np.repeat([AS_IT_IS, CORRECTED], [len(self.members) - len(nodes), len(nodes)])
        self.log_prior = np.concatenate([self.log_prior, log_mass[len(own) : -1], log_mass])

    def _policies(self, rows: Array | list[np.intp], step: int, trained: int) -> Policies:
        kind = self.kind[rows]
        learned = np.where(kind > AS_IT_IS, max(trained, 1), 1)
        return Policies(self.members[rows], kind, learned, kind < 0, np.full(len(kind), step))

    @property
    def corrected(self) -> Array:
        """The members of each corrected candidate."""
        return self.members[self.kind == CORRECTED]

    def _components_of(self, policies: Policies) -> Array:
        """Find the corrected candidate nearest to each policy. Groups change, so it may not be equal."""
        return cdist(policies.members, self.corrected).argmin(1)

    @property
    def component(self) -> int:
        """The corrected candidate that is on trial, or else the most probable one."""
        return int(
            self._components_of(self.acting)[0] if self.acting.kind[0] == CORRECTED else self.shares.argmax()
        )

    def credit(self, trial: Trial, context: Context, *, departed: bool) -> bool:
        """Record a trial of the acting policy, and say whether it shows that the plant has changed.

        A look-ahead that has not `departed` from its blend was a trial of that blend.
        """
        self.acting = self.acting if departed or self.acting.frozen[0] else self.acting.unaided()
        learning = (self.acting.kind > AS_IT_IS) & ~self.acting.frozen
        trained = np.where(learning, context.trained, self.acting.trained)
        policy = self.acting._replace(trained=trained, step=np.array([context.step]))
        return self.record.add(policy, trial, context, self.deployed)

    def single(self, position: int, context: Context) -> Policies:
        """Describe one source, or after them the logged controller's copy."""
        return self._policies([np.intp(position)], context.step, 1)

    def evidence(self, context: Context, record: Record) -> tuple[Evidence, Policies, float, float]:
        """Gather the model's argument, its candidates, the advantage that it measures from, and the scale.

        An untried policy is expected to earn what the sources' values say, where they say anything and the
        best blend has not far exceeded it. Otherwise it is expected to earn a little more than that blend.
        """
        rows = np.arange(len(self.kind))
        if len(rows) > (single := self.count + self.logged) + MOST_BLENDS:
            scores = self.log_prior + self.members @ context.td
            scores += np.random.default_rng(context.step).gumbel(size=len(rows))
            rows = np.append(rows[:single], single + np.argsort(-scores[single:])[:MOST_BLENDS])
        present = looking_ahead(self.leader, context).joined(self.deployed, self.challenger)
        present = present._replace(step=np.full(3, context.step))
        candidates = self._policies(rows, context.step, context.trained).joined(present)
        (advantage, level), scale = record.advantages(context), context.scale
        if context.promised:
            level, scale = max(level - scale, 0), max(scale, -level)
        else:
            level += SPREAD**2 * scale
        everyone = candidates.joined(record.policies)
        fields = (
            *everyone,
            context.outlook.expected(everyone),
            np.append(self.log_prior[rows], [0, 0, 0]),
            candidates.members @ context.td,
            advantage - level,
            record.trials.weight,
            record.luck(context),
            self.agreement,
            max(SPREAD * scale, SPREAD * np.std(np.append(advantage, level))),
        )
        evidence = Evidence._make(
            torch.from_numpy(np.asarray(x, float)).nan_to_num(0, HUGE, -HUGE) for x in fields
        )
        evidence.log_prior[AHEAD:] = -np.inf  # Those three may repeat listed ones.
        return evidence, candidates, level, scale

    def rank(self, context: Context) -> Ranking:
        """Infer the candidates' returns, and keep what is read from them between trials.

        Trying a policy that is still learning also teaches it, which its returns so far do not show. So it
        gets a bonus where the sources fall far short of their own values, and is held back where they do not.
        """
        evidence, candidates, level, scale = self.evidence(context, self.record)
        posterior, learning = infer_returns(self.model, evidence), candidates.kind == CORRECTED
        shortfall = np.clip(-posterior.mean / scale, 0, 1) * context.promised
        hope = self.settings.hope * scale * FAITH / (FAITH + self.record.practice)
        blends = candidates.kind == AS_IT_IS
        tried = same(candidates, self.record.policies.unaided()).any(1) & blends
        self.content = max(1 - 2 * float(shortfall[tried if tried.any() else blends].min()), 0)
        head_start = self.settings.head_start / (1 + self.record.total / (2 * FAITH))
        held_back = head_start * self.content + self.record.reluctance(CORRECTED, context)
        # The prior speaks of differences within the stake, and says less of the larger ones that luck shows.
        log_prior = posterior.log_prior * (1 + self.content) * context.stake / context.scale
        hopeful = posterior._replace(
            mean=posterior.mean + learning * (hope * shortfall**2 - (1 - self.content) * SPREAD * scale),
            log_prior=log_prior - learning * held_back,
        )
        chances = hopeful.best(LISTED, self.settings.greed)
        self.unbeaten, self.uncorrected = (
            posterior.log_unbeaten(slice(self.count)),
            float(chances @ ~learning[LISTED]),
        )
        if len(corrected := np.flatnonzero(candidates.kind[LISTED] == CORRECTED)):
            # Changing the sources beneath a correction sets it back, so that choice is made without greed.
            shares, components = hopeful.best(corrected), self._components_of(candidates.take(corrected))
            chances[corrected] = chances[corrected].sum() * shares
            self.shares = np.bincount(components, shares, len(self.corrected))
        rows = np.flatnonzero(blends[LISTED])
        self.leader = candidates.take([rows[posterior.best(rows, self.settings.greed).argmax()]])
        return Ranking(candidates, posterior, level, chances, hopeful)

    def advance(self, ending: Ending | None, context: Context, allowance: float, *, draw: bool) -> bool:
        """Choose the next policy to try. Say whether the deployed policy changed.

        Args:
            ending: None if there is only other news, such as a log.
            context: What the trials are read by.
            allowance: What the next trial may credibly lose. Below zero it goes to the baseline.
            draw: Otherwise the most probable candidate is next.
        """
        candidates, posterior, level, chances, _ = ranking = self.rank(context)
        news = ending is None or (ending.trial is not None and ending.trial.fresh[0])
        changed, learning = news and self._deploy(ranking, context), candidates.kind[LISTED] > AS_IT_IS
        if self.baseline is not None:
            affordable = posterior.risks(self.baseline)[LISTED] <= allowance
            chances = (chances + 1e-200) * (affordable | (np.arange(len(chances)) == self.baseline))
            chances /= chances.sum()
        elif ending and ending.failed and not draw:  # A blend that has just failed here would stay stuck.
            chances = (chances + 1e-200) * (learning | ~same(candidates, self.acting)[LISTED, 0]) + 1e-300
            chances /= chances.sum()
        likelier = learning == (chances @ learning > 0.5)
        chosen = int(self.rng.choice(len(chances), p=chances) if draw else (chances * likelier).argmax())
        last = self.acting.kind[0] == CORRECTED and ending is not None and not ending.failed
        if (
            last and learning[chosen] and self.baseline is None
        ):  # A correction that earns the sources' values keeps its sources.
            rows = np.flatnonzero(learning)
            kept = int(rows[cdist(self.acting.members, candidates.members[rows]).argmin()])
            chosen = kept if posterior.mean[kept] > -SPREAD * context.scale else chosen
        # Where nothing better is known, the policy is held to what it is expected to earn itself.
        own, others = posterior.mean[chosen], np.delete(posterior.mean[LISTED], chosen).max(initial=-HUGE)
        looks = self._looks_ahead(chosen, ranking, context, allowance, draw=draw)
        if context.promised and not looks and (self.record.policies.kind == LOOKING_AHEAD).any():
            others = max(others, posterior.mean[AHEAD])
        if context.promised or len(self.record):
            self.bar = level + (others if others > own else own - context.scale)
        whole = same(candidates.take([chosen]), self.record.policies)[0] & (self.record.trials.weight == 1)
        proven = whole.any() and same(candidates.take([chosen]), self.deployed)[0, 0] and self.content > 0
        if context.promised and proven and not looks:
            self.bar = -HUGE  # Having earned its values, it is more likely in a hard episode than failing.
        if looks:
            self.acting = looking_ahead(
                self.leader if learning[chosen] else candidates.take([chosen]), context
            )
            if draw and not changed and self._worth_fixing(ranking, context):
                self.acting = self.challenger = self.acting.fixed()
        else:
            self.acting = self._frozen_or_learning(chosen, ranking, ending if draw else None)
        return changed

    def _gain(self, ranking: Ranking) -> float:
        """Give the lead of looking ahead over the blend that it improves on, in standard deviations."""
        candidates = ranking.candidates
        apart = cdist(candidates.members[AHEAD, None], candidates.members)[0] + HUGE * candidates.kind
        return float(ranking.posterior.leads()[AHEAD, apart.argmin()])

    def _looks_ahead(
        self, chosen: int, ranking: Ranking, context: Context, allowance: float, *, draw: bool
    ) -> bool:
        """Draw whether to look ahead instead. A good model has a head start, which real returns can undo.

        Sources that earn what their values say, or all that there is, leave nothing to gain. A plan would
        only chase those values' errors.
        """
        outlook = context.outlook
        if not outlook.possible or (1 - outlook.clarity) * ranking.posterior.scales[0] > allowance:
            return False
        lead = self._gain(ranking) + KEEN * (outlook.clarity - FAIR)
        if ranking.candidates.kind[chosen] == CORRECTED:
            lead = min(lead, ranking.hopeful.leads()[AHEAD, chosen])
        log_odds = 2 * (log_ndtr(lead) - log_ndtr(-lead)) - self.record.reluctance(LOOKING_AHEAD, context)
        chance = self.record.headroom(context) * expit(log_odds)
        return bool(chance > (self.rng.random() if draw else 0.5))

    def _worth_fixing(self, ranking: Ranking, context: Context) -> bool:
        """Say whether looking ahead has had two trials since its last snapshot, and is credibly better.

        That may also rest on a gain that is credible in its model, if the trials lean the same way.
        """
        policies, outlook = self.record.policies, context.outlook
        known = policies.joined(self.deployed)
        latest = known.trained[known.snapshots(LOOKING_AHEAD)].max(initial=0)
        since = self.record.trials.weight @ ((policies.kind == LOOKING_AHEAD) & (policies.trained > latest))
        if since < 1.5 or context.trained < RENEWAL * latest or not outlook.gain:
            return False
        lead = ranking.posterior.leads()[AHEAD, DEPLOYED]
        return ndtr(lead) > self.settings.credibility or (
            outlook.credible and min(lead, self._gain(ranking)) > 0
        )

    def _frozen_or_learning(self, chosen: int, ranking: Ranking, ending: Ending | None) -> Policies:
        """Try a snapshot in a learning candidate's place, until it is known whether it should be deployed.

        One may have been deployed on a few lucky trials, so it goes on getting some, ever fewer.
        """
        policy, mean = ranking.candidates.take([chosen]), ranking.posterior.mean
        if policy.kind[0] == AS_IT_IS or ending is None:
            return policy
        both = self.deployed.joined(self.challenger)
        trials, (deployed, challenger) = same(both, self.record.policies).sum(1), both.snapshots(CORRECTED)
        if challenger and mean[CHALLENGER] > mean[DEPLOYED] and trials[1] < 2 * SNAPSHOT_TRIALS:
            return self.challenger
        if deployed and self.rng.random() < min(SNAPSHOT_TRIALS / (1 + trials[0]), 1) ** 2 / 2:
            return self.deployed
        # A snapshot is taken only straight after a success, and where it stands a fair chance.
        succeeded = self.acting.kind[0] == CORRECTED and not (self.acting.frozen[0] or ending.failed)
        if succeeded and ranking.posterior.leads()[chosen, DEPLOYED] > 0.5:
            self.challenger = policy._replace(members=self.acting.members).fixed()
            return self.challenger
        return policy

    def _deploy(self, ranking: Ranking, context: Context) -> bool:
        """Deploy any policy that has stopped changing, has been tried, and is credibly better.

        TD errors count only against a deployed policy that has no trials, as after a change of the plant.
        A look-ahead was credibly better when its snapshot was taken, so its trial need only be ahead.
        An untried source, deployed for being the first, yields to a tried one that is not credibly worse.
        """
        (candidates, posterior, level, *_), record = ranking, self.record.fresh()
        if len(record) < len(self.record):  # The others say how to get unstuck, not what an episode earns.
            evidence, _, level, _ = self.evidence(context, record)
            posterior = infer_returns(self.model, evidence)
        counts, td = same(candidates, record.policies) @ record.trials.weight, posterior.td
        # A policy may fail from starts that its few trials did not have, so it is given half a failure.
        failure = (posterior.mean - posterior.mean.min()).clip(max=context.scale)
        failure[DEPLOYED] = 0
        leads = posterior._replace(mean=posterior.mean - failure / (2 * counts + 2)).leads()[:, DEPLOYED]
        fixed = ((candidates.kind == AS_IT_IS) | candidates.frozen) & ~same(candidates, self.deployed)[:, 0]
        tried = counts >= 0.5
        log_odds = (
            log_ndtr(leads)
            - log_ndtr(-leads)
            + (td - td[DEPLOYED]) * ~tried[DEPLOYED] * (candidates.members[:, -1] == 0)
        )
        if self.challenger.snapshots(LOOKING_AHEAD)[0] and tried[CHALLENGER]:
            own = record.advantages(context)[0][same(self.challenger, record.policies)[0]].mean() - level
            ahead = min(own, posterior.mean[CHALLENGER]) > posterior.mean[DEPLOYED]
            log_odds[CHALLENGER] = HUGE if ahead else -HUGE
        standing = bool(tried[DEPLOYED]) or context.promised or self.logged or self.baseline is not None
        needed = logit(self.settings.credibility) * np.where(standing | (candidates.kind != AS_IT_IS), 1, -1)
        if len(credible := np.flatnonzero(fixed & tried & (log_odds > needed))):
            self.deployed = candidates.take([credible[log_odds[credible].argmax()]])
            if self.deployed.frozen[0]:
                self.challenger = self._policies([np.intp(0)], 0, 1)
        return bool(len(credible))

    def favourite(self, context: Context) -> Policies:
        """Return the blend that TD errors credibly prefer to the deployed policy, or else that policy."""
        td = np.where(
            (self.kind == AS_IT_IS) & (self.members[:, -1] == 0), self.members @ context.td, -np.inf
        )
        credible = td - self.deployed.members[0] @ context.td > logit(self.settings.credibility)
        best = np.where(credible, self.log_prior + td, -np.inf).argmax()
        return self._policies([best], context.step, 1) if credible.any() else self.deployed

    def snapshot(self, context: Context) -> Policies:
        """Describe the corrected policy as it stands."""
        row = np.flatnonzero(self.kind == CORRECTED)[self.component]
        return self._policies([row], context.step, context.trained).fixed()

    def state_dict(self) -> State:
        """Return the candidates, the trials and what was last inferred from them."""
        arrays = {name: np.asarray(getattr(self, name)) for name in self._CANDIDATES + self._INFERRED}
        policies = {name: list(getattr(self, name)) for name in self._POLICIES}
        return arrays | policies | {"record": self.record.state_dict(), "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        vars(self).update({name: state[name][()] for name in self._CANDIDATES + self._INFERRED})
        vars(self).update({name: Policies(*state[name]) for name in self._POLICIES})
        self.record.load_state_dict(state["record"])
        self.rng.bit_generator.state = state["rng"]
