import dataclasses
import datetime
import errno
import os
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from study_toys import GOALS, Always, Corridor, Dice, assert_same, pushers, slip_of

import pyro_vt as vt
from pyro_vt.experiments.run import RunsFailed
from pyro_vt.experiments.solve import Training

pytestmark = pytest.mark.usefixtures("quick_plots")

SMALL = {"runs": 4, "chunk_runs": 2, "explore_steps": 10}
TRAINING = {"count": 2, "steps": 10, "hidden": [3], "evaluations": 1, "eval_episodes": 1, "chunk_runs": 1}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_runs_repeat_bit_for_bit_whatever_runs_beside_them(family):
    alone = vt.run(family, "ft", **SMALL)
    together = vt.run(family, [Dice, "ft"], **SMALL | {"runs": 6})

    for name in ("episodes", "metrics"):
        table, own = getattr(together, name), getattr(alone, name)
        shared = table[(table.method == "ft") & (table.run < 4)][own.columns].reset_index(drop=True)
        assert_frame_equal(shared, own, check_exact=True)
    assert together.runs[:4] == alone.runs
    assert not vt.run(family, "ft", seed=1, **SMALL).metrics.equals(alone.metrics)


def test_a_run_is_the_agent_with_its_seed(family):
    results = vt.run(family, "ft", runs=1, seed=3)

    agent = vt.Agent(Corridor(**results.runs[0]["task"]), family.pool, method="ft", seed=3)
    agent.learn(30)
    assert_frame_equal(agent.history.metrics, results.metrics, check_exact=True)


def test_with_no_method_named_the_default_meets_the_simple_alternatives(family):
    methods = vt.run(family, runs=2, steps=10).config["methods"]

    assert list(methods)[1:] == ["ft-greedy", "ddqn", "bandit"]
    assert [methods["bandit"][key] for key in ("updates", "epsilon_start", "epsilon_end")] == [0, 0, 0]
    assert methods["ddqn"]["explore_steps"] == 3
    assert vt.run(vt.Family(Corridor), runs=1, steps=2).methods == ["ddqn"]


def test_evaluation_leaves_training_untouched(tmp_path):
    family = vt.Family(Corridor, sources=pushers(), gamma=0.9, steps=25)
    plain = vt.run(family, ["ft", Dice], **SMALL)
    results = vt.run(family, ["ft", Dice], eval_every=10, eval_episodes=2, out=tmp_path, **SMALL)

    assert_frame_equal(results.episodes, plain.episodes, check_exact=True)
    assert_frame_equal(results.metrics, plain.metrics, check_exact=True)
    written = pd.read_csv(tmp_path / "evaluations.csv")
    assert sorted(set(written.step)) == [0, 10, 20, 25]
    assert (written.groupby(["method", "run", "step"]).size() == 2).all()
    np.testing.assert_allclose(written[written.method == "Dice"].discounted_return, 0.9**2)


def test_evaluation_normalises_observations_as_training_does():
    first_seen = []

    class Starts(Dice):
        def act(self, obs):
            return 6

        def predict(self, obs):
            first_seen.append(float(obs[0]))
            return 5

    family = vt.Family(lambda: gym.wrappers.NormalizeObservation(Corridor()), steps=6)
    vt.run(family, Starts, runs=1, eval_every=6, eval_episodes=1)

    places = np.array([0, 1, 2, 3, 0, 1, 2, 3, 0])  # Two episodes of training, and the evaluation's start.
    assert first_seen[8] == pytest.approx(-places.mean() / places.std(), abs=1e-3)


def test_sources_are_scored_on_observations_normalised_as_in_training():
    env, scored = (gym.wrappers.NormalizeObservation(Corridor()) for _ in range(2))
    scored.update_running_mean = False

    vt.Sources.train(env, 20, eval_envs=[scored], evaluations=1, eval_episodes=1, hidden=[2])

    assert scored.obs_rms.var == env.obs_rms.var != 1


