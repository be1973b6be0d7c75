"""What analysis asks of a learner, and the draws and densities that it makes of that, changing nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Independent

from pyro_vt.algorithms.external import Draws, Model, Sites, drawing_from
from pyro_vt.algorithms.inference import Blocks, Inference
from pyro_vt.core.learner import Setup
from pyro_vt.core.replay import Replay
from pyro_vt.core.runtime import TorchStreams
from pyro_vt.core.spaces import Array
from pyro_vt.guides import SITE, GaussianParts

PAIRS_AT_ONCE, NUMBERS_AT_ONCE = 32_768, 2**21
"""Pairs of a weight draw and a row that are evaluated together, and the most values that they may give."""
MOST_DRAWS_AT_ONCE, LEADING = 256, 16


@runtime_checkable
class PosteriorLearner(Protocol):
    """All that ArviZ, NUTS, diagnosis and plots know of a variational learner. It needs no base class.

    Here `weights` are always ``(draws, runs, size)``, and observations and actions are packed, with leading
    axes ``(runs, n)``. A batch is whatever the model takes. No method changes the learner but `sample_batch`.

    Attributes:
        model: The method's own Pyro model, before any edit. Its likelihood is a site named ``"td"``.
        inference: The guide, and the model as edited. Its ``example`` must suit the model as it is now.
    """

    setup: Setup
    replay: Replay
    inference: Inference

    @property
    def model(self) -> Model: ...

    def sample_batch(self) -> Any:
        """Draw the argument of the next `SVI.step`."""

    def batch_at(self, slots: Array) -> Any:
        """Return the replay's transitions in `slots` ``(n,)``, as a batch that stands for all of it."""

    def td_errors(self, weights: Tensor, batch: Any) -> Tensor:
        """Compute each transition's target less its value, ``(draws, runs, n)``."""

    def td_noise(self, batch: Any) -> Tensor:
        """Return the deviation of the Gaussian that ``"td"`` gives each error, to broadcast with those."""

    def q_draws(self, weights: Tensor, obs: Array, actions: Array | None = None) -> Tensor:
        """Give the values ``(draws, runs, n)`` of `actions`; with none, add an axis of all Discrete ones."""

    def blocks(self) -> Blocks:
        """Name the parts of the weights, and their axes. One named ``action`` gets the actions as labels."""

    def true_gradients(self) -> AbstractContextManager[None]:
        """Return a context in which the model's gradients are those of its density, through targets too."""

    def trust(self) -> Array:
        """Return the reliance on each source, ``(runs, sources)``."""


