import copy

import gymnasium as gym
import pytest
import torch
from torch import nn

import pyro_vt as vt
from pyro_vt.algorithms.variational import require_related


def network(seed, width=32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))


@pytest.fixture
def env():
    return gym.make("CartPole-v1")


@pytest.mark.parametrize("method", ["gvt", "1-mgvt", "3-mgvt"])
def test_independent_networks_are_not_averaged(env, method):
    sources = vt.Sources.from_modules([network(0), network(1)], env)

    with pytest.raises(ValueError, match=r"unrelated networks.*fvt.*tighten"):
        vt.Agent(env, sources, method=method)


def test_a_declared_origin_is_believed(env):
    sources = vt.Sources.from_modules([network(0), network(1)], env, origin="mine")

    start = vt.Agent(env, sources, method="1-mgvt", seed=0).as_source().weights

    torch.testing.assert_close(start, sources.weights.mean(0))


def test_a_tight_bound_takes_independent_networks_and_starts_at_one_of_them(env):
    sources = vt.Sources.from_modules([network(0), network(1)], env)

    start = vt.Agent(env, sources, method="2-mgvt", tighten=3, seed=0).as_source().weights

    assert (sources.weights - start).abs().amax(1).min() < 0.02


def test_a_copy_with_shuffled_units_is_unrelated_although_it_acts_alike(env):
    original = network(0)
    shuffled, order = copy.deepcopy(original), torch.randperm(32)
    shuffled[0].weight.data, shuffled[0].bias.data = original[0].weight[order], original[0].bias[order]
    shuffled[2].weight.data = original[2].weight[:, order]

    with pytest.raises(ValueError, match="unrelated"):
        require_related(vt.Sources.from_modules([original, shuffled], env))


@pytest.mark.parametrize("name", ["rooms", "maze", "mountain-car"])
def test_the_weights_alone_show_that_sources_were_trained_from_one_start(name):
    builtin = vt.Sources.builtin(name)
    members = [type(x)(x.name, x.q, x.weights) for x in builtin]

    agent = vt.Agent(builtin.spaces, vt.Sources(members, builtin.spaces), method="1-mgvt", seed=0)

    torch.testing.assert_close(agent.learner.deployed(0).weights, builtin.weights.mean(0))
