"""Finding an experiment's mistakes before it takes a step or writes a file."""

import dataclasses
import warnings
from contextlib import closing

import torch

from pyro_vt.algorithms.q_learner import new_network
from pyro_vt.core.method import CustomMethod
from pyro_vt.core.runtime import require_device
from pyro_vt.core.seeds import Seed
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Spaces
from pyro_vt.experiments.experiment import Experiment
from pyro_vt.experiments.family import Family
from pyro_vt.experiments.solve import Training
from pyro_vt.sources.sets import Sources

TARGETS_TRIED = 100


def preflight(experiment: Experiment) -> None:
    """Build the first targets, and each method for one run. Sources still to be trained get stand-ins."""
    family, plan = experiment.family, experiment.plan
    seeds = [Seed(plan.seed, run) for run in range(min(plan.runs, TARGETS_TRIED))]
    spaces = family.spaces_of([family.target(seed) for seed in seeds])
    require_device(plan.device)
    if family.trains:
        family = dataclasses.replace(family, sources=_stand_ins(family, spaces))
    if family.pool is not None:
        spaces.require_match(family.pool.spaces, "the sources")
        if family.pool.gamma not in (None, family.discount):
            warnings.warn(
                f"The sources were trained with gamma = {family.pool.gamma}, but the family has "
                f"{family.gamma}. Their values will be off; give the family the same gamma.",
                stacklevel=4,
            )
    for seed in seeds:
        family.draw_sources(seed, family.target(seed))
    setup = family.setup(seeds[:1], plan.device)
    with closing(setup.envs[0]):
        for entrant in experiment.methods:
            method = entrant.method
            if plan.eval_every and isinstance(method, CustomMethod) and not hasattr(method.own, "predict"):
                raise ValueError(f"{entrant.label} needs a method predict(obs) to be evaluated.")
            try:
                method.create(setup, entrant.settings)
            except ValueError as error:
                raise ValueError(f"{entrant.label}: {error}") from error


def _stand_ins(family: Family, spaces: Spaces) -> Sources:
    training = Training.of(family)
    spaces.require_match(training.spaces(), "the source tasks")
    q, generator = new_network(spaces, (2,)), torch.Generator()
    members = [Source(name, q, q.initial(generator), task) for name, task in training.tasks.items()]
    return Sources(members, spaces)
