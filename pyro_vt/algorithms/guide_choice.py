"""From the ``guide`` setting to the code that builds a guide."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro.infer import autoguide

from pyro_vt.core.settings import import_object, require_known
from pyro_vt.guides import GUIDES, GaussianGuide

LARGEST_DENSE = 12_000
"""Above this many weights, a stock guide's square matrices would take more than 2 GiB with Adam's state."""

_PIECES = {"Callable", "Continuous", "DiscreteParallel", "Guide", "GuideList", "Messenger"}
STOCK = {
    name: getattr(autoguide, name)
    for name in autoguide.__all__
    if name.startswith("Auto") and name.removeprefix("Auto") not in _PIECES
}
"""Pyro's autoguides that are complete as they stand."""

_DENSE = ("AutoGaussian", "AutoIAFNormal", "AutoMultivariateNormal", "AutoStructured")
_TWINS = {
    GUIDES["cholesky"]: autoguide.AutoMultivariateNormal,
    GUIDES["low-rank"]: autoguide.AutoLowRankMultivariateNormal,
    GUIDES["diagonal"]: autoguide.AutoNormal,
}


def guide_factory(guide: Any) -> Callable[..., Any]:
    """Resolve one of our names, a stock autoguide's class name or ``module:name``; pass code through."""
    if isinstance(guide, str):
        if ":" not in guide:
            name = guide.removeprefix("pyro.infer.autoguide.")
            require_known(name, [*GUIDES, *STOCK, "module:name"], "guide")
            return (GUIDES | STOCK)[name]
        guide = import_object(guide)
    if not callable(guide):
        raise ValueError(f"guide must be a name, a class or a function of the model, got {guide!r}.")
    return guide


def is_ours(factory: Any) -> bool:
    """Say whether `factory` is a Gaussian family with a closed-form KL divergence."""
    return isinstance(factory, type) and issubclass(factory, GaussianGuide)


def for_every_site(factory: Callable[..., Any]) -> Callable[..., Any]:
    """Swap one of our families, which cover the weights alone, for the stock guide of the same form."""
    return _TWINS.get(factory, factory)  # type: ignore[call-overload]


def require_room(factory: Callable[..., Any], size: int) -> None:
    """Refuse a stock guide that is quadratic in `size` where that would exhaust the memory."""
    if size > LARGEST_DENSE and any(factory is STOCK[name] for name in _DENSE):
        raise ValueError(
            f"{factory.__name__} holds {size:,} x {size:,} matrices. Above {LARGEST_DENSE:,} weights, "
            'use guide="low-rank", "diagonal" or "AutoLowRankMultivariateNormal".'
        )


def imported(options: Mapping[str, Any]) -> dict[str, Any]:
    """Import the options that have the form ``module:name``, so that TOML can name functions."""
    return {key: import_object(x) if isinstance(x, str) and ":" in x else x for key, x in options.items()}