@pytest.mark.parametrize(
    ("values", "written"),
    [
        ([datetime.date(2025, 1, 1), datetime.date(2025, 7, 1)], ["2025-01-01", "2025-07-01"]),
        ([Path("north.csv"), Path("south.csv")], ["north.csv", "south.csv"]),
        ([(1, 2), (2, 1)], [[1, 2], [2, 1]]),
        ([np.zeros(2), np.ones(2)], [[0, 0], [1, 1]]),
    ],
    ids=["date", "path", "tuple", "array"],
)
def test_a_task_of_any_values_is_stored_and_never_given_its_own_solution(values, written, tmp_path):
    tasks = [{"site": value} for value in values]
    family = vt.Family(lambda site: Corridor(), tasks, training=TRAINING, sources_per_run=1, steps=3)
    vt.run(family, Always, runs=2, out=tmp_path)

    results = vt.run(family, Always, runs=6, out=tmp_path)

    others = {"custom-0": written[1], "custom-1": written[0]}
    assert [run["task"]["site"] for run in results.runs] == [others[x["sources"][0]] for x in results.runs]


def test_a_callback_gets_named_metrics_and_stops_only_its_run(family):
    reports = []

    def callback(report):
        reports.append(report)
        return np.bool_((report["run"], report["step"]) != (1, 12))

    whole = vt.run(family, Dice, runs=3)
    results = vt.run(family, Dice, runs=3, eval_every=15, eval_episodes=1, callback=callback)

    assert all(x["seen"] == x["step"] and x["method"] == "Dice" for x in reports)
    assert {x["step"] for x in reports if "evaluation/return" in x} == {15, 30}
    ends = [(x["step"], x["return"]) for x in reports if x["run"] == 2 and "return" in x]
    assert ends == list(
        whole.episodes.query("run == 2 and end_step <= 30")[["end_step", "return"]].itertuples(False)
    )
    assert results.episodes.query("run == 1").length.sum() == 12
    assert results.unfinished[["run", "step", "failed"]].to_numpy().tolist() == [[1, 12, False]]
    assert_frame_equal(results.scores().drop(1), whole.scores().drop(1))


