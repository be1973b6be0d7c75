import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces as gs
from torch import nn
from torch.utils._pytree import tree_map

import pyro_vt as vt
from pyro_vt.core.source import Network, Source
from pyro_vt.models import MLP, Bounded, Standardised

ALONE = """
import sys
sys.modules["pyro_vt"] = sys.modules["pyro"] = sys.modules["gymnasium"] = None
import torch
for module, obs, expected in torch.load(sys.argv[1], weights_only=False):
    torch.testing.assert_close(module(obs), expected, rtol=1e-4, atol=1e-5)
    print("equal")
"""


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.out = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 4)

    def forward(self, x):
        return self.out(x + self.norm(self.inner(x)).relu())


def rooms_agent(method, own=False):
    torch.manual_seed(0)
    env, sources = gym.make("pyro_vt/Rooms-v0"), vt.Sources.builtin("rooms")[:2]
    if own:
        sources += vt.Sources.from_modules([Residual()], env)
    agent = vt.Agent(env, sources, method=method, seed=0)
    agent.learn(60)
    return agent


def test_exported_modules_run_in_a_process_without_the_package(tmp_path):
    obs = 10 * torch.rand(3, 9, 2, generator=torch.Generator().manual_seed(0))
    agents = [rooms_agent("1-mgvt"), *(rooms_agent(x, own=True) for x in ("gpi", "fvt"))]
    cases = [
        (
            agent.export(),
            obs,
            torch.tensor(agent.learner.values(obs.view(1, -1, 2)).numpy()).float().view(3, 9, 4),
        )
        for agent in agents
    ]
    torch.save(cases, tmp_path / "modules.pt")

    done = subprocess.run(
        [sys.executable, "-c", ALONE, tmp_path / "modules.pt"], capture_output=True, text=True
    )

    assert done.stdout.split() == ["equal"] * len(agents), done.stderr


def test_an_export_takes_structured_observations_and_is_a_copy():
    space = gs.Dict(level=gs.Box(0, 9, (2, 2)), mode=gs.Discrete(3, start=1))
    space.seed(0)
    agent = vt.Agent(vt.Spaces(space, gs.Discrete(2)), method="ddqn", seed=0)
    obs = space.sample()
    expected = agent.q_values(obs).mean

    module = agent.export()
    agent.observe(obs, 0, 1.0, obs)

    values = module({key: torch.as_tensor(value) for key, value in obs.items()})
    np.testing.assert_allclose(values.detach(), expected, atol=1e-6)
    assert not np.allclose(agent.q_values(obs).mean, expected, atol=1e-6)


def test_a_module_that_branches_on_its_input_is_refused_rather_than_recorded_wrongly():
    class Branching(nn.Linear):
        def forward(self, x):
            return torch.stack([super(Branching, self).forward(row if row[0] > 0 else -row) for row in x])

    env = gym.make("CartPole-v1")
    agent = vt.Agent(env, vt.Sources.from_modules([Branching(4, 2)], env), method="mean")

    with pytest.raises(ValueError, match="cannot be recorded"):
        agent.export()


@pytest.mark.parametrize("method", ["mean", "gpi", "bandit", "fvt"])
def test_a_finished_agent_joins_a_set_as_it_was(method, tmp_path):
    agent, obs = rooms_agent(method, own=True), np.random.default_rng(0).uniform(0, 10, (50, 2))
    expected = agent.predict(obs)

    sources = agent.sources + agent
    agent.learn(20)
    sources.save(tmp_path / "set")

    joined = vt.Sources.load(tmp_path / "set", modules=Residual())[-1:]
    assert (len(sources), joined.names) == (4, [f"{method} agent"])
    np.testing.assert_array_equal(vt.Agent(agent.spaces, joined, method="mean").predict(obs), expected)


VECTOR = gs.Box(-3, 3, (2,))
TORQUES = gs.Box(np.float32([-0.2, 0.5]), np.float32([0.1, 2.0]))
KEYED = gs.Dict(level=gs.Box(0, 9, (2, 2)), mode=gs.Discrete(3, start=1))


def program(module, *example):
    shapes = tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
    return torch.export.export(module, example, dynamic_shapes=shapes).module()


def following(observations, actions, squash=False):
    """An agent whose one source is a random policy network."""
    spaces = vt.Spaces(observations, actions)
    q = MLP(
        Standardised(spaces.inputs, (0.5,) * spaces.inputs, (2.0,) * spaces.inputs, 1.0), (9,), spaces.actions
    )
    weights = torch.randn(q.size, generator=torch.Generator().manual_seed(0))
    q = Bounded(q, tuple(actions.low.tolist()), tuple(actions.high.tolist()), True, 2.0) if squash else q
    return vt.Agent(spaces, vt.Sources([Source("net", policy=Network(q, weights))], spaces), seed=0)


