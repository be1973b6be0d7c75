"""Solving source tasks, many at once."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from pyro_vt.algorithms.methods import METHODS
from pyro_vt.algorithms.td import TDLearner
from pyro_vt.core.environments import time_limit
from pyro_vt.core.identity import plain_keywords
from pyro_vt.core.learner import DEFAULT_GAMMA, Setup
from pyro_vt.core.loop import Loop, evaluate
from pyro_vt.core.method import Method
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import whole
from pyro_vt.core.source import Source, chosen_names
from pyro_vt.core.spaces import Spaces
from pyro_vt.models import MLP

UNLIMITED_EVALUATION = 1_000
"""Length of an evaluation episode in an environment with no time limit."""


def train(
    envs: gym.Env[Any, Any] | Iterable[gym.Env[Any, Any]],
    steps: int,
    *,
    method: str = "ddqn",
    seed: int = 0,
    gamma: float = DEFAULT_GAMMA,
    names: Sequence[str] | None = None,
    tasks: Sequence[Mapping[str, Any]] | None = None,
    eval_envs: Sequence[gym.Env[Any, Any]] | None = None,
    evaluations: int = 10,
    eval_episodes: int = 10,
    anneal: float = 0.0,
    first_run: int = 0,
    device: str = "cpu",
    progress: Callable[[int], None] | None = None,
    **settings: Any,
) -> tuple[list[Source], Spaces]:
    """Learn a Q-function for each environment, all from the same initial weights.

    Each keeps the checkpoint whose greedy policy scored best.

    Args:
        envs: The source tasks, with equal spaces.
        steps: Steps in each.
        method: ``"ddqn"``, or ``"nt"`` for the paper's mellow TD error.
        seed: Fixes the initial weights and all else.
        gamma: The discount.
        names: A name for each source.
        tasks: Parameters to record. By default, the plain keywords given to `gymnasium.make`.
        eval_envs: Where to score checkpoints. By default, copies of `envs`.
        evaluations: How many checkpoints, evenly spaced.
        eval_episodes: Episodes for each score.
        anneal: The last share of `steps`, over which the step size falls toward zero, checkpoint by
            checkpoint. It settles the small differences between actions that a greedy policy follows.
        first_run: The number of the first environment, when a larger set is trained in parts.
        device: Where tensors live.
        progress: Called with the number of steps taken since its last call.
        **settings: Any setting of the method. Exploration lasts 30% of `steps` by default.
    """
    envs = list(envs) if isinstance(envs, Iterable) else [envs]
    runs = range(first_run, first_run + len(envs))
    names = chosen_names(names, [f"source-{run}" for run in runs])
    steps, evaluations = whole(steps, "steps"), whole(evaluations, "evaluations")
    eval_episodes = whole(eval_episodes, "eval_episodes")
    if not 0 <= anneal <= 1:
        raise ValueError(f"anneal is a share of the steps, from 0 to 1, got {anneal}.")
    for what, given in {"tasks": tasks, "eval_envs": eval_envs}.items():
        if given is not None and len(given) != len(envs):
            raise ValueError(f"There are {len(envs)} environments but {len(given)} {what}.")
    spaces = Spaces.of(envs[0])
    for index, env in enumerate(envs):
        spaces.require_match(Spaces.of(env), f"environment {index}")
    setup = Setup(spaces, [Seed(seed, run) for run in runs], [None] * len(envs), gamma, envs, device)
    learner = Method.named(method, METHODS).build(
        setup, {"explore_steps": max(steps * 3 // 10, 1), **settings}
    )
    if not isinstance(learner, TDLearner) or not isinstance(learner.q, MLP):
        raise ValueError(f'Sources are trained by "ddqn" or "nt", not {method!r}.')
    with learner.context():
        learner.start_from(learner.q.initial(torch.Generator().manual_seed(Seed(seed).integer("initial"))))

    try:
        eval_envs = eval_envs or copy.deepcopy(envs)
    except TypeError as error:
        raise ValueError(f"The environments cannot be copied ({error}). Pass others as eval_envs.") from None
    horizon = time_limit(eval_envs[0]) or UNLIMITED_EVALUATION
    loop = Loop(learner, method)

    def scores(episodes: int) -> Any:
        statistics = loop.environments.statistics
        found = evaluate(learner, eval_envs, episodes, max_steps=horizon, statistics=statistics)
        return found.discounted_return.to_numpy().reshape(len(envs), episodes)

    best, best_scores = learner.weights.detach().clone(), np.full(len(envs), -np.inf)
    for start, stop in pairwise(np.unique(np.linspace(0, steps, evaluations + 1).astype(int)).tolist()):
        if anneal:
            learner.adam.lr = learner.settings.lr * min((1 - (start + stop) / (2 * steps)) / anneal, 1.0)
        loop.run(stop - start, progress and (lambda _: progress(1)))
        current = scores(eval_episodes).mean(-1)
        improved = torch.as_tensor(current >= best_scores)
        best[improved], best_scores = learner.weights.detach()[improved], np.maximum(current, best_scores)

    # The episodes that chose a checkpoint flatter it, so the recorded score comes from others.
    learner.start_from(best)
    final = scores(2 * eval_episodes)[:, eval_episodes:].mean(-1).tolist()
    tasks = tasks or [plain_keywords(env) for env in envs]
    members = [
        Source(name, learner.q, weights.clone(), task, score, origin=f"seed {seed}", gamma=gamma)
        for name, weights, task, score in zip(names, best.cpu(), tasks, final, strict=True)
    ]
    return members, spaces
