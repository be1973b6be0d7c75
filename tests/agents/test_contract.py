"""What holds for every method in the table."""

import random
import threading

import numpy as np
import pyro
import pytest
import torch
from agent_toys import (
    CELLS,
    EVERY,
    FLAT,
    GAMMA,
    GOAL,
    WITH_VALUES,
    Watched,
    agent_of,
    digest,
    env_for,
    optimal_values,
    ring_sources,
    small,
)

import pyro_vt as vt
from pyro_vt.core.learner import Setup
from pyro_vt.core.loop import Loop
from pyro_vt.core.method import Method
from pyro_vt.core.seeds import Seed
from pyro_vt.experiments.experiment import METHODS
from pyro_vt.hierarchy import Action, Subtask, TaskGraph

STARTS = [cell for cell in range(CELLS) if cell != GOAL]


@pytest.mark.parametrize("method", FLAT)
def test_agents_find_the_policy_of_value_iteration(method):
    options = {"inner_lr": 1.0, "episodes": 10, "meta_iterations": 0} if "maml" in method else {}
    agent, best = agent_of(method, **options), optimal_values()[STARTS]
    assert all(
        (x[STARTS].argmax(1) != best.argmax(1)).any() for x in ring_sources().q_values(np.arange(CELLS))
    )

    agent.learn(4_000 if options else 400)

    assert agent.predict(np.array(STARTS)).tolist() == best.argmax(1).tolist()
    if not options:
        assert agent.q_values(np.array(STARTS)).mean.max(1) == pytest.approx(best.max(1), abs=0.1)


@pytest.mark.parametrize("method", ["hdr", "maxq"])
def test_discounted_hierarchies_find_it_too(method):
    nodes = (
        Subtask("Root", ["Walk"]),
        Subtask("Walk", ["Left", "Right"]),
        Action("Left", 0),
        Action("Right", 1),
    )
    graph = TaskGraph(*nodes, variables=["cell"], decode=lambda cell: [cell])
    agent = agent_of(method, env_for("fvt"), graph=graph, gamma=GAMMA, epsilon=0.5)

    agent.learn(1_000)

    assert agent.predict(np.array(STARTS)).tolist() == optimal_values()[STARTS].argmax(1).tolist()


def global_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("method", EVERY)
def test_a_seed_repeats_whatever_else_goes_on(method, tmp_path):
    sources = ring_sources()
    weights, before, parameters = sources.weights.clone(), global_state(), set(pyro.get_param_store().keys())
    alone = agent_of(method, sources=sources)
    alone.learn(24)
    assert global_state() == before

    busy, other = (agent_of(method, seed=seed, sources=sources) for seed in (0, 1))
    obs, _ = env_for(method).reset(seed=0)
    for _ in range(3):
        busy.learn(8)
        other.learn(8)
        pyro.set_rng_seed(busy.history.steps)
        busy.predict(obs)
        busy.evaluate(env_for(method), 1, max_steps=4)
        busy.save(tmp_path / "agent")
        if method in WITH_VALUES:
            busy.q_values(obs, draws=4)

    assert digest(busy) == digest(alone)
    assert digest(other) != digest(alone) or method.startswith("fcfs")  # Those rules draw nothing.
    assert torch.equal(sources.weights, weights)
    assert set(pyro.get_param_store().keys()) == parameters


@pytest.mark.parametrize("method", EVERY)
def test_a_run_in_a_batch_follows_the_same_draws_as_alone(method):
    def actions(runs):
        envs = [Watched(env_for(method)) for _ in runs]
        sources = [ring_sources() if method in FLAT else None] * len(runs)
        setup = Setup(vt.Spaces.of(envs[0]), [Seed(0, run) for run in runs], sources, GAMMA, envs)
        Loop(Method.named(method, METHODS).build(setup, small(method)), method).run(20)
        return [[step[1] for step in env.taken] for env in envs]

    # Runs of MAML share the first one's meta-policy.
    runs = [1, 0, 2] if "maml" in method else [0, 1, 2]
    assert actions(runs)[runs.index(1)] == actions([1])[0]


@pytest.mark.parametrize("method", WITH_VALUES)
def test_learn_is_act_and_observe_around_the_environment(method):
    env = Watched(env_for(method))
    stepping, driven = agent_of(method, env), agent_of(method, vt.Spaces.of(env))
    stepping.learn(20)

    for obs, action, *outcome in env.taken:
        assert driven.act(obs) == action
        driven.observe(obs, action, *outcome)

    assert digest(driven) == digest(stepping)


@pytest.mark.parametrize("method", ["fvt", "1-mgvt", "ddqn", "maml", "har"])
def test_learning_works_where_the_caller_has_switched_gradients_off(method):
    plain, quiet = agent_of(method), agent_of(method)
    plain.learn(20)

    with torch.no_grad():
        quiet.learn(20)

    assert digest(quiet) == digest(plain)


def test_a_callback_cannot_disturb_the_episode():
    agent = agent_of("fvt")
    meddling = [
        lambda _: agent.learn(1),
        lambda _: agent.evaluate(agent.env),
        lambda _: agent.observe(0, 0, 0.0, 4),
    ]

    for callback in meddling:
        with pytest.raises(ValueError, match="from a callback"):
            agent.learn(5, callback=callback)

    assert agent.history.steps == 3


def test_counts_may_be_whole_floats_and_bad_arguments_cost_no_step(tmp_path):
    env = Watched(env_for("ddqn"))
    agent = agent_of("ddqn", env)

    for steps in (-1, 2.5, np.inf, "10"):
        with pytest.raises(ValueError, match="steps must be a whole number"):
            agent.learn(steps)
    with pytest.raises(TypeError, match="one function"):
        agent.learn(1, callback=[print])
    with pytest.raises(IsADirectoryError, match="is a folder"):
        agent.learn(1, checkpoint=tmp_path)

    assert agent.learn(1e1).steps == len(env.taken) == 10


def test_only_a_near_name_is_suggested():
    with pytest.raises(ValueError, match="Did you mean 'replay_size'"):
        agent_of("ddqn", replaysize=100)
    with pytest.raises(ValueError, match=r"'buffer_size'\. Known"):
        agent_of("ddqn", buffer_size=100)


def test_one_environment_is_enough_to_train_on_and_one_that_cannot_be_copied_is_named():
    env = env_for("ddqn")
    assert vt.Sources.train(env, 1e1, evaluations=1).names == ["source-0"]

    env.unwrapped.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be copied.*eval_envs"):
        vt.Sources.train(env, 10)


def test_an_agent_without_a_seed_says_which_one_it_drew():
    first = agent_of("fvt", seed=None)
    again = agent_of("fvt", seed=first.seed)

    first.learn(10)
    again.learn(10)

    assert digest(first) == digest(again)
    assert vt.Agent(first.env, first.sources).seed != first.seed
