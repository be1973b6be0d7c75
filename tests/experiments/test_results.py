import csv
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from study_toys import Always, Corridor, Dice, pushers

import pyro_vt as vt


def by_step(episodes, value):
    return np.repeat(value.to_numpy(), episodes.length.to_numpy())


@pytest.mark.parametrize("at", [1, 13, 30])
def test_scores_give_each_step_its_episodes_return(family, at):
    results = vt.run(family, [Dice, Always], runs=4)

    for (method, run), own in results.episodes.groupby(["method", "run"]):
        values = by_step(own, own.discounted_return)
        assert len(values) >= 30
        assert len(values) - own.length.iloc[-1] < 30
        assert results.scores(at).loc[run, method] == pytest.approx(values[:at].mean())


def test_a_known_policy_scores_its_closed_form():
    results = vt.run(vt.Family(Corridor, gamma=0.9), Always, runs=2, steps=10)

    np.testing.assert_allclose(results.scores(), 0.9**2)


def test_curves_average_the_latest_episodes_with_t_intervals():
    family = vt.Family(Corridor, {"slip": 0.3}, curve_episodes=3)
    results = vt.run(family, Dice, runs=5, steps=60, bias=0.8)

    curve = results.curves().set_index("step")
    for step in (8, 31, 60):
        ended = results.episodes[results.episodes.end_step <= step]
        means = [own.discounted_return.tail(3).mean() for _, own in ended.groupby("run")]
        interval = stats.ttest_1samp(means, 0).confidence_interval()
        assert curve["mean"][step] - curve.margin[step] == pytest.approx(interval.low)
        assert curve["mean"][step] + curve.margin[step] == pytest.approx(interval.high)
    assert np.isnan(curve["mean"][2])


def test_a_window_measures_reward_per_step():
    rewards = []
    family = vt.Family(Corridor, {"slip": 0.1}, gamma=0.5, window=1)

    results = vt.run(family, Always, runs=1, steps=20, callback=lambda x: rewards.append(x["reward"]))
    whole = vt.run(vt.Family(Corridor, gamma=0.5, window=100), Always, runs=1, steps=30)

    assert results.scores().iloc[0, 0] == pytest.approx(np.mean(rewards))
    assert whole.scores().iloc[0, 0] == pytest.approx(1 / 3)


def test_gains_are_paired_against_scratch_and_the_verdict_follows_them():
    methods = {"right": Always, "left": {"method": Always, "action": 5}, "ddqn": {"updates": 0}}
    results = vt.run(vt.Family(Corridor, {"slip": 0.1}), methods, runs=8, steps=60)

    scores = results.scores()
    interval = stats.ttest_rel(scores.right, scores.ddqn).confidence_interval()
    gain = results.gains().loc["right"]
    assert (gain.gain - gain.margin, gain.gain + gain.margin) == pytest.approx(tuple(interval))
    assert gain.ahead == 8
    assert "right helps" in results.verdict()
    assert "left hurts" in results.verdict()


def test_the_verdict_is_against_the_best_simple_alternative():
    family = vt.Family(Corridor, {"slip": 0.1}, pushers())
    frozen = {"updates": 0, "epsilon_start": 0, "epsilon_end": 0}
    methods = {"noisy": {"method": Dice, "bias": 0.8}, "ddqn": {"updates": 0}, "bandit": frozen}
    results = vt.run(family, methods, runs=8, steps=200)

    scores = results.scores()
    assert scores.ddqn.mean() < scores.noisy.mean() < scores.bandit.mean()
    assert results.baselines == ["bandit", "ddqn"]
    assert results.gains().gain.noisy == pytest.approx((scores.noisy - scores.bandit).mean())
    (line,) = results.verdict().splitlines()
    assert line.startswith(f"noisy hurts: {(scores.noisy - scores.bandit).mean():+.3f} ± ")
    assert f"; {(scores.noisy - scores.ddqn).mean():+.3f} ± " in line


def test_returns_can_be_scored_without_the_discount(tmp_path):
    family = vt.Family(Corridor, gamma=0.9)
    results = vt.run(family, Always, runs=2, steps=9, out=tmp_path)

    np.testing.assert_allclose(results.with_measure("return").scores(), 1)
    np.testing.assert_allclose(results.with_measure("reward_per_step").scores(), 1 / 3)
    vt.run(family, Always, runs=2, steps=9, out=tmp_path, measure="return")
    assert json.loads((tmp_path / "summary.json").read_text())["methods"]["Always"]["score"] == 1
    assert Corridor.steps_taken == 18
    with pytest.raises(ValueError, match="Did you mean 'return'"):
        results.with_measure("returns")


def test_only_an_experiment_with_sources_is_advised_to_add_bandit(family):
    assert "bandit" in vt.run(family, Always, runs=1).verdict()
    assert vt.run("agv", "fcfs", runs=1, steps=5).verdict() == ""


def test_trust_names_each_runs_own_sources(family):
    results = vt.run(family, {"m": {"method": "mgvt", "tighten": 1}}, runs=3, steps=5)

    trust = results.trust.pivot_table("trust", "run", "source")
    assert list(trust.columns) == ["left", "right"]
    np.testing.assert_allclose(trust.sum(axis=1), 1, rtol=1e-5)
    assert list(results.most_trusted().source) == list(trust.idxmax(axis=1))


def test_the_files_hold_the_results_and_labels_stay_text(family, tmp_path):
    labels = ["=1+1", "@x", "-1", 'a,"b"', "007", "$x_$"]
    results = vt.run(family, dict.fromkeys(labels, Dice), runs=2, out=tmp_path)

    with (tmp_path / "episodes.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["method", "run", "end_step", "length", "return", "discounted_return"]
    assert list(dict.fromkeys(row[0] for row in rows)) == ["'=1+1", "'@x", "'-1", *labels[3:]]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["methods"]["007"]["score"] == pytest.approx(results.scores()["007"].mean())
    assert [run["task"] for run in summary["runs"]] == [run["task"] for run in results.runs]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert list(vt.Results.load(tmp_path).scores().columns) == labels


@pytest.mark.usefixtures("quick_plots")
def test_loading_says_what_is_wrong_with_a_folder(family, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no experiment"):
        vt.Results.load(tmp_path)
    whole = vt.run(family, Dice, runs=4, chunk_runs=2, out=tmp_path)
    second = tmp_path / "chunks" / "0-2.safetensors"
    pd.testing.assert_frame_equal(vt.Results.load(tmp_path).episodes, whole.episodes)

    second.write_bytes(second.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{second.name}.*truncated"):
        vt.Results.load(tmp_path)
    second.unlink()
    with pytest.warns(UserWarning, match="2 of 4 runs"):
        assert list(vt.Results.load(tmp_path).scores().Dice.isna()) == [False, False, True, True]
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("format_version = ", "format_version = 99"))
    with pytest.raises(ValueError, match=r"config\.toml.*newer"):
        vt.Results.load(tmp_path)
