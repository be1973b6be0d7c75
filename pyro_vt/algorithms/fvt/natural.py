"""Natural-gradient steps, which for a linear correction have a closed form."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_vt.algorithms.fvt.window import Window
from pyro_vt.core.storage import State
from pyro_vt.guides import TrustGuide
from pyro_vt.models import FunctionSpaceModel, Stretch

STEP_SIZE = 0.8
"""How far an old target moves toward its new value. Whole steps can cycle when features are coarse."""


class NaturalGradient(PyroOptim):
    """Moves a `TrustGuide` to the exact posterior given each transition's latest target.

    A step takes new transitions into the covariance, and moves the others in its batch toward
    their new targets. So its cost follows the batch, and not the replay. The shares follow the prior and the
    model's ``evidence``: TD errors fit the correction, and never blend the sources.

    Args:
        model: The model.
        guide: Its guide.
        window: Where the transitions and their targets are kept.
        due: Gives the next batch, for a step whose own is out of date or from elsewhere.
    """

    def __init__(
        self, model: FunctionSpaceModel, guide: TrustGuide, window: Window, due: Callable[[], Stretch]
    ) -> None:
        super().__init__(torch.optim.SGD, {})
        self.model, self.guide, self.window, self.due = model, guide, window, due

    @property
    def noise(self) -> float:
        """The variance of a TD error, as a multiple of a correction weight's prior variance."""
        return self.model.lam / 2

    @torch.inference_mode()
    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        guide, window = self.guide, self.window
        guide.loc.grad = None
        if window.current is None:
            self.due()
        assert window.current is not None
        stretch, slots = window.current
        targets, old = self._targets(stretch), window.targets(slots)
        targets = torch.where(targets.isfinite(), targets, old)
        taken = stretch.action.unsqueeze(1) == torch.arange(guide.actions, device=slots.device).unsqueeze(-1)
        known = len(slots) - (window.total - window.absorbed)
        targets = torch.cat([old[:, :known].lerp(targets[:, :known], STEP_SIZE), targets[:, known:]], dim=1)

        change = ((targets - old)[:, None, :known] / self.noise * taken[..., :known]) @ stretch.features[
            :, :known
        ]
        new = stretch.features[:, None, known:] * taken[..., known:, None]
        whitened = torch.cat([change.unsqueeze(2), new], dim=2) @ guide.root
        spread = whitened @ guide.root.mT
        guide.loc.add_(spread[:, :, 0])
        if new.shape[2]:
            observed = torch.cat([stretch.bases[:, known:], targets[:, known:, None]], dim=-1)
            self._absorb(
                new, whitened[:, :, 1:], spread[:, :, 1:], observed[:, None] * taken[..., known:, None]
            )
        window.set_targets(slots, targets)
        self.share_out()

    def _targets(self, stretch: Stretch) -> Tensor:
        """Return the targets at the fitted mean, which the ELBO has usually just computed."""
        latest, self.model.latest = self.model.latest, None
        if latest is not None and latest[0] is stretch and self.guide.is_fitted_draw(latest[1]):
            return latest[2][0]
        mean = self.guide.means(self.guide.fitted.unsqueeze(-1)).transpose(0, 1)
        return self.model.targets(mean, stretch)[0]

    def _absorb(self, features: Tensor, whitened: Tensor, spread: Tensor, observed: Tensor) -> None:
        """Condition on new rows ``(runs, actions, k, ...)``, which are zero for other actions.

        This is a Kalman update in square-root form (Andrews, 1968), which rounding cannot make indefinite.
        """
        guide = self.guide
        identity = torch.eye(features.shape[2], device=features.device)
        lower = torch.linalg.cholesky_ex(whitened @ whitened.mT + self.noise * identity).L
        gain = torch.linalg.solve_triangular(lower, spread, upper=False)
        fits = torch.cat([guide.base_fits, guide.loc.unsqueeze(1)], dim=1).permute(0, 2, 3, 1)
        surprise = torch.linalg.solve_triangular(lower, observed - features @ fits, upper=False)
        step = (surprise.mT @ gain).transpose(1, 2)
        guide.base_fits += step[:, :-1]
        guide.loc.add_(step[:, -1])
        shrink = torch.linalg.solve_triangular(lower + self.noise**0.5 * identity, whitened, upper=False)
        guide.root.flatten(0, 1).baddbmm_(gain.flatten(0, 1).mT, shrink.flatten(0, 1), alpha=-1)
        guide.trace -= gain.square().sum((1, 2, 3))
        guide.log_det -= (lower.diagonal(dim1=-2, dim2=-1).square() / self.noise).log().sum((1, 2))

    def share_out(self) -> None:
        """Give each component its posterior probability."""
        self.guide.log_shares.copy_((self.guide.log_prior + self.model.evidence).log_softmax(-1))

    @torch.no_grad()
    def refit(self) -> None:
        """Solve for the whole window afresh, in float64: after the features change, or old rows leave."""
        guide = self.guide
        stretch, targets = self.window.whole()
        observed = torch.cat([stretch.bases, targets.unsqueeze(-1)], dim=-1)
        identity = torch.eye(guide.root.shape[-1], dtype=torch.float64, device=targets.device)
        guide.log_det.zero_()
        for run in range(len(targets)):
            for action in range(guide.actions):
                rows = stretch.action[run] == action
                features, values = stretch.features[run, rows].double(), observed[run, rows].double()
                lower = torch.linalg.cholesky_ex(
                    torch.addmm(identity, features.T, features, alpha=1 / self.noise)
                ).L
                root = torch.linalg.solve_triangular(lower, identity, upper=False).T
                fits = values.T @ features @ root @ root.T / self.noise
                guide.root[run, action] = root
                guide.base_fits[run, :, action], guide.loc[run, action] = fits[:-1], fits[-1]
                guide.log_det[run] -= 2 * lower.diagonal().log().sum()
        guide.trace.copy_(torch.linalg.vector_norm(guide.root, dim=-1).square().sum((1, 2)))
        self.window.absorbed, self.window.current = self.window.total, None

    def get_state(self) -> State:
        return {}

    def set_state(self, state_dict: State) -> None:
        """Restore nothing: all that a step needs is in the guide and the window."""
