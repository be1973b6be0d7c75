import math

import pandas as pd
import pytest
from typer.testing import CliRunner

import pyro_vt as vt
from pyro_vt import presets
from pyro_vt.cli import app
from pyro_vt.experiments.config import read_config
from pyro_vt.experiments.experiment import Experiment
from pyro_vt.experiments.results import Results
from pyro_vt.reproduce import Figure, Preset, by_gradient_step, chosen, comparison, markdown, reproduce

EXPERIMENTS = [name for name in presets.names() if Preset.read(name).figure.script is None]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_presets_are_experiments_with_the_published_labels(name):
    full, quick = Experiment.parse(read_config(name)), Preset.read(name, quick=True)
    labels = {method.label for method in full.methods}
    assert set(quick.figure.published) <= labels | set(quick.figure.beside)
    coarse = Experiment.parse(quick.config).plan
    assert coarse.runs * coarse.steps < full.plan.runs * full.plan.steps


def test_choosing_figures():
    assert chosen(["3", "3a", "lambda"]) == ["3a", "3b", "lambda"]
    assert chosen([]) == presets.names()
    with pytest.raises(ValueError, match="Did you mean 'lambda'"):
        chosen(["lamda"])
    with pytest.raises(ValueError, match="share a folder"):
        chosen(["2a", "mine/2a.toml"])


def test_comparison_tells_a_touch_from_a_hold_and_places_the_interval():
    means = {"touch": [1, 0, 1], "dip": [0, 1, 0.9], "rise": [0, 1, 1.5], "low": [0, 0, 0.5]}
    published = {label: {"final": 0.95} for label in means}
    curves = pd.concat(
        pd.DataFrame({"method": label, "step": [100, 200, 300], "mean": mean, "margin": 0.1})
        for label, mean in means.items()
    )
    table = comparison(Figure(title="", threshold=1, published=published), curves, ceiling=2)
    assert table.reached.tolist() == [100, 200, 200, math.inf]
    assert table.held_from.tolist() == [300, math.inf, 200, math.inf]
    assert table.interval.tolist() == ["covers", "covers", "above", "below"]
    assert table.share_of_ceiling.tolist() == [0.5, 0.45, 0.75, 0.25]


def test_labels_stay_text_in_markdown():
    table = pd.DataFrame({"method": ["<b>a|b"], "final": [0.5], "margin": [0.25], "reached": [math.inf]})
    assert markdown(table).splitlines()[2] == r"| \<b\>a\|b | 0.5 ± 0.25 | never |"


def test_a_figure_matches_run_and_resumes(tmp_path):
    command = ["reproduce", "2c", "--quick", "--runs", "2", "--set", "steps=120", "--workers", "1"]
    assert CliRunner().invoke(app, [*command, "--out", str(tmp_path)]).exit_code == 0
    direct = vt.run("2c", ["1-mgvt"], runs=2, steps=120, guide="diagonal").episodes
    final = direct[direct.end_step <= 120].groupby("run").discounted_return.mean().mean()
    assert f"| 1-mgvt | 62.8 | {final:.3g} ± " in (tmp_path / "figures.md").read_text(encoding="utf-8")
    assert (tmp_path / "2c" / "figure.png").read_bytes().startswith(b"\x89PNG")

    lost, *kept = sorted((tmp_path / "2c" / "chunks").glob("[0-9]*"))
    written = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    assert CliRunner().invoke(app, [*command, "--out", str(tmp_path)]).exit_code == 0
    assert lost.exists()
    assert [path.stat().st_mtime_ns for path in kept] == written


def test_a_users_sweep(tmp_path):
    (tmp_path / "mine.toml").write_text(
        'family = "cartpole"\nmethods = ["ft"]\nruns = 2\nsteps = 100\n'
        '[figure]\nsweep = { key = "family.sources_per_run", values = [1, 3] }\n'
    )
    table = reproduce(str(tmp_path / "mine.toml"), out=tmp_path)["mine"]
    for count, score in zip([1, 3], table.score, strict=True):
        results = Results.load(tmp_path / "mine" / str(count))
        assert len(results.runs[0]["sources"]) == count
        assert results.scores().ft.mean() == pytest.approx(score)


def test_maml_is_drawn_by_gradient_step_beside_a_borrowed_curve(tmp_path):
    (tmp_path / "other.toml").write_text('family = "cartpole"\nmethods = ["ft"]\nruns = 2\nsteps = 100\n')
    (tmp_path / "mine.toml").write_text(
        'family = "cartpole"\nruns = 2\nsteps = 400\n'
        "[methods.maml-batch]\nepisodes = 3\nmeta_iterations = 1\nmeta_batch = 2\n"
        f"[figure]\naxis = 'gradient steps'\nbeside = {{ ft = '{tmp_path / 'other.toml'}' }}\n"
    )
    table = reproduce(str(tmp_path / "mine.toml"), out=tmp_path)["mine"]
    assert table.method.tolist() == ["maml-batch", "ft"]
    results = Results.load(tmp_path / "mine")
    second = [run.discounted_return.iloc[3:6].mean() for _, run in results.episodes.groupby("run")]
    assert by_gradient_step(results).set_index("step")["mean"][1] == pytest.approx(sum(second) / 2)


def test_throughput_runs_go_to_the_workers_once(tmp_path, monkeypatch):
    calls = []

    def in_turn(work, jobs, workers, scheduler):
        calls.append((len(jobs), workers))
        return (work(*job) for job in reversed(jobs))

    options = {"runs": 1, "assignments": ["steps=1000"]}
    (alone,) = reproduce("throughput-small", out=tmp_path / "alone", **options).values()
    monkeypatch.setattr("pyro_vt.reproduce.in_parallel", in_turn)
    for _ in range(2):
        (table,) = reproduce("throughput-small", out=tmp_path, workers=3, **options).values()

    assert calls == [(5, 3), (0, 3)]
    pd.testing.assert_frame_equal(table, alone)


def test_a_mistake_in_any_figure_stops_all_before_they_start(tmp_path):
    (tmp_path / "bad.toml").write_text('family = "cartpole"\nmethods = ["gtv"]\n')
    with pytest.raises(ValueError, match="gvt"):
        reproduce(["2c", str(tmp_path / "bad.toml")], out=tmp_path / "out")
    with pytest.raises(ValueError, match=r"'theory'.*'steps'"):
        reproduce(["2c", "theory"], out=tmp_path / "out", assignments=["steps=5"])
    assert not (tmp_path / "out").exists()
