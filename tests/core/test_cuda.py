"""Every method on a real GPU, where there is one."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import autoguide

import pyro_vt as vt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")

OBS = np.linspace(-0.1, 0.1, 8).reshape(2, 4)
METHODS = [
    ("fvt", {}),
    ("fvt", {"handover": 16}),
    ("fvt", {"guide": "diagonal"}),
    ("fvt", {"guide": autoguide.AutoNormal}),
    ("gvt", {}),
    ("2-mgvt", {"tighten": 2}),
    ("1-mgvt", {"guide": "low-rank", "split_batch": True}),
    ("1-mgvt", {"guide": autoguide.AutoNormal}),
    *((name, {}) for name in ("nt", "ddqn", "ft", "ft-greedy", "gpi", "mean", "bandit")),
]


def cart_pole():
    return gym.make("pyro_vt/CartPole-v0")


def agent_on(device, method, **settings):
    sources = vt.Sources.builtin("cartpole").sample(3, seed=0)
    return vt.Agent(cart_pole(), sources, method=method, seed=0, device=device, **settings)


@pytest.mark.parametrize(("method", "settings"), METHODS)
def test_an_agent_resumes_exactly_and_opens_on_the_cpu(tmp_path, method, settings):
    whole, halved = (agent_on("cuda", method, **settings) for _ in range(2))
    code = {"guide": settings["guide"]} if callable(settings.get("guide")) else {}
    whole.learn(80)
    halved.learn(40)
    halved.save(tmp_path / "agent")
    resumed = vt.Agent.load(tmp_path / "agent", halved.env, device="cuda", **code)
    resumed.learn(40)
    resumed.save(tmp_path / "agent")
    on_host = vt.Agent.load(tmp_path / "agent", device="cpu", **code)

    np.testing.assert_array_equal(resumed.q_values(OBS).mean, whole.q_values(OBS).mean)
    np.testing.assert_array_equal(on_host.predict(OBS), whole.predict(OBS))
    exported = [agent.export()(torch.tensor(OBS).float()).detach() for agent in (on_host, whole)]
    np.testing.assert_allclose(*exported, rtol=1e-3)


@pytest.mark.parametrize("method", ["fvt", "2-mgvt"])
def test_beliefs_can_be_inspected(method):
    agent = agent_on("cuda", method)
    agent.learn(60)
    draws = agent.to_arviz(OBS, draws=400).posterior["q"]

    np.testing.assert_allclose(draws.mean(("chain", "draw")), agent.q_values(OBS).mean, rtol=0.1)
    assert sum(agent.trust().values()) == pytest.approx(1)
    assert "relies on" in str(agent.diagnose())


def test_a_log_corrects_a_wrong_source():
    rng, spaces = np.random.default_rng(0), vt.Spaces(gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2))
    obs, actions = np.float32(rng.uniform(-1, 1, (300, 4))), rng.integers(2, size=300)
    log = pd.DataFrame({"obs": list(obs), "action": actions, "reward": actions, "terminated": True})
    wrong = torch.nn.Linear(4, 2)
    wrong.weight.data, wrong.bias.data = torch.zeros(2, 4), torch.tensor([1.0, 0.0])
    agent = vt.Agent(spaces, vt.Sources.from_modules([wrong], spaces, gamma=0.9), seed=0, device="cuda")

    agent.fit(vt.Transitions.from_frame(log))

    assert (agent.predict(obs) == 1).all()


def test_rules_with_box_actions_are_tried_as_on_the_cpu():
    def returns(device):
        env = gym.make("Pendulum-v1")
        rules = {"swing": lambda obs: [2.0 if obs[2] > 0 else -2.0], "rest": lambda obs: [0.0]}
        agent = vt.Agent(env, vt.Sources.from_policies(rules, env), seed=0, device=device)
        return agent.learn(200).episodes["return"]

    np.testing.assert_allclose(returns("cuda"), returns("cpu"), rtol=1e-3)


def test_runs_advance_together():
    methods = {name: {"method": name} for name in ("fvt", "1-mgvt", "ddqn")}
    methods["maml"] = {"method": "maml", "meta_iterations": 2}

    results = vt.run("cartpole", methods, runs=3, steps=300, seed=0, device="cuda")

    assert results.episodes.groupby(["method", "run"]).ngroups == 12
