"""The forms in which users name new sources, and hand over their modules."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

Modules = nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module]


def chosen_names(given: Sequence[str] | None, defaults: Sequence[str]) -> Sequence[str]:
    """Return one name for each new source."""
    if not defaults:
        raise ValueError("A set of sources needs at least one member.")
    if given is not None and (isinstance(given, str) or len(given) != len(defaults)):
        raise ValueError(
            f"names must be a list with one for each of the {len(defaults)} sources, got {given!r}."
        )
    return [str(name) for name in given or defaults]


def module_list(modules: Modules) -> list[nn.Module]:
    """Accept one module, several, or a mapping to them."""
    if isinstance(modules, Mapping):
        modules = modules.values()
    several = isinstance(modules, nn.ModuleList) or (
        isinstance(modules, Iterable) and not isinstance(modules, nn.Module)
    )
    found: list[Any] = list(modules) if several else [modules]  # type: ignore[arg-type]
    for module in found:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"Expected instances of torch.nn.Module, got {module!r:.80}. "
                "Of a Stable-Baselines3 DQN, pass model.q_net."
            )
    return found
