from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import pyro_vt as vt
from pyro_vt.cli import app
from pyro_vt.experiments.measures import improvements, interquartile_means

MARKUP = r'<script>alert("$\nonsense$")</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def named(rooms_sources):
    first, *others = rooms_sources
    return vt.Sources([replace(first, name=MARKUP), *others], rooms_sources.spaces)


@pytest.fixture(scope="module")
def folder(named, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    methods = {MARKUP: {"method": "gvt", "guide": "diagonal"}, "nt": "nt"}
    vt.run(vt.Family("pyro_vt/Rooms-v0", sources=named, name=MARKUP), methods, runs=3, steps=50, out=folder)
    return folder


def test_the_report_stands_alone_and_names_stay_text(folder):
    assert CliRunner().invoke(app, ["report", str(folder)]).exit_code == 0

    page = Page((folder / "report.html").read_text(encoding="utf-8"))

    assert "script" not in page.tags
    assert page.text.count(MARKUP) >= 5
    assert [link[:15] for link in page.links] == ["data:image/png;"] * 4
    assert f"are {vt.Results.load(folder).diagnostics.residual_ratio.median():.2g} times" in page.text


def test_notebook_displays_keep_names_as_text(named, folder):
    agent = vt.Agent(named.spaces, named[[0]], method="gvt", guide="diagonal", seed=0)
    agent.observe([0, 0], 0, 0.25, [0, 1], terminated=True)

    for shown in (named, agent, agent.diagnose(), vt.Results.load(folder)):
        page = Page(shown._repr_html_())
        assert "script" not in page.tags
        assert MARKUP in page.text
    assert "0.25" in Page(agent.history._repr_html_()).text


def test_the_interquartile_mean_ignores_the_extremes():
    found = interquartile_means(pd.DataFrame({"a": [-100, 0, 1, 2, 3, 4, 50, 900]})).loc["a"]

    assert found.estimate == 2.5
    assert found.low < 2.5 < found.high


def test_improvement_is_paired_and_its_interval_binomial():
    base = np.arange(100.0)
    scores = pd.DataFrame({"a": base + np.where(base < 70, 0.1, -0.1), "b": base, "twin": base})

    found = improvements(scores)

    assert found.loc["a", "b"].tolist() == pytest.approx(
        [0.7, *np.divide(stats.binom.interval(0.95, 100, 0.7), 100)], abs=0.011
    )
    assert found.loc["b", "twin"].tolist() == [0.5, 0.5, 0.5]
