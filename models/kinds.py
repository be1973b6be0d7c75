"""Rebuilding a Q-function from its `spec`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .convolutional import ConvNet
from .corrected import CorrectedQ
from .modules import ModuleQ
from .qfunctions import MLP, Bounded, Ensemble, QFunction

KINDS: dict[str, Callable[[Mapping[str, Any], Sequence[nn.Module]], QFunction]] = {
    "MLP": lambda spec, _: MLP.from_spec(spec),
    "ConvNet": lambda spec, _: ConvNet.from_spec(spec),
    "Corrected": lambda spec, modules: CorrectedQ.from_spec(spec, rebuild(spec["sources"], modules)),
    "Bounded": lambda spec, modules: Bounded(
        rebuild(spec["inner"], modules), tuple(spec["low"]), tuple(spec["high"]), spec["squash"], spec["clip"]
    ),
    "Module": ModuleQ.from_spec,
    "Ensemble": lambda spec, modules: Ensemble(
        tuple(rebuild(member, modules) for member in spec["members"]), spec["combine"]
    ),
}


def rebuild(spec: Mapping[str, Any], modules: Sequence[nn.Module] = ()) -> QFunction:
    """Rebuild an architecture, looking among `modules` for any code of the user's that it holds."""
    if spec["kind"] not in KINDS:
        raise ValueError(f"This release knows no Q-function of the kind {spec['kind']!r}. Upgrade pyro-vt.")
    return KINDS[spec["kind"]](spec, modules)
