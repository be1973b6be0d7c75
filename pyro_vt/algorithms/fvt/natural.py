"""Natural-gradient steps, which for a conjugate model have a closed form."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_vt.core.storage import State
from pyro_vt.guides import SITE, RegressionGuide
from pyro_vt.models import Regression

STEP_SIZE = 0.8
"""How far an old target moves toward its new value. Whole steps can cycle when features are coarse."""
ROWS = 512
"""Rows that are multiplied at once, which then stay in the cache."""


def regression_in(sites: Mapping[str, Any]) -> Regression | None:
    """Find the linear regression that a trace's sample sites amount to, if they amount to one."""
    plain = all(
        site["mask"] is None and isinstance(site["scale"], float) and site["scale"] == 1
        for site in sites.values()
    )
    return sites["td"]["infer"].get("regression") if plain and list(sites) == [SITE, "td"] else None


def _by_head(
    features: Tensor, head: Tensor, dtype: torch.dtype
) -> Iterator[tuple[tuple[int, int], Tensor, Tensor]]:
    """Yield each run and head that has any rows, with some of those and their features."""
    for run, own in enumerate(head):
        for each in own.unique().tolist():
            for rows in (own == each).nonzero()[:, 0].split(ROWS):
                yield (run, each), rows, features[run].index_select(0, rows).to(dtype)


class Gram:
    """The products of a regression's features, by run and head, summed over its first so many `rows`."""

    def __init__(self) -> None:
        self.rows, self.products = 0, dict[tuple[int, int], Tensor]()

    def add(self, features: Tensor, head: Tensor) -> None:
        """Take in the next rows."""
        self.rows += head.shape[1]
        for key, _, own in _by_head(features, head, torch.float64):
            self.products[key] = own.T @ own + self.products.get(key, 0)


def covariance_root(regression: Regression, heads: int, scale: float, gram: Gram) -> tuple[Tensor, Tensor]:
    """Factorise the covariance of a ridge regression's weights, in float64.

    Args:
        regression: The data.
        heads: The number of separate regressions.
        scale: The prior standard deviation of a weight.
        gram: Of any of its rows that have been summed already. It is given the rest.

    Returns:
        An upper square root of each, ``(runs, heads, width, width)``, and the log determinant of them all.
    """
    runs, _, width = regression.features.shape
    identity = torch.eye(width, dtype=torch.float64, device=regression.head.device)
    root, log_det = (scale * identity).float().repeat(runs, heads, 1, 1), identity.new_zeros(runs)
    gram.add(regression.features[:, gram.rows :], regression.head[:, gram.rows :])
    for (run, head), products in gram.products.items():
        precision = identity.addcmul(products, (scale / regression.noise[run].double()) ** 2)
        lower = torch.linalg.cholesky_ex(precision).L
        root[run, head] = scale * torch.linalg.solve_triangular(lower, identity, upper=False).T
        log_det[run] -= 2 * lower.diagonal().log().sum()
    return root, log_det


def fitted_to(values: Tensor, regression: Regression, root: Tensor) -> Tensor:
    """Regress `values` ``(runs, k, n)`` on the features, giving weights ``(runs, k, heads, width)``."""
    (runs, count, _), (heads, width) = values.shape, root.shape[1:3]
    noise = regression.noise.unsqueeze(-1).to(values)
    total, scaled = values.new_zeros(runs, heads, count, width), values / noise
    for (run, head), rows, features in _by_head(regression.features, regression.head, values.dtype):
        total[run, head] += scaled[run].index_select(1, rows) @ features
    root = root.to(values)
    return (total / noise.unsqueeze(-1) @ root @ root.mT).transpose(1, 2)


