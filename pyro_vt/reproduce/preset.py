"""A preset: an experiment's configuration, and the figure that it is to be compared with."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pyro_vt import presets
from pyro_vt.core.settings import Settings, require_known
from pyro_vt.experiments.config import override, read_config


class Published(Settings):
    """What a paper reports of one method's mean curve.

    Attributes:
        final: Its last value.
        reached: The first step at which it reaches the figure's threshold; None for never.
    """

    final: float
    reached: int | None = None


class Sweep(Settings):
    """Repeats an experiment with each of `values` for `key`, which is a key that ``--set`` takes."""

    key: str
    values: list[int | float] = Field(min_length=1)
    scale: Literal["linear", "log"] = "log"


class Figure(Settings):
    """A preset's ``[figure]`` table.

    Attributes:
        title: The caption.
        threshold: The return whose first reaching is compared with the paper.
        published: The paper's values, by label.
        quick: ``key=value`` changes that make the coarse version.
        sweep: Draw each method's score against a setting, in place of curves.
        beside: By label, the presets to borrow further curves from. One that is already finished in
            the output folder is used as it stands.
        axis: What the curves are drawn against.
        script: For a figure that is not an experiment on a family: the ``module:name`` of a function
            ``(folder, parallel, **keys)`` that writes ``figure.png`` there and returns a table. The keys
            are the preset's outside this table. ``parallel(work, jobs)`` yields each ``work(*job)`` as a
            worker finishes it.
    """

    title: str
    threshold: float | None = None
    published: dict[str, Published] = Field(default_factory=dict)
    quick: list[str] = Field(default_factory=list)
    sweep: Sweep | None = None
    beside: dict[str, str] = Field(default_factory=dict)
    axis: Literal["steps", "gradient steps"] = "steps"
    script: str | None = None


@dataclass(frozen=True)
class Preset:
    """A figure, and the configuration that `pyro_vt.run` takes for it."""

    name: str
    figure: Figure
    config: dict[str, Any]

    @classmethod
    def read(cls, target: str, *, quick: bool = False, runs: int | None = None) -> "Preset":
        """Read a built-in preset or a TOML file, in its coarse version or with other `runs` if asked."""
        config = read_config(target)
        name = Path(target).stem
        figure = Figure.parse({"title": name, **config.pop("figure", {})}, "figure key")
        preset = cls(name, figure, config)
        return preset.changed(*(figure.quick if quick else ()), *([] if runs is None else [f"runs={runs}"]))

    def changed(self, *assignments: str) -> "Preset":
        """Return a copy with ``key=value`` changes, as ``--set`` makes them."""
        config = copy.deepcopy(self.config)
        override(config, *assignments)
        return Preset(self.name, self.figure, config)


def chosen(targets: Sequence[str]) -> list[str]:
    """Expand targets: none is every preset, and a figure's number is all its panels."""
    names = presets.names()
    found = []
    for target in targets or names:
        panels = [name for name in names if name[:-1] == target and name[-1].isalpha()]
        if not panels and Path(target).suffix.lower() != ".toml":
            require_known(target, names, "figure")
        found += [target] if target in names else panels or [target]
    found = list(dict.fromkeys(found))
    if len({Path(target).stem for target in found}) < len(found):
        raise ValueError(f"Two of {', '.join(found)} have one name, and would share a folder. Rename one.")
    return found