def test_tensorboard_gets_the_episodes(family, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = vt.run(family, {"..": Dice}, runs=1, steps=50, out=tmp_path, tensorboard=True)
    agent = vt.Agent(Corridor(**results.runs[0]["task"]), method=Dice, seed=0, gamma=0.9)
    agent.learn(20, tensorboard=tmp_path / "agent")
    agent.learn(30, tensorboard=tmp_path / "agent")

    expected = agent.history.episodes
    for folder in (tmp_path / "tensorboard" / "%2E%2E" / "run-0", tmp_path / "agent"):
        events = EventAccumulator(str(folder)).Reload()
        logged = [(x.step, x.value) for x in events.Scalars("episode/length")]
        assert logged == list(zip(expected.end_step, expected.length, strict=True))
        assert [(x.step, x.value) for x in events.Scalars("seen")] == [(50, 50)]


@pytest.mark.parametrize("fault", [RuntimeError("sensor offline"), float("nan")])
def test_a_failed_run_takes_no_other_and_is_the_only_one_tried_again(family, faults, tmp_path, fault):
    options = {"runs": 3, "explore_steps": 10}
    whole = vt.run(family, "ft", **options)
    faults[slip_of(family, 1)] = fault

    with pytest.warns(UserWarning, match="run 1 of ft, at step 10.*(offline|nan)"):
        results = vt.run(family, "ft", out=tmp_path, **options)
    assert_frame_equal(
        results.metrics, whole.metrics.query("run != 1").reset_index(drop=True), check_exact=True
    )
    assert list(results.scores().ft.isna()) == [False, True, False]
    assert "Traceback" in (tmp_path / "unfinished.csv").read_text()

    faults.clear()
    Corridor.steps_taken = 0
    assert_same(vt.run(family, "ft", out=tmp_path, **options), whole)
    assert Corridor.steps_taken == whole.episodes.query("run == 1").length.sum()
    assert not (tmp_path / "unfinished.csv").exists()


def test_when_every_run_fails_the_traceback_is_raised(family, faults):
    faults["all"] = KeyError("valve")

    with pytest.raises(RunsFailed, match=r"(?s)study_toys.*valve"):
        vt.run(family, Dice, runs=2)
    with pytest.raises(RunsFailed, match="A list in tasks is one value"):
        vt.run(vt.Family(Corridor, {"slip": (0.0, 0.2)}), Dice, runs=1)


@pytest.mark.parametrize("trouble", ["interrupt", "full disk"])
def test_the_same_call_continues_after_trouble(family, faults, tmp_path, monkeypatch, trouble):
    whole = vt.run(family, "ft", **SMALL)
    sync = os.fsync

    def until_full(descriptor):
        if list(tmp_path.glob("chunks/0-*")):
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        if trouble == "interrupt":
            faults[slip_of(family, 3)] = KeyboardInterrupt()
        else:
            patch.setattr(os, "fsync", until_full)
        with pytest.raises((KeyboardInterrupt, OSError)):
            vt.run(family, "ft", out=tmp_path, **SMALL)
    faults.clear()
    Corridor.steps_taken = 0

    assert [path.name for path in (tmp_path / "chunks").iterdir()] == ["0-0.safetensors"]
    assert_same(vt.run(family, "ft", out=tmp_path, **SMALL), whole)
    assert Corridor.steps_taken == whole.episodes.query("run >= 2").length.sum()


def test_the_written_configuration_reruns_an_experiment_made_of_objects(family, tmp_path):
    methods = {"a.b": {"method": Dice, "bias": np.float64(0.7)}, "g": "gvt", "f": {"method": "ft", "lr": 0.1}}
    first = vt.run(family, methods, runs=np.int64(2), steps=10, eval_every=10, out=tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "moved")
    config = tmp_path / "moved" / "config.toml"
    text = config.read_text()

    assert_same(vt.run(config, out=tmp_path / "second"), first)
    Corridor.steps_taken = 0
    assert_same(vt.run(config, out=tmp_path / "moved"), first)
    assert Corridor.steps_taken == 0
    assert config.read_text() == text


class Sampler:
    def __call__(self, rng):
        return {}


@pytest.mark.parametrize(
    ("changes", "method", "name"),
    [
        ({"env": lambda **task: Corridor(**task)}, Dice, "<lambda>"),
        ({"env": partial(Corridor, slip=0.1)}, Dice, "Corridor with"),
        ({"tasks": Sampler()}, Dice, "Sampler"),
        ({}, type("Mine", (Dice,), {"__module__": "__main__"}), "__main__:Mine"),
    ],
)
def test_a_configuration_says_when_only_its_script_can_rerun_it(family, tmp_path, changes, method, name):
    vt.run(dataclasses.replace(family, **changes), method, runs=1, steps=1, out=tmp_path)

    assert (tmp_path / "config.toml").read_text().startswith("# Only the script")
    with pytest.raises(ValueError, match=f"{name}.*Run that script again"):
        vt.run(tmp_path / "config.toml")


def test_a_family_takes_its_sources_discount_and_a_list_of_tasks():
    tasks = [{"goal": 1}, {"goal": 1, "slip": 0.0}]
    family = vt.Family(Corridor, tasks, pushers())

    results = vt.run(family, Always, runs=8, steps=3)

    np.testing.assert_allclose(results.scores(), 0.9**2)
    assert {len(run["task"]) for run in results.runs} == {1, 2}
    assert family.tasks_to_solve(2, 0) == tasks


def test_a_folder_is_never_resumed_as_another_experiment(family, tmp_path):
    def with_slip(slip):
        return dataclasses.replace(family, tasks=lambda _: {"slip": slip})

    own = with_slip(0.1)
    vt.run(own, [Dice, Always], runs=2, out=tmp_path)
    before = contents(tmp_path)

    for other, methods, options, cause in [
        (own, [Dice, Always], {"bias": 0.4}, "methods.Dice.bias"),
        (own, [Always, Dice], {}, "list of methods"),
        (own, [Dice, Always], {"seed": 1}, "seed"),
        (dataclasses.replace(own, sources=pushers(2.0)), [Dice, Always], {}, "other sources"),
        (with_slip(0.2), [Dice, Always], {}, "other tasks"),
    ]:
        with pytest.raises(ValueError, match=cause):
            vt.run(other, methods, runs=2, out=tmp_path, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["episodes.csv", "config.toml", "sources.safetensors"])
def test_files_of_others_are_never_overwritten(family, tmp_path, name):
    (tmp_path / name).write_text("mine = 1")

    with pytest.raises(ValueError, match=name):
        vt.run(family, Dice, out=tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine = 1"}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"methods": "gtv"}, "Did you mean 'gvt'"),
        ({}, {"methods": "gvt", "lamm": 1}, "Did you mean 'lam'"),
        ({}, {"methods": "ft", "lam": 1}, "None of the methods ft uses 'lam'"),
        ({}, {"methods": [Dice, "gvt"], "guide": "diagonl"}, "Did you mean 'diagonal'"),
        ({}, {"methods": {"d": {"method": Dice, "bais": 1}}}, "Did you mean 'bias'"),
        ({}, {"methods": "study_toys:Dise"}, "Cannot import"),
        ({}, {"methods": Corridor}, "no method act"),
        ({}, {"methods": Always, "eval_every": 5}, "needs a method predict"),
        ({}, {"runs": 10**6}, "100000"),
        ({}, {"steps": 10**10}, "1000000000"),
        ({}, {"steps": 10**6, "eval_every": 1}, "10,000 evaluations"),
        ({}, {"device": "gpu"}, "device 'gpu'"),
        ({}, {"workers": 0}, "workers must be"),
        ({"sources": None}, {"methods": [Dice, "gvt"]}, "gvt: .*sources"),
        ({"sources": "nowhere.safetensors"}, {}, "nowhere"),
        ({"sources": "study_toys:Dice"}, {}, "must be a function"),
        ({"sources": ["study_toys:fil"]}, {}, "Cannot import"),
        ({"sources": [3]}, {}, "sources are a vt.Sources"),
        ({}, {"measure": "undiscounted"}, "reward_per_step"),
        ({"sources": "rooms"}, {}, "spaces of the sources"),
        ({"sources_per_run": 3}, {}, "only 2 sources"),
        ({"tasks": {"gaol": 1}}, {}, "Cannot make Corridor.*gaol"),
        ({"env": "CartPol-v1"}, {}, "CartPole.*module:Name-v0"),
        ({"env": "Pendulum-v1", "tasks": {}, "sources": None}, {"methods": "ddqn"}, "needs Discrete"),
        ({"sources": None, "training": {"stpes": 5}}, {}, "Did you mean 'steps'"),
        ({"sources": None, "training": {"steps": 5, "lr": -1}}, {}, "lr"),
        ({"sources": None, "training": TRAINING, "sources_per_run": 5}, {}, "only 2 sources"),
    ],
)
def test_mistakes_are_refused_before_any_step_or_file(family, tmp_path, changes, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        vt.run(dataclasses.replace(family, **changes), out=tmp_path / "out", **options)

    assert Corridor.steps_taken == 0
    assert not (tmp_path / "out").exists()


def test_a_budget_trains_sources_once_even_if_interrupted(tmp_path, monkeypatch):
    family = vt.Family(Corridor, GOALS, training=TRAINING, steps=10, name="hall")
    whole = vt.run(family, "ft", runs=2)
    part, started = Training.part, []

    def interrupted_once(self, first):
        started.append(first)
        if len(started) == 2:
            raise KeyboardInterrupt
        return part(self, first)

    monkeypatch.setattr(Training, "part", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        vt.run(family, "ft", runs=2, out=tmp_path)
    assert_same(vt.run(family, "ft", runs=2, out=tmp_path), whole)
    assert_same(vt.run(tmp_path / "config.toml", out=tmp_path), whole)

    assert started == [0, 1, 1]
    assert vt.Sources.load(tmp_path / "sources.safetensors").names == ["hall-0", "hall-1"]
    assert not list(tmp_path.glob(".*"))
    pushers().save(tmp_path / "sources.safetensors")
    with pytest.raises(ValueError, match="other sources"):
        vt.run(family, "ft", runs=2, out=tmp_path)