class NaturalGradient(PyroOptim):
    """Moves a `RegressionGuide` to the exact posterior given each transition's latest target.

    A step reads the regression in the trace that the ELBO has just scored. It takes new transitions into the
    covariance, and moves the others toward their new targets. So its cost follows the batch, not the replay.

    Attributes:
        targets: Those that the guide stands on, by run and row.
        afresh: If set, the next step must be given every row, and solves for them all again.
    """

    def __init__(self, guide: RegressionGuide) -> None:
        super().__init__(torch.optim.SGD, {})  # `SVI` takes only this class, which must wrap one of Torch's.
        self.guide = guide
        self.afresh: Gram | None = None
        self.targets = guide.loc.new_zeros(len(guide.loc), 0)

    @torch.inference_mode()
    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        sites, self.guide.scored, self.guide.loc.grad = self.guide.scored, None, None
        if sites is None or (regression := regression_in(sites)) is None:
            raise ValueError(
                "This optimiser needs KLBoundELBO, and a model whose only sites are the weights and the TD "
                'factor at every step. For any other model, give the agent a guide, such as guide="diagonal".'
            )
        if self.afresh:
            self._solve(regression, self.afresh)
        else:
            self._step(regression)

    def _step(self, regression: Regression) -> None:
        guide, (rows, head, bases, features, targets, noise) = self.guide, regression
        known, rows = int((rows < self.targets.shape[1]).sum()), rows.to(head.device)
        old = self.targets.index_select(1, rows[:known])
        change = STEP_SIZE * (targets[:, :known] - old).nan_to_num(0, 0, 0)
        fresh = targets[:, known:].nan_to_num(0, 0, 0)
        self.targets = torch.cat([self.targets.index_add_(1, rows[:known], change), fresh], 1)

        taken = (head.unsqueeze(1) == torch.arange(guide.heads, device=head.device).unsqueeze(-1)) / noise[
            :, None
        ]
        moved = ((change / noise).unsqueeze(1) * taken[..., :known]) @ features[:, :known]
        new = features[:, None, known:] * taken[..., known:, None]
        whitened = torch.cat([moved.unsqueeze(2), new], dim=2) @ guide.root
        spread = whitened @ guide.root.mT
        guide.loc.add_(spread[:, :, 0])
        if new.shape[2]:
            observed = torch.cat([bases[:, known:], fresh.unsqueeze(-1)], dim=-1)
            self._absorb(
                new, whitened[:, :, 1:], spread[:, :, 1:], observed[:, None] * taken[..., known:, None]
            )

    def _absorb(self, features: Tensor, whitened: Tensor, spread: Tensor, observed: Tensor) -> None:
        """Condition on new rows ``(runs, heads, k, ...)`` of unit noise, which are zero for other heads.

        This is a Kalman update in square-root form (Andrews, 1968), which rounding cannot make indefinite.
        """
        guide = self.guide
        identity = torch.eye(features.shape[2], device=features.device)
        lower = torch.linalg.cholesky_ex(whitened @ whitened.mT + identity).L
        gain = torch.linalg.solve_triangular(lower, spread, upper=False)
        fits = torch.cat([guide.base_fits, guide.loc.unsqueeze(1)], dim=1).permute(0, 2, 3, 1)
        surprise = torch.linalg.solve_triangular(lower, observed - features @ fits, upper=False)
        step = (surprise.mT @ gain).transpose(1, 2)
        guide.base_fits += step[:, :-1]
        guide.loc.add_(step[:, -1])
        shrink = torch.linalg.solve_triangular(lower + identity, whitened, upper=False)
        guide.root.flatten(0, 1).baddbmm_(gain.flatten(0, 1).mT, shrink.flatten(0, 1), alpha=-1)
        guide.trace -= gain.square().sum((1, 2, 3))
        guide.log_det -= 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum((1, 2))

    def _solve(self, regression: Regression, gram: Gram) -> None:
        """Start again, as when the features have changed. A new row's target starts at the prior's value."""
        guide, known = self.guide, self.targets.shape[1]
        trust = guide.trusts.take_along_dim(guide.fitted[:, None, None], 1)
        self.targets = torch.cat([self.targets, (regression.bases[:, known:] * trust).sum(-1)], 1)
        root, log_det = covariance_root(regression, guide.heads, guide.scale, gram)
        observed = torch.cat([regression.bases.mT, self.targets.unsqueeze(1)], 1)
        fits = fitted_to(observed.double(), regression, root)
        guide.root.copy_(root), guide.log_det.copy_(log_det), guide.trace.copy_(root.square().sum((1, 2, 3)))
        guide.base_fits.copy_(fits[:, :-1]), guide.loc.copy_(fits[:, -1])
        self.afresh = None

    def get_state(self) -> State:
        """Return the targets."""
        return {"targets": self.targets}

    def set_state(self, state_dict: State) -> None:
        """Restore `get_state`."""
        self.targets = self.targets.new_tensor(state_dict["targets"])
