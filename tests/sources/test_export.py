import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as gs
from torch import nn

import pyro_vt as vt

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