class Belief:
    """A learner's prior and posterior. Equal calls give equal draws.

    Attributes:
        sites: The model's.
        parts: The prior as Gaussians, or None if it is of another kind.
    """

    def __init__(self, learner: PosteriorLearner) -> None:
        self.learner, self.inference = learner, learner.inference
        model, example = self.inference.model, self.inference.example
        with drawing_from(self.generators("tracing")[0]):
            self.sites = Sites(model, example, broadcasts=self.inference.sites.broadcasts)

    @cached_property
    def parts(self) -> GaussianParts | None:
        return GaussianParts.of(self.sites.all[SITE]["fn"]) if self.sites.simple else None

    def generators(self, purpose: str) -> list[torch.Generator]:
        """Return each run's generator, at the start of the stream for `purpose`."""
        return TorchStreams(self.learner.setup.seeds, purpose, self.learner.setup.device).generators

    def weights(self, count: int) -> Tensor:
        """Draw from every run's guide, shape ``(count, runs, size)``."""
        return self.inference.sample(count, self.generators("inspection"))

    def prior_weights(self, count: int) -> Tensor:
        """Draw from every run's prior, likewise."""
        if self.parts is None:
            return self.completed({}, count).weights.unsqueeze(1)
        return self.parts.sample(count, self.generators("prior"))

    @torch.no_grad()
    def posterior(self, count: int, *, scored: bool = False) -> Draws:
        """Draw a single run's sites from the guide, with their density under it if `scored`."""
        guide = self.inference.guide
        if not self.inference.closed_form:
            return guide.draws(count, self.generators("inspection")[0], scored=scored)
        weights = self.weights(count)[:, 0]
        log_prob = guide.get_posterior().log_prob(weights) if scored else weights.new_zeros(count)
        return Draws({SITE: weights}, log_prob, weights)

    def prior(self, count: int) -> Draws:
        """Draw a single run's sites from the prior."""
        if self.parts is None:
            return self.completed({}, count)
        weights = self.prior_weights(count)[:, 0]
        return Draws({SITE: weights}, weights.new_zeros(count), weights)

    @torch.no_grad()
    def completed(self, given: dict[str, Tensor], count: int) -> Draws:
        """Run the model with some latent sites `given`, for the other sites and the weights."""
        with drawing_from(self.generators("prior")[0]):
            return self.sites.run(partial(self.inference.model, self.inference.example), count, given)

    def components(self, weights: Tensor) -> Tensor:
        """Assign a single run's draws ``(count, size)`` to the guide's components that likely gave them."""
        shares, locs, scales = (x[0] for x in self.inference.guide.marginals())
        scales, leading = scales.clamp_min(1e-20), shares.topk(min(len(shares), 4 * LEADING)).indices
        scores = [
            shares[i].log() - scales[i].log().sum() - ((weights - locs[i]) / scales[i]).square().sum(-1) / 2
            for i in leading
        ]
        return leading[torch.stack(scores).argmax(0)]

    def _at_once(self, rows: int) -> int:
        """Say how many draws to evaluate together on `rows` of each run, which bounds the memory."""
        setup = self.learner.setup
        pairs = min(PAIRS_AT_ONCE, NUMBERS_AT_ONCE // setup.spaces.actions)
        return min(max(pairs // (rows * setup.runs), 1), MOST_DRAWS_AT_ONCE)

    @torch.no_grad()
    def values(self, weights: Tensor, obs: Array, actions: Array | None = None) -> Tensor:
        """Compute `PosteriorLearner.q_draws` in pieces."""
        pieces = weights.split(self._at_once(obs.shape[1]))
        return torch.cat([self.learner.q_draws(some, obs, actions) for some in pieces])

    @torch.no_grad()
    def mean_values(self, obs: Array, actions: Array | None = None) -> Array:
        """Average a single run's `values` at the means of the guide's leading components, ``(n, ...)``."""
        shares, means, _ = (x[0] for x in self.inference.guide.marginals())
        shares, leading = shares.topk(min(len(shares), LEADING))
        each = (self.learner.q_draws(means[i, None, None], obs, actions)[0, 0] for i in leading)
        return (sum(map(torch.mul, shares, each, strict=True)) / shares.sum()).cpu().numpy()

    @torch.no_grad()
    def errors(self, weights: Tensor, slots: Array) -> Tensor:
        """Compute the TD errors ``(draws, runs, n)`` of the replay's transitions in `slots`."""
        batch = self.learner.batch_at(slots)
        return torch.cat([self.learner.td_errors(x, batch) for x in weights.split(self._at_once(len(slots)))])

    def pieces(self, sites: dict[str, Tensor], rows: int) -> Iterator[dict[str, Tensor]]:
        """Split draws of the sites into as many as the model can score at once, against all of its prior."""
        compared = self.sites.size if self.parts is None else self.parts.locs.numel()
        count = min(self._at_once(rows), max(NUMBERS_AT_ONCE // compared, 1))
        for piece in zip(*(values.split(count) for values in sites.values()), strict=True):
            yield dict(zip(sites, piece, strict=True))

    def _scored(self, program: Callable[[], Any], sites: dict[str, Tensor], rows: int) -> Tensor:
        """Run a program over `rows` transitions at draws of the latent sites, and return its log density."""
        with drawing_from(self.generators("predictive")[0]), self.learner.true_gradients():
            runs = (
                self.sites.run(program, len(next(iter(x.values()))), x, scored=True)
                for x in self.pieces(sites, rows)
            )
            return torch.cat([draws.log_prob for draws in runs])

    def log_joint(self, sites: dict[str, Tensor], slots: Array) -> Tensor:
        """Compute a single run's unnormalised log posterior density at draws of its sites, ``(count,)``."""
        program = partial(self.inference.model, self.learner.batch_at(slots))
        return self._scored(program, sites, len(slots))

    @torch.no_grad()
    def likelihood(self, draws: Draws, slots: Array) -> tuple[Tensor, Tensor] | None:
        """Read a single run's site ``"td"`` as a likelihood for each TD error.

        Returns:
            Each error's log likelihood, and an error drawn in its place, ``(count, n)`` each. None if an edit
            has removed the site, or made it a factor of its own, which describes no distribution.
        """
        batch, rows = self.learner.batch_at(slots), len(slots)
        if (site := self.sites.all.get("td")) is None:
            return None
        if isinstance(site["fn"], dist.Unit):
            if self.inference.model is not self.learner.model and not self._keeps_the_factor(draws, batch):
                return None
            errors = self.errors(draws.weights.unsqueeze(1), slots)[:, 0]
            noise = dist.Normal(0.0, self.learner.td_noise(batch).reshape(-1), validate_args=False)
            unit = torch.empty_like(errors).normal_(generator=self.generators("predictive")[0])
            return noise.log_prob(errors), unit * noise.scale
        pieces = []

        def read() -> None:
            site = poutine.trace(self.inference.model).get_trace(batch).nodes["td"]
            noise = site["fn"].base_dist if isinstance(site["fn"], Independent) else site["fn"]
            log_prob = noise.log_prob(site["value"])
            # About its centre, which is zero with obs=errors and the errors themselves with obs=0.
            drawn = noise.expand(log_prob.shape).sample() - getattr(noise, "loc", 0.0)
            pieces.append(torch.stack([log_prob, drawn]).reshape(2, -1, rows))

        self._scored(read, draws.sites, rows)
        log_prob, drawn = torch.cat(pieces, dim=1)
        return log_prob, drawn

    def _keeps_the_factor(self, draws: Draws, batch: Any) -> bool:
        """Say whether the edited model's factor ``"td"`` is the method's own, by its value at one draw."""
        first = {name: draws.sites[name][0] for name in self.sites.latent}
        with drawing_from(self.generators("tracing")[0]), poutine.block():
            edited, own = (
                poutine.trace(poutine.condition(model, first)).get_trace(batch).nodes["td"]["fn"].log_factor
                for model in (self.inference.model, self.learner.model)
            )
        return torch.equal(edited, own)


def value_draws(learner: Any, obs: Array, actions: Array, count: int) -> Array:
    """Give one run's values ``(draws, n)`` of packed `actions` at `obs`; one draw without a posterior."""
    if isinstance(learner, PosteriorLearner):
        belief = Belief(learner)
        return belief.values(belief.weights(count), obs[None], actions[None])[:, 0].double().cpu().numpy()
    return learner.deployed(0).q_values(obs, learner.setup.spaces, actions)[None].astype(np.float64)
