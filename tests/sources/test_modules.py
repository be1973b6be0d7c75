import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as gs
from torch import nn

import pyro_vt as vt
from pyro_vt.models import MLP, ModuleQ

VECTORS = vt.Spaces(gs.Box(-np.inf, np.inf, (4,)), gs.Discrete(2))
IMAGES = vt.Spaces(gs.Box(0, 1, (2, 5, 5)), gs.Discrete(2))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Functional(nn.Module):
    def __init__(self, limit=None):
        super().__init__()
        self.out, self.first = nn.Linear(6, 2), nn.Linear(4, 6, bias=False)  # Not in the order of use.
        self.limit = limit

    def forward(self, x):
        return self.out(torch.tanh(self.first(x.clamp(-self.limit, self.limit) if self.limit else x)))


def convolutional():
    net = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(27, 2)
    )
    net(torch.rand(8, 2, 5, 5))  # Moves the running statistics.
    return net


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "build",
    [
        Functional,
        lambda: nn.Linear(4, 2, bias=False),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 9), nn.LeakyReLU(), nn.Dropout(), nn.Linear(9, 2)),
        lambda: nn.Sequential(
            nn.Linear(4, 9), nn.GELU(), nn.Linear(9, 7), nn.GELU(), nn.Linear(7, 2)
        ).double(),
    ],
)
def test_a_plain_network_is_stored_without_code(build, tmp_path):
    module, obs = build(), torch.randn(6, 4)
    vt.Sources.from_modules([module], VECTORS).save(tmp_path / "set")

    (source,) = vt.Sources.load(tmp_path / "set")

    assert isinstance(source.q, MLP)
    torch.testing.assert_close(source.q(source.weights, obs), module.float().eval()(obs))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Functional(limit=50.0),
        lambda: nn.Sequential(nn.Linear(4, 9), nn.LeakyReLU(0.02), nn.Linear(9, 2)),
        lambda: nn.Sequential(nn.Linear(4, 9), nn.ReLU6(), nn.Linear(9, 2)),
        lambda: nn.Sequential(nn.Linear(4, 9), nn.LayerNorm(9), nn.ReLU(), nn.Linear(9, 2)),
        lambda: Calls(lambda x: x[:, :2].mul_(2)),
    ],
)
def test_a_network_that_is_only_nearly_plain_keeps_its_code(build):
    module, obs = build(), 100 * torch.randn(6, 4)

    (source,) = vt.Sources.from_modules(module, VECTORS)

    assert isinstance(source.q, ModuleQ)
    torch.testing.assert_close(source.q(source.weights, obs), module(obs))


def test_a_convolutional_module_is_left_alone_and_gives_its_last_features():
    module, obs = convolutional(), torch.rand(6, 2, 5, 5)
    before = copy.deepcopy(module)

    (source,) = vt.Sources.from_modules({"eye": module}, IMAGES)
    values, features = source.q.forward(source.weights, obs.flatten(1))

    assert (source.name, module.training, module[0].weight.requires_grad) == ("eye", True, True)
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(values, before.eval()(obs))
    torch.testing.assert_close(features, before[:-1](obs))


def test_draws_runs_and_gradients_match_the_module_itself():
    module, obs = convolutional().eval(), torch.rand(2, 6, 2, 5, 5)
    (source,) = vt.Sources.from_modules([module], IMAGES)
    weights = torch.randn(3, 2, source.q.size, requires_grad=True)

    values = source.q(weights, obs.flatten(2))
    values.square().sum().backward()

    nn.utils.vector_to_parameters(weights[2, 0].detach(), module.parameters())
    module(obs[0]).square().sum().backward()
    torch.testing.assert_close(values[2, 0], module(obs[0]))
    torch.testing.assert_close(weights.grad[2, 0], torch.cat([x.grad.flatten() for x in module.parameters()]))


def test_categories_and_dictionaries_arrive_in_the_form_that_a_module_takes():
    cells = vt.Spaces(gs.Discrete(4, start=1), gs.Discrete(2))
    table, linear = nn.Embedding(5, 2), nn.Linear(4, 2, bias=False)
    keyed = vt.Spaces(gs.Dict(x=gs.Box(0, 1, (2,)), cell=gs.Discrete(2)), gs.Discrete(2))

    by_index, one_hot = vt.Sources.from_modules([table, linear], cells)
    (by_key,) = vt.Sources.from_modules([Calls(lambda obs: obs["x"] + obs["cell"][:, None])], keyed)

    torch.testing.assert_close(by_index.q(by_index.weights, torch.eye(4)), table.weight[1:])
    torch.testing.assert_close(one_hot.q(one_hot.weights, torch.eye(4)), linear.weight.T)
    assert by_key.q(by_key.weights, torch.tensor([[0.5, 0.25, 0, 1]])).tolist() == [[1.5, 1.25]]


def test_modules_that_differ_only_far_from_zero_are_different_architectures():
    first, same, other = vt.Sources.from_modules(
        [Functional(500.0), Functional(500.0), Functional(600.0)], VECTORS
    )

    assert first.q == same.q != other.q


def test_loading_asks_for_a_module_by_name_and_takes_weights_and_buffers_from_the_file(tmp_path):
    module, obs, path = convolutional(), torch.rand(6, 2, 5, 5), tmp_path / "set"
    vt.Sources.from_modules([module], IMAGES, names=["eye"]).save(path)

    with pytest.raises(ValueError, match=r"'eye' needs your own module Sequential.*modules="):
        vt.Sources.load(path)
    with pytest.raises(ValueError, match="none of those given has its layers"):
        vt.Sources.load(path, modules=[Functional()])
    (source,) = vt.Sources.load(path, modules=[Functional(), convolutional()])

    torch.testing.assert_close(source.q(source.weights, obs.flatten(1)), module.eval()(obs))


def test_an_agent_takes_its_module_again_and_notices_changed_code(tmp_path):
    env, path = gym.make("CartPole-v1"), tmp_path / "agent"
    agent = vt.Agent(env, vt.Sources.from_modules([Functional(0.5)], env), method="mean", seed=0, warmup=0)
    agent.learn(10)
    agent.save(path)

    with pytest.raises(ValueError, match="computes something else"):
        vt.Agent.load(path, env, modules=Functional(0.25))
    loaded = vt.Agent.load(path, env, modules=Functional(0.5))

    np.testing.assert_array_equal(loaded.q_values(np.ones(4)).mean, agent.q_values(np.ones(4)).mean)


def test_joining_sets_with_different_discounts_warns():
    first, second = (vt.Sources.from_modules(nn.Linear(4, 2), VECTORS, gamma=x) for x in (0.9, 0.95))

    with pytest.warns(UserWarning, match="different discounts"):
        assert (first + second).gamma is None


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(3, 2), r"flattened to \(n, 4\)"),
        (nn.Linear(4, 3), "gives 3 values"),
        (Calls(lambda x: (x[:, :2], None)), "returned tuple"),
        (Calls(lambda x: x[:, :2].log()), "NaN"),
        (Calls(lambda x: nn.functional.dropout(x[:, :2])), "different values for the same observation"),
    ],
)
def test_unfit_modules_are_refused(module, message):
    with pytest.raises(ValueError, match=message):
        vt.Sources.from_modules([module], VECTORS)
