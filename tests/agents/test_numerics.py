"""Numbers that are not finite, updates that diverge, and degenerate sources."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from agent_toys import (
    CELLS,
    EVERY,
    GAMMA,
    MAIN,
    WITH_VALUES,
    Ring,
    Watched,
    agent_of,
    digest,
    env_for,
    optimal_values,
    ring_sources,
)
from gymnasium.wrappers import TransformObservation

import pyro_vt as vt
from pyro_vt.core.learner import Setup
from pyro_vt.core.loop import Loop
from pyro_vt.core.method import Method
from pyro_vt.core.seeds import Seed
from pyro_vt.core.source import Source
from pyro_vt.experiments.environments import Isolated
from pyro_vt.experiments.experiment import METHODS
from pyro_vt.models import MLP, Features

EVERYWHERE = np.arange(CELLS)
BOXES = vt.Spaces(gym.spaces.Box(-np.inf, np.inf, (CELLS,)), gym.spaces.Discrete(2))


def finite(agent, obs=EVERYWHERE):
    return all(np.isfinite(part).all() for part in agent.q_values(obs, draws=8))


def networks(spaces):
    q = MLP(Features(CELLS), (8, 8), 2)
    start = q.initial(torch.Generator().manual_seed(0))
    return vt.Sources([Source("a", q, start), Source("b", q, 1.1 * start)], spaces, GAMMA)


@pytest.mark.parametrize("method", EVERY)
def test_a_nan_from_the_environment_names_its_step_and_the_agent_goes_on(method):
    faults = {3: lambda x: (x[0], np.nan, *x[2:]), 5: lambda x: (x[0] * np.nan, *x[1:])}
    agent = agent_of(method, Watched(env_for(method), faults))

    with pytest.raises(ValueError, match="At step 3: The reward is nan"):
        agent.learn(9)
    with pytest.raises(ValueError, match="At step 4: The observation is NaN"):
        agent.learn(9)

    assert agent.learn(3).steps == 6
    assert method not in WITH_VALUES or finite(agent)


@pytest.mark.parametrize("method", MAIN)
def test_a_faulty_transition_changes_nothing(method):
    agent, obs = agent_of(method, BOXES, sources=networks(BOXES)), np.ones(CELLS)
    good = {"obs": obs, "action": 1, "reward": 0.0, "next_obs": obs}
    agent.observe(**good)
    before = digest(agent)
    faults = [
        *({name: obs * bad} for name in ("obs", "next_obs") for bad in (np.nan, -np.inf, 9.9e37)),
        *({"reward": bad} for bad in (np.nan, np.inf, 9.9e37, None, "much", [1, 2])),
        *({"action": bad} for bad in (2, -1, 0.5, np.nan, None)),
        *({"duration": bad} for bad in (0, np.nan)),
        *({"next_allowed": bad} for bad in ([0, 0], [1], [1, np.nan])),
        *({name: bad} for name in ("terminated", "truncated") for bad in ({"info": 1}, "False")),
        {"obs": obs[1:]},
    ]

    for fault in faults:
        with pytest.raises(ValueError, match="At step 2: "):
            agent.observe(**good | fault)
    for ask in (agent.act, agent.predict, agent.q_values):
        with pytest.raises(ValueError, match="NaN or infinite"):
            ask(obs * np.nan)

    assert digest(agent) == before


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_source_with_a_bad_weight_is_refused_by_name(bad):
    modules = {name: torch.nn.Linear(CELLS, 2) for name in ("sound", "broken")}
    modules["broken"].weight.data[0, 0] = bad

    with pytest.raises(ValueError, match=r"'broken'.*NaN or infinite"):
        vt.Sources.from_modules(modules, BOXES)


@pytest.mark.filterwarnings("ignore:An update overflowed")
@pytest.mark.parametrize("method", WITH_VALUES)
@pytest.mark.parametrize("cause", ["reward", "observation", "step size"])
def test_a_diverging_update_never_leaves_an_agent_that_acts_on_nan(method, cause):
    reckless = {"lam": 1e-3} if method == "fvt" else {"lr": 1e30}
    agent = agent_of(method, BOXES, sources=networks(BOXES), **reckless if cause == "step size" else {})
    states, rng = np.eye(CELLS), np.random.default_rng(0)

    for step in range(20):
        obs, next_obs = rng.choice(states, 2)
        wild = 1e30 * (-1) ** step if 5 <= step < 10 else 1
        reward, scale = (wild, 1) if cause == "reward" else (1, wild if cause == "observation" else 1)
        agent.observe(obs * scale, step % 2, reward, next_obs * scale)

    assert finite(agent, states)
    assert [agent.act(obs, allowed=[0, 1]) for obs in states] == [1] * CELLS


@pytest.mark.parametrize("method", WITH_VALUES)
def test_values_that_overflow_are_never_acted_on(method):
    q = MLP(Features(CELLS), (2,), 2, bias=False)
    weights = torch.tensor([1e10] * 2 * CELLS + [1, -1, 1, -1])  # Infinity less infinity.
    settings = {"start": "source", "epsilon_start": 0} if method in ("nt", "ddqn", "ft") else {}
    agent = agent_of(method, BOXES, sources=vt.Sources([Source("a", q, weights)], BOXES), **settings)

    for ask in (agent.act, agent.predict):
        with pytest.raises(ValueError, match=r"values .* not finite"):
            ask(np.full(CELLS, 1e30))

    assert agent.act(np.ones(CELLS), allowed=[0, 1]) == 1


def degenerate(kind):
    sources = ring_sources()
    if kind == "constant weight":
        return vt.Sources(
            [Source(x.name, x.q, x.weights.index_fill(0, torch.tensor(0), 0.5)) for x in sources],
            sources.spaces,
        )
    if kind == "zero":
        return vt.Sources([Source("zero", sources[0].q, torch.zeros(2 * CELLS))], sources.spaces)
    return sources[[0]] if kind == "one" else sources[[0, 0, 0]]


@pytest.mark.parametrize("method", WITH_VALUES)
@pytest.mark.parametrize("kind", ["one", "identical", "constant weight", "zero"])
def test_degenerate_sources_work(method, kind):
    agent = agent_of(method, sources=degenerate(kind), gamma=GAMMA)
    best = optimal_values()[[2, 4], [1, 0]]

    def error():
        return np.abs(agent.q_values([2, 4]).mean[[0, 1], [1, 0]] - best).sum()

    before = error()
    for _ in range(6):
        agent.observe(2, 1, 1.0, 3, terminated=True)
        agent.observe(4, 0, 1.0, 3, terminated=True)
    agent.learn(150 if method == "fvt" else 4)  # It drops its sources only for their own failures.

    assert finite(agent)
    assert error() < before


@pytest.mark.filterwarnings("ignore:An update overflowed")
@pytest.mark.parametrize("method", MAIN)
def test_a_run_that_overflows_leaves_the_others_of_its_batch_alone(method):
    steep = vt.Sources([Source(x.name, x.q, 1e4 * x.weights) for x in networks(BOXES)], BOXES)
    start = {"start": "source", "epsilon_start": 0} if method == "ddqn" else {}

    def outcome(fault):
        envs = [
            Watched(
                TransformObservation(Ring(), lambda cell: np.eye(CELLS)[cell], BOXES.observation_space), x
            )
            for x in (fault, {})
        ]
        setup = Setup(BOXES, [Seed(0, 0), Seed(0, 1)], [steep] * 2, GAMMA, envs)
        loop = Loop(Method.named(method, METHODS).build(setup, start), method)
        loop.environments = Isolated(envs, BOXES, setup.seeds)
        loop.run(20)
        return loop.environments.active, loop.learner.q_values(np.tile(np.eye(CELLS), (2, 1, 1)), 4).mean[
            1
        ].tolist()

    assert outcome({3: lambda x: (x[0] * 1e30, 0.0, False, False, {})}) == ([1], outcome({})[1])
