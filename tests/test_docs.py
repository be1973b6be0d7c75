"""The examples of the README and the manual, run in order on each page with far fewer steps."""

import re
import tomllib
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import stable_baselines3

import pyro_vt as vt
from pyro_vt import theory
from pyro_vt.core.agent import BaseAgent

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STEPS = 12


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    learn, evaluate, train, run = BaseAgent.learn, BaseAgent.evaluate, vt.Sources.train, vt.run
    brief = {"evaluations": 1, "eval_episodes": 1}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(BaseAgent, "learn", lambda self, steps, **x: learn(self, min(steps, STEPS), **x))
    monkeypatch.setattr(
        BaseAgent, "evaluate", lambda self, env, *_, **x: evaluate(self, env, 2, max_steps=STEPS)
    )
    monkeypatch.setattr(vt.Sources, "train", lambda envs, steps, **x: train(envs, STEPS, **x | brief))
    monkeypatch.setitem(
        vars(vt), "run", lambda *args, **x: run(*args, **x | {"runs": 2, "steps": STEPS, "workers": 1})
    )
    monkeypatch.setattr(
        theory, "fixed_point_study", lambda problems, f=theory.fixed_point_study: f(problems=2)
    )
    monkeypatch.setattr(
        theory, "finite_sample_study", partial(theory.finite_sample_study, 3, [8, 16], [0, 2, 4], steps=3)
    )
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_examples_run(page):
    names = {"__name__": "__main__"}
    if page.name == "README.md":
        for name, options in {"SAC": {"buffer_size": 10}, "PPO": {}}.items():
            getattr(stable_baselines3, name)("MlpPolicy", "Pendulum-v1", seed=0, **options).save(name.lower())

    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), names)

    for agent in (x for x in names.values() if isinstance(x, BaseAgent)):
        assert not agent.history.metrics.get("elbo", pd.Series()).isna().any()


def test_the_comparison_of_guides_runs():
    (config,) = blocks(ROOT / "docs" / "guides.md", "toml")

    results = vt.run(tomllib.loads(config))

    assert list(results.diagnostics.method.unique()) == ["cholesky", "rank-4", "stock"]
