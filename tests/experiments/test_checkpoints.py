import dataclasses
import signal

import gymnasium as gym
import pytest
from study_toys import Always, Corridor, Dice, assert_same, pushers, slip_of

import pyro_vt as vt
from pyro_vt.core import storage as checkpoint

pytestmark = pytest.mark.usefixtures("quick_plots")

OPTIONS = {"runs": 3, "eval_every": 7, "eval_episodes": 1}
STOCK_GUIDE = {"stock": {"method": "gvt", "guide": "AutoNormal", "draws": 2}}


def signal_at(step, number=signal.SIGINT):
    def callback(report):
        if (report["run"], report["step"]) == (0, step):
            signal.raise_signal(number)
        return (report["run"], report["step"]) != (1, 5)

    return callback


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)


@pytest.mark.parametrize("method", ["fvt", "gvt", "3-mgvt", STOCK_GUIDE, "ddqn", "gpi", "bandit", Dice])
def test_an_interrupted_chunk_continues_to_the_same_files(family, tmp_path, method):
    whole = vt.run(family, method, callback=signal_at(None), out=tmp_path / "whole", **OPTIONS)

    for step in (13, 30):  # The second falls where the last episodes are still to finish.
        with pytest.raises(KeyboardInterrupt):
            vt.run(family, method, callback=signal_at(step), out=tmp_path, **OPTIONS)
    Corridor.steps_taken = 0
    results = vt.run(family, method, out=tmp_path, **OPTIONS)

    assert_same(results, whole)
    assert (tmp_path / "episodes.csv").read_bytes() == (tmp_path / "whole" / "episodes.csv").read_bytes()
    last = whole.episodes.query("end_step > 30")
    assert Corridor.steps_taken == last.length.sum()
    assert [path.name for path in (tmp_path / "chunks").iterdir()] == ["0-0.safetensors"]


@pytest.mark.parametrize(("name", "method"), [("agv-small", "har"), ("rooms", "1-mgvt")])
def test_built_in_tasks_continue_after_sigterm(tmp_path, name, method):
    options = {"runs": 2, "steps": 20} | ({"guide": "diagonal"} if name == "rooms" else {})
    with pytest.raises(SystemExit):
        vt.run(name, method, callback=signal_at(13, signal.SIGTERM), out=tmp_path, **options)
    steps = []
    results = vt.run(name, method, callback=lambda x: steps.append(x["step"]), out=tmp_path, **options)

    assert steps == list(range(14, 21))
    assert_same(results, vt.run(name, method, callback=signal_at(None), **options))


@pytest.mark.usefixtures("every_step")
def test_a_failed_run_continues_from_before_its_failure(family, faults, tmp_path):
    whole = vt.run(family, "ft", runs=3)
    faults[slip_of(family, 1)] = RuntimeError("sensor offline")
    with pytest.warns(UserWarning, match="at step 10"):
        vt.run(family, "ft", runs=3, out=tmp_path)
    faults.clear()
    steps = []

    results = vt.run(
        family, "ft", runs=3, out=tmp_path, callback=lambda x: steps.append((x["run"], x["step"]))
    )

    assert steps == [(1, step) for step in range(10, 31)]
    assert_same(results, whole)
    assert not list(tmp_path.glob("chunks/*.checkpoint*"))


def test_an_episode_that_does_not_repeat_is_ended_and_joined_to_nothing(tmp_path):
    offset = [0.0]

    def drifting():
        return gym.wrappers.TransformObservation(Corridor(), lambda obs: obs + offset[0], None)

    family = vt.Family(drifting, steps=12, free_steps=True)
    with pytest.raises(KeyboardInterrupt):
        vt.run(family, Dice, runs=1, bias=1.0, callback=signal_at(5), out=tmp_path)
    offset[0] = 0.01

    with pytest.warns(UserWarning, match="did not repeat"):
        results = vt.run(family, Dice, runs=1, bias=1.0, out=tmp_path)

    assert results.episodes.length.tolist() == [3, 2, 3, 3, 3]


def test_a_class_that_only_inherits_its_state_starts_again(family, tmp_path):
    class Heir(Dice):
        pass

    for method in (Heir, Always):
        with pytest.raises(KeyboardInterrupt):
            vt.run(family, method, runs=1, callback=signal_at(5), out=tmp_path / method.__name__)

    assert not list(tmp_path.glob("*/chunks/*"))


def test_a_checkpoint_of_other_sources_or_a_damaged_one_is_refused(family, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        vt.run(family, "ft", runs=1, callback=signal_at(5), out=tmp_path)

    with pytest.raises(ValueError, match="other sources"):
        vt.run(dataclasses.replace(family, sources=pushers(2.0)), "ft", runs=1, out=tmp_path)
    (tmp_path / "chunks" / "0-0.checkpoint").write_bytes(b"torn")
    with pytest.raises(ValueError, match=r"0-0\.checkpoint.*Without that file"):
        vt.run(family, "ft", runs=1, out=tmp_path)
