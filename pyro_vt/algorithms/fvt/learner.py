"""The ``fvt`` learner: act on a draw, store, take one `SVI.step`, and now and then rebuild."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vt.algorithms.fvt.basis import Basis
from pyro_vt.algorithms.fvt.natural import NaturalGradient
from pyro_vt.algorithms.fvt.rebuild import PIECE, recomputed, refit_features, survey, teach
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.fvt.trust import Trust
from pyro_vt.algorithms.fvt.window import Window
from pyro_vt.algorithms.inference import Blocks, Inference, InferenceSettings
from pyro_vt.algorithms.q_learner import QLearner
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.runtime import TorchStreams
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.guides import TrustGuide
from pyro_vt.models import Batch, FunctionSpaceModel, Stretch, masked, stretch_of, trust_prior, value_of

FIRST_REBUILD, LONGEST_WAIT = 8, 1_024
"""Rebuilds come as the transitions double, and in the end this far apart."""
SLOWING = 300
"""Updates come one step further apart after each so many steps."""
LOG_SWEEPS = 60
"""Updates of the whole window after a log."""

Inputs = tuple[Tensor, Tensor]


class FVTLearner(QLearner):
    """A posterior over which sources to trust, and over a correction to their values."""

    settings_type = FVTSettings
    parts = (
        "replay",
        "noise",
        "basis",
        "window",
        "chooser",
        "offsets",
        "lived",
        "next_rebuild",
        "last_allowed",
    )
    settings: FVTSettings
    model: FunctionSpaceModel
    guide: TrustGuide

    @torch.no_grad()
    def __init__(self, setup: Setup, settings: FVTSettings) -> None:
        super().__init__(setup, settings)
        if settings.replay_size < settings.window:
            raise ValueError(f"replay_size must be at least window, {settings.window}.")
        self.noise = TorchStreams(setup.seeds, "weights", setup.device)
        example = self.replay.example()
        self.basis = Basis(setup, settings, example.obs)
        q = self.q = self.basis.q
        self.window = Window(q, settings.window)
        self.chooser = Trust(setup, settings, *survey(q, example.obs))
        self.lived, self.next_rebuild = 0, FIRST_REBUILD
        self.last_allowed: Array | None = None
        gap = example.obs.new_tensor(self.chooser.gap)
        self.model = FunctionSpaceModel(
            q=q,
            prior=self._prior(gap),
            gamma=setup.gamma,
            psi=0.0,
            gap=gap,
            evidence=gap.new_tensor(self.chooser.evidence),
            **{name: getattr(settings, name) for name in ("lam", "kappa", "criterion", "trace_decay")},
        )
        self.inference = Inference(
            self.model,
            self.shaped(example),
            self.noise.generators,
            InferenceSettings(guide=TrustGuide, guide_options={"bases": q.bases, "actions": q.actions}),
            lambda guide: NaturalGradient(self.model, guide, self.window, self.sample_batch),
        )
        self.guide, self.optim, self.elbo = self.inference.guide, self.inference.optim, self.inference.elbo
        self.offsets = gap.new_zeros(setup.runs, 1, q.actions * q.width)
        self._seen: tuple[Array, Inputs] | None = None
        self._follow()

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        return len({tuple(source.q for source in sources or ()) for sources in setup.sources}) == 1

    def _prior(self, gap: Tensor) -> Any:
        trusts, log_prior = (
            self.shaped(gap.new_tensor(x)) for x in (self.chooser.trusts, self.chooser.log_prior)
        )
        return trust_prior(trusts, log_prior, self.shaped(gap), self.q.actions * self.q.width)

    def _follow(self) -> None:
        """Bring the model and the guide into line with the trials."""
        self.model.evidence = self.model.gap.new_tensor(self.chooser.evidence)
        self.guide.fitted.copy_(torch.as_tensor(self.chooser.fitted))
        self.optim.share_out()
        self._drawn: Tensor | None = None
        self._values: Tensor | None = None

    @torch.inference_mode()
    def _inputs(self, obs: Array) -> Inputs:
        """Compute the inputs of one state per run. The last ones are kept, since each is needed thrice."""
        if self._seen is None or not np.array_equal(self._seen[0], obs):
            self._seen, self._values = (obs, self.q.inputs(self.encode(obs[:, None]))), None
        return self._seen[1]

    def _drawn_values(self, obs: Array) -> Tensor:
        """Give the values ``(runs, actions)`` under the trial's draw: fixed offsets from a moving mean."""
        inputs, guide = self._inputs(obs), self.guide
        if self._drawn is None:
            self._drawn = guide.means(torch.as_tensor(self.chooser.acting, device=guide.loc.device)[:, None])
            self._drawn[..., guide.bases :] += self.offsets
        if self._values is None:
            self._values = self.q.combine(self._drawn[:, 0], *inputs)[:, 0]
        return self._values

    @torch.inference_mode()
    def act(self, obs: Array, allowed: Array | None) -> Array:
        self.last_allowed = None if allowed is None else allowed.copy()  # No transition holds a first mask.
        return self.best(self._drawn_values(obs), allowed)

    @torch.no_grad()
    @np.errstate(over="ignore", invalid="ignore")  # Values that overflow are refused when acted on.
    def observe(self, steps: Steps) -> None:
        allowed = self.last_allowed
        followed = self.act(steps.obs, allowed) == steps.action
        now, later = self._inputs(steps.obs), self._inputs(steps.next_obs)
        self.replay.add(steps)
        self.lived += 1
        batch = self.replay.at(np.array([self.replay.newest]))
        stretch, over = stretch_of(batch, now, later), steps.terminated | steps.truncated
        self.window.add(stretch, batch.reward.new_tensor(~over[:, None]), np.array([self.replay.newest]))
        self.last_allowed = None if steps.next_allowed is None else steps.next_allowed | over[:, None]

        values, next_value = now[0][:, 0, :-1].cpu().numpy(), self._note_errors(stretch)[:, 0]
        if allowed is not None:
            values = np.where(allowed[:, None], values, -np.inf)
        if ended := self.chooser.step(steps, values.max(-1), next_value, followed):
            for run in ended:
                self._draw_offsets(run)
            self._follow()
        if self.window.total - self.window.absorbed >= self._period or self.window.total >= self.next_rebuild:
            with torch.inference_mode():
                self.update(self.sample_batch())
        if self.window.total >= self.next_rebuild:
            if 0 < self.settings.handover <= self.lived:
                teach(self.optim, self.noise.generators)
            self._rebuild()

    def _draw_offsets(self, run: int) -> None:
        """Draw in full only where the correction is seldom tried. In steady use its mean explores better."""
        own = slice(run, run + 1)
        self.offsets[own] = 0
        if self.chooser.corrected[run]:
            noise = self.offsets[own].normal_(generator=self.noise.generators[run])
            scale = self.settings.exploration * self.chooser.uncorrected_share(run) ** 2
            self.offsets[own] = scale * self.guide.offsets(noise, own)

    def _note_errors(self, stretch: Stretch) -> Array:
        """Show the chooser the sources' TD errors, and return their values of the next states."""
        allowed = None if stretch.next_allowed is None else stretch.next_allowed.unsqueeze(-2)
        next_value = masked(stretch.next_bases[:, :, :-1], allowed).amax(-1)
        arrays = [
            x.cpu().numpy() for x in (stretch.reward, stretch.continues, stretch.bases[..., :-1], next_value)
        ]
        self.chooser.note_errors(*arrays)
        return arrays[-1]

    @property
    def _period(self) -> int:
        """Steps between updates: one while each transition still matters, and more as they add up."""
        return min(1 + self.lived // SLOWING, self.settings.longest_period)

    def sample_batch(self) -> Any:
        return self.window.due(self.settings.refresh * self._period)

    def update(self, batch: Batch) -> None:
        with torch.no_grad():  # The closed form needs no gradient.
            self.inference.step(batch)
        self._drawn = self._values = None

    def interrupt(self, run: int) -> None:
        self.window.unlink(run)
        self.chooser.trials.restart(run, with_episode=True)
        if self.last_allowed is not None:
            self.last_allowed = self.last_allowed | (np.arange(self.setup.runs) == run)[:, None]

    @torch.no_grad()
    @np.errstate(over="ignore", invalid="ignore")
    def fit(self, log: Steps) -> None:
        count, size = len(log.reward), min(PIECE, self.replay.capacity)
        self.window.unlink(slice(None))
        self.chooser.logged = True
        if (skipped := max(count - self.window.capacity, 0)) > 0:
            self.window.skip(skipped)
        for start, stop in pairwise([*range(0, skipped, size), *range(skipped, count, size), count]):
            piece = log.take(slice(start, stop))
            self.replay.extend(piece)
            slots = len(self.replay) + np.arange(-len(piece.reward), 0)
            stretch = recomputed(self.q, self.replay, slots)
            self._note_errors(stretch)
            if start >= skipped:
                goes_on = stretch.reward.new_tensor(~(piece.terminated | piece.truncated))
                self.window.add(stretch, goes_on.expand_as(stretch.reward), slots)
        self.window.unlink(slice(None))
        self._rebuild()
        self.chooser.follow_the_mode()
        self.offsets.zero_()
        self._follow()
        for _ in range(LOG_SWEEPS):
            self.update(self.window.due(self.window.capacity))  # type: ignore[arg-type]

    def _rebuild(self) -> None:
        """Fit the features, the correction and the groups to the window."""
        self.next_rebuild = self.window.total + min(self.window.total, LONGEST_WAIT)
        obs = refit_features(self.basis, self.window, self.replay)
        self.optim.refit()
        timed = self.window.timed if self.settings.criterion == "average" else None
        values, novelty, gap = survey(self.q, obs)
        self.chooser.regroup(values, novelty, gap, timed)
        self._renew_prior()

    def _renew_prior(self) -> None:
        self.model.gap = self.model.gap.new_tensor(self.chooser.gap)
        self.model.prior = self._prior(self.model.gap)
        self.guide.follow(self.model.prior)
        self._seen = None
        self._follow()

    def shaped(self, value: Any) -> Any:
        """Drop the ``runs`` axis from a tensor or a `Batch` if there is only one run."""
        if self.setup.runs > 1:
            return value
        return value[0] if isinstance(value, Tensor) else value.map(lambda x: x[0])

    def sample_weights(self, count: int) -> Tensor:
        """Draw from the posterior without moving the learner's streams, shape ``(count, runs, size)``."""
        return self.inference.sample(
            count, TorchStreams(self.setup.seeds, "inspection", self.setup.device).generators
        )

    def value_sampler(self, count: int) -> Callable[[Tensor], Tensor]:
        return partial(self.q, self.sample_weights(count))

    def values(self, obs: Tensor) -> Tensor:
        return self.q(self.mean_weights(), obs)

    def batch_at(self, slots: Array) -> Batch:
        return self.shaped(self.replay.at(slots))

    def td_errors(self, weights: Tensor, batch: Batch) -> Tensor:
        return self.model.td_error(weights, batch)

    def td_noise(self, batch: Batch) -> Tensor:
        return self.model.gap.unsqueeze(-1) * (self.model.lam / 2) ** 0.5

    def q_draws(self, weights: Tensor, obs: Array, actions: Array | None = None) -> Tensor:
        values = self.q(weights, self.encode(obs))
        return values if actions is None else value_of(values, torch.as_tensor(actions, device=values.device))

    def blocks(self) -> Blocks:
        bases = [*self.setup.sources[0].names, "(state value)", "(network)"]
        return {"trust": {"base": bases}, "correction": {"action": self.q.actions, "feature": self.q.width}}

    @contextmanager
    def true_gradients(self) -> Iterator[None]:
        self.model.psi = 1.0
        try:
            yield
        finally:
            self.model.psi = 0.0

    def mean_weights(self) -> Tensor:
        """Return the mean of the most probable component."""
        return self.guide.means(self.guide.log_shares.argmax(-1, keepdim=True))[:, 0].detach()

    def trust(self) -> Array:
        shares = self.guide.log_shares.exp().unsqueeze(1)
        return (shares @ self.guide.trusts)[:, 0, :-2].cpu().numpy()

    def metrics(self) -> dict[str, Array]:
        corrected = (self.guide.log_shares.exp() * self.guide.trusts[..., -1]).sum(-1).cpu().numpy()
        trust = {f"trust/{position}": share for position, share in enumerate(self.trust().T)}
        return self.inference.metrics() | trust | {"corrected": corrected}

    def deployed(self, run: int) -> Source:
        return Source("learned", self.q.of_run(run), self.mean_weights()[run].cpu().clone())

    def state_dict(self) -> State:
        return super().state_dict() | {"guide": self.guide.state_dict(), "terms": self.elbo.terms}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.inference.load_state_dict(state | {"optim": {}})
        self.elbo.terms = {name: self.model.gap.new_tensor(term) for name, term in state["terms"].items()}
        self._renew_prior()