def batch_of(space, count):
    batched = gym.vector.utils.batch_space(space, count)
    batched.seed(count)
    return batched.sample()


@pytest.mark.parametrize(
    ("observations", "actions", "squash"),
    [
        (VECTOR, gs.Discrete(4, start=-1), False),
        (VECTOR, TORQUES, True),
        (gs.Discrete(5), TORQUES, False),
        (KEYED, gs.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [5, 0]]), False),
        (gs.Tuple([VECTOR, gs.MultiBinary(2)]), gs.Box(-2, 2, (2, 2), np.int32), False),
        (VECTOR, gs.Box(-0.1, 0.1, (), float), False),
    ],
)
def test_an_exported_policy_gives_the_agents_actions_also_as_a_program(observations, actions, squash):
    agent = following(observations, actions, squash)
    few = tree_map(torch.as_tensor, batch_of(observations, 2))
    obs = batch_of(observations, 30)
    expected = torch.as_tensor(agent.predict(obs))

    module = agent.export(policy=True)

    for form in (module, agent.export(), program(module, few)):
        torch.testing.assert_close(form(tree_map(torch.as_tensor, obs)), expected)
    assert module(tree_map(lambda x: x[0], few)).numpy() in actions


@pytest.mark.parametrize("method", ["fvt", "gpi", "1-mgvt"])
def test_a_program_of_the_values_serves_any_batch(method):
    agent, obs = rooms_agent(method, own=method != "1-mgvt"), 10 * torch.rand(3, 2)
    values, policy = agent.export(), agent.export(policy=True)

    for module in (values, policy):
        torch.testing.assert_close(program(module, obs[:2])(obs), module(obs))
    assert policy(obs).tolist() == values(obs).argmax(-1).tolist() == agent.predict(obs.numpy()).tolist()


@pytest.mark.parametrize(
    "build",
    [
        lambda: following(KEYED, TORQUES, True),
        lambda: following(VECTOR, gs.MultiDiscrete([2, 3])),
        lambda: rooms_agent("fvt"),
    ],
)
def test_an_onnx_export_gives_the_agents_actions_and_is_a_source(build, tmp_path):
    agent = build()

    agent.export(tmp_path / "policy.onnx")

    (file,) = tmp_path.iterdir()
    session, sources = onnxruntime.InferenceSession(file), vt.Sources.from_onnx(file, agent.spaces)
    for count in (1, 12):
        obs = batch_of(agent.spaces.observation_space, count)
        (actions,) = session.run(["action"], obs if isinstance(obs, dict) else {"obs": np.float32(obs)})
        np.testing.assert_allclose(actions, agent.predict(obs), atol=1e-5)
        np.testing.assert_allclose(sources.actions(obs)[0], actions, atol=1e-6)


def test_an_agent_that_has_met_masks_exports_a_policy_that_obeys_them(tmp_path):
    agent, obs = following(VECTOR, gs.Discrete(4)), batch_of(VECTOR, 12)
    agent.observe(obs[0], 0, 0.0, obs[1], next_allowed=[1, 1, 0, 1])
    allowed = np.eye(4)[agent.predict(obs)] == 0

    module = agent.export(tmp_path / "policy.onnx")

    expected, session = agent.predict(obs, allowed), onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert allowed[np.arange(12), expected].all()
    np.testing.assert_array_equal(session.run(["action"], {"obs": obs, "allowed": allowed})[0], expected)
    for form in (module, program(module, torch.tensor(obs[:2]), torch.tensor(allowed[:2]))):
        np.testing.assert_array_equal(form(torch.tensor(obs), torch.tensor(allowed)), expected)


def test_what_cannot_be_exported_is_named(tmp_path):
    env = gym.make("CartPole-v1")
    agent = vt.Agent(env, vt.Sources.from_policies({"lean": lambda obs: int(obs[2] > 0)}, env))

    for path in (None, tmp_path / "policy.onnx"):
        with pytest.raises(ValueError, match="your own function 'lean'"):
            agent.export(path)
    with pytest.raises(ValueError, match=r"writes \.onnx files"):
        following(VECTOR, TORQUES).export(tmp_path / "policy.pt")
    assert not list(tmp_path.iterdir())
