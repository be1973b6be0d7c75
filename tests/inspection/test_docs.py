import re
import tomllib
from pathlib import Path

import numpy as np

import pyro_vt as vt

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_examples_of_guides_and_priors_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, guides = {}, []
    for block in blocks("guides.md", "python"):
        assert len(block.splitlines()) < 30
        exec(block, names)
        agent = names["agent"]
        guides.append(type(getattr(agent.guide, "inner", agent.guide)).__name__)
        assert np.isfinite(agent.history.metrics.get("elbo", 0)).all()

    assert guides == ["LowRankGuide", "AutoNormalizingFlow", "AutoNormal", "AutoNormal"]
    assert 0.002 < names["scale"].median() < 0.005


def test_the_comparison_of_guides_runs():
    (config,) = blocks("guides.md", "toml")

    results = vt.run(tomllib.loads(config), runs=1, steps=2)

    assert list(results.diagnostics.method) == ["cholesky", "rank-4", "stock"]


def test_the_example_of_inspection_runs(capsys):
    (block,) = blocks("inspection.md", "python")
    names = {}

    exec(block, names)

    assert "Residuals" in capsys.readouterr().out
    assert names["data"].posterior["q"].shape == (1, 1000, 1, 4)
