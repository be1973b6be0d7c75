"""What the caller has set in Torch, Pyro and NumPy neither changes an agent nor is changed by it."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from agent_toys import MAIN, agent_of, digest, env_for, ring_sources

import pyro_vt as vt


@contextmanager
def changed(change, to, back):
    change(to)
    try:
        yield
    finally:
        change(back)


@contextmanager
def crowded_store():
    with pyro.get_param_store().scope():
        pyro.param("loc", torch.ones(1))
        yield
        assert list(pyro.get_param_store()) == ["loc"]


SETTINGS = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "float64": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "device": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "validation on": lambda: pyro.validation_enabled(True),
    "validation off": lambda: pyro.validation_enabled(False),
    "local parameters": lambda: pyro.settings.context(module_local_params=True),
    "handler": lambda: pyro.poutine.scale(scale=7.0),
    "store": crowded_store,
    "numpy errors": lambda: np.errstate(all="raise"),
}
LOG = pd.DataFrame({"obs": [0, 1, 2, 3], "action": 1, "reward": [0, 0, 1, 0]})


def life(method, sources, path):
    agent = agent_of(method, sources=sources)
    agent.fit(vt.Transitions.from_frame(LOG))
    agent.learn(5)
    agent.save(path, overwrite=True)
    agent = vt.Agent.load(path, agent.env)
    agent.learn(5)
    returns = agent.evaluate(env_for(method), 1)["return"].tolist()
    return digest(agent), returns, agent.q_values(0, draws=4).mean.tolist(), agent.predict(0)


def current():
    grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return grad, torch.get_default_dtype(), torch.get_default_device(), pyro.settings.get(), np.geterr()


@pytest.mark.parametrize("method", [*MAIN, "gvt", "bandit"])
def test_an_agent_lives_the_same_life_under_any_setting(method, tmp_path):
    expected = life(method, ring_sources(), tmp_path / "agent")

    for name, setting in SETTINGS.items():
        outside = ring_sources()
        with setting():
            before = current()
            sources = outside if name == "device" else ring_sources()

            assert life(method, sources, tmp_path / "agent") == expected, name
            assert current() == before, name


@pytest.mark.parametrize(("method", "settings"), [*((x, {}) for x in MAIN), ("gvt", {"guide": "AutoNormal"})])
def test_an_agent_on_the_cpu_touches_no_gpu(method, settings, monkeypatch):
    touched = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("_lazy_init", "get_rng_state", "set_rng_state", "manual_seed", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name, **__: touched.append(name))

    agent = agent_of(method, **settings)
    agent.learn(3)
    agent.q_values(0, draws=4)

    assert touched == []
