"""Files that releases wrote, a folder for each format version. They are never regenerated."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import pyro_vt as vt

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "agents")]

import agent_toys  # noqa: E402
import toys  # noqa: E402

FIRST = Path(__file__).parent / "1"
EXPECTED = json.loads((FIRST / "expected.json").read_text())
CODE = {
    "student-t": {"prior": toys.student_t},
    "own": {"method": toys.Counter},
    "fvt-shop": {"modules": [toys.normed()]},
    "bandit-shop": {"modules": [toys.normed()]},
}


def make(name):
    if name == "rooms":
        return gym.make("pyro_vt/Rooms-v0", doors=(2.0, 8.0))
    return toys.Shop() if name == "shop" else gym.make(name)


def load(name, path=None):
    env = EXPECTED["agents"][name]["env"]
    kind = vt.HierarchicalAgent if "AGV" in env else vt.Agent
    return kind.load(path or FIRST / "agents" / f"{name}.safetensors", make(env), **CODE.get(name, {}))


@pytest.mark.parametrize("name", EXPECTED["agents"])
def test_a_released_agent_opens_whole_and_goes_on(name, tmp_path):
    expected, agent = EXPECTED["agents"][name], load(name)

    assert agent.history.steps == expected["steps"]
    assert agent.history.episodes["return"].tolist() == pytest.approx(expected["returns"], abs=1e-4)
    assert len(agent.history.metrics) == expected["metric_rows"]
    assert getattr(agent.sources, "names", None) == expected["sources"]
    if "actions" in expected:
        assert agent.predict(expected["obs"]).tolist() == expected["actions"]
    if "table" in expected:
        assert agent.tables()["mean"].tolist() == pytest.approx(expected["table"], abs=1e-4)
    if "rewards" in expected:
        held = agent.learner.replay.everything()
        found = zip(held.action[0].tolist(), held.reward[0].tolist(), strict=True)
        wanted = zip(expected["taken"], expected["rewards"], strict=True)
        np.testing.assert_allclose(sorted(found), sorted(wanted), atol=1e-4)
    if "rewards" in expected and agent.method != "fvt":  # That one now reports the optimal values instead.
        np.testing.assert_allclose(agent.q_values(expected["obs"], 4_096).mean, expected["values"], atol=0.03)

    agent.learn(5)
    agent.save(tmp_path / "agent")
    assert load(name, tmp_path / "agent").learn(5).steps == expected["steps"] + 10


def test_a_released_agent_that_never_took_a_step_opens_and_begins():
    agent = vt.Agent.load(FIRST / "agents" / "fvt-new.safetensors", agent_toys.env_for("fvt"))

    assert (agent.history.steps, agent.sources.names) == (0, ["goal 0", "goal 1"])
    assert agent.learn(5).steps == 5


@pytest.mark.parametrize("method", ["fvt", "gvt", "ddqn"])
def test_a_script_that_a_release_began_continues_from_its_checkpoint(method, tmp_path):
    path = shutil.copy(FIRST / "agents" / f"{method}.safetensors", tmp_path)
    env = agent_toys.Watched(agent_toys.env_for(method))
    released = load(method)

    agent = vt.Agent(env, released.sources, method=method, seed=0, **released.settings)
    agent.learn(70, checkpoint=path)

    assert (len(env.taken), vt.Agent.load(path).history.steps) == (10, 70)


@pytest.mark.parametrize("name", EXPECTED["sources"])
def test_released_sources_give_the_values_that_they_did(name):
    expected = EXPECTED["sources"][name]

    sources = vt.Sources.load(FIRST / "source-sets" / f"{name}.safetensors", modules=[toys.normed()])

    obs = expected["obs"] or np.arange(36 * 36).reshape(36, 36, 1) % 251
    assert (sources.names, sources.gamma) == (expected["names"], expected["gamma"])
    np.testing.assert_allclose(sources.q_values(obs), expected["values"], atol=1e-4)


@pytest.mark.parametrize("folder", ["results", "evaluated-results"])
def test_released_results_agree_with_their_own_table(folder):
    results = vt.Results.load(FIRST / folder)

    written = np.loadtxt(FIRST / folder / "episodes.csv", delimiter=",", skiprows=1, usecols=range(1, 6))
    assert results.episodes.drop(columns="method").to_numpy() == pytest.approx(written)
    assert results.methods == list(json.loads((FIRST / folder / "summary.json").read_text())["methods"])


@pytest.mark.parametrize(
    ("method", "settings"), [("ft", {}), ("fvt", {"fourier_pairs": 2, "hidden_features": 8})]
)
def test_an_experiment_that_a_release_began_continues(method, settings, tmp_path):
    out, steps = shutil.copytree(FIRST / f"interrupted-{method}", tmp_path / "out"), []

    options = {"runs": 2, "steps": 30, "seed": 0, "eval_every": 15, "eval_episodes": 1}
    vt.run("cartpole", {method: settings}, out=out, callback=lambda x: steps.append(x["step"]), **options)

    assert min(steps) == 21
