import ast
import importlib
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import pyro_vt as vt

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.parametrize("name", ["heating", "pendulum", "plant", "study"])
def test_examples_are_short_and_use_only_public_names(name):
    text = (EXAMPLES / f"{name}.py").read_text(encoding="utf-8")
    nodes = list(ast.walk(ast.parse(text)))

    assert len(text.splitlines()) < 60
    assert "from pyro_vt" not in text
    assert "import pyro_vt." not in text
    used = {x.attr for x in nodes if isinstance(x, ast.Attribute) and getattr(x.value, "id", "") == "vt"}
    assert used <= set(vt.__all__)


def test_the_plant_runs_from_a_log_to_an_export(example, tmp_path):
    agent, module = example("plant").main(tmp_path, logged_rows=200, steps=30, lookahead=3)

    saved = vt.Agent.load(tmp_path / "agent.safetensors", policies=example("plant").RULES)
    assert saved.history.steps == 30
    assert "logged" not in saved.deployed  # It knows the thermostat for the author of the log.
    assert (module is None) == (agent.deployed in agent.sources.names)


def test_the_pendulum_does_not_stay_with_a_first_rule_that_was_never_tried(example):
    agent = example("pendulum").main(400)

    # The first rule cannot hold this pendulum up, and earns about -600.
    assert agent.evaluate(example("pendulum").heavier(), 2)["return"].mean() > -400


def test_the_study_scores_every_method_on_every_run(example, tmp_path):
    results = example("study").main(tmp_path, runs=1, steps=3, workers=1)

    assert list(results.scores().dropna(axis=1)) == ["mine", "mine, bolder", "3-mgvt", "bandit", "scratch"]
    assert set(results.evaluations.step) == {0, 1, 2, 3}


def test_a_building_settles_where_heat_and_loss_balance_and_never_ends(example):
    building = example("heating").Building("office", draught=1.5)
    check_env(building, skip_render_check=True)
    building.reset(seed=0)

    observations, _, terminated, truncated, _ = zip(*(building.step(1) for _ in range(4_800)), strict=True)

    inside, outside = np.mean(observations, 0)[:2]
    assert inside - outside == pytest.approx(1.6 / 3 / (0.04 * 1.5), rel=0.02)
    assert not any(terminated + truncated)


@pytest.mark.usefixtures("example")
def test_the_heating_family_runs_from_its_file():
    from pyro_vt.experiments.config import override, read_config

    config = read_config(EXAMPLES / "heating.toml")
    override(config, "family.training.steps=5")

    results = vt.run(config, "ft-greedy", runs=2, steps=96)

    assert results.runs[0]["task"]["kind"] in results.runs[0]["sources"]
    assert results.scores().iloc[0, 0] == pytest.approx(results.episodes["return"][0] / 96)
