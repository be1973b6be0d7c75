"""Environments count their own steps here, so nothing is taken on the experiment's word."""

import dataclasses
import signal

import gymnasium as gym
import numpy as np
import pytest
from pandas.testing import assert_frame_equal
from study_toys import Always, Corridor, Dice, Filler, Tank, assert_same, drain, fill, pushers, slip_of

import pyro_vt as vt

pytestmark = pytest.mark.usefixtures("quick_plots")


class Crash(BaseException):
    """Stands for a kill: nothing catches it, so nothing is saved on the way out."""


def stop_at(step, how):
    def callback(report):
        if (report["run"], report["step"]) == (0, step):
            if how is Crash:
                raise Crash
            signal.raise_signal(signal.SIGINT)

    return callback


@pytest.fixture
def paid(family):
    return dataclasses.replace(family, free_steps=None)


@pytest.mark.parametrize("how", [KeyboardInterrupt, Crash])
@pytest.mark.parametrize(
    ("method", "task", "window"), [(None, {}, None), ("bandit", {"notches": True}, 7), (Filler, {}, None)]
)
def test_a_task_that_never_ends_takes_each_step_once(tmp_path, how, method, task, window):
    family = vt.Family(Tank, task, [fill, drain], window=window, gamma=0.8)
    options = {"runs": 2, "steps": 40, "out": tmp_path}

    for step in (11, 39):
        with pytest.raises(how):
            vt.run(family, method, callback=stop_at(step, how), **options)
    results = vt.run(family, method, **options)

    assert len(Tank.paid) == 80 * len(results.methods) == results.steps().to_numpy().sum()
    assert results.measure == "reward_per_step"
    assert results.scores().to_numpy().mean() == pytest.approx(np.mean(Tank.paid))
    assert {path.suffix for path in (tmp_path / "chunks").iterdir()} == {".safetensors"}


@pytest.mark.parametrize(("steps", "at"), [(100, 7), (2_005, 100)])
def test_a_task_that_never_ends_is_scored_over_any_first_steps(steps, at):
    results = vt.run(vt.Family(Tank), Filler, runs=1, steps=steps)

    assert len(Tank.paid) == steps
    assert results.scores(at).iloc[0, 0] == pytest.approx(np.mean(Tank.paid[:at]))
    assert results.scores().iloc[0, 0] == pytest.approx(np.mean(Tank.paid))
    assert results.curves()["mean"].iloc[-1] == pytest.approx(np.mean(Tank.paid[-50:]), abs=0.01)


@pytest.mark.parametrize("method", ["ft", Dice])
def test_a_crash_leaves_a_learner_with_all_that_ctrl_c_does(paid, tmp_path, method):
    found = {}
    for how in (KeyboardInterrupt, Crash):
        Corridor.steps_taken = 0
        options = {"runs": 3, "eval_every": 10, "eval_episodes": 2, "out": tmp_path / how.__name__}
        for step in (13, 17, 30):
            with pytest.raises(how):
                vt.run(paid, method, callback=stop_at(step, how), **options)
        found[how] = vt.run(paid, method, **options)
        assert Corridor.steps_taken == found[how].steps().to_numpy().sum()

    assert_same(*found.values())


def test_masks_and_images_come_back_from_the_journal(tmp_path):
    class Screen(Corridor):
        observation_space = gym.spaces.Box(0, 255, (2, 2, 1), np.uint8)

        def reset(self, **options):
            return self.shown(*super().reset(**options))

        def step(self, action):
            obs, *outcome, info = super().step(action)
            obs, info = self.shown(obs, info)
            return obs, *outcome, info

        def shown(self, obs, info):
            return np.full((2, 2, 1), 200 + obs[0], np.uint8), {"action_mask": [0, 1]} if obs[0] < 1 else {}

    class Witness(Always):
        seen = []  # noqa: RUF012

        def act(self, obs, allowed=None):
            self.seen.append((obs.tolist(), None if allowed is None else allowed.tolist()))
            return 6

    with pytest.raises(Crash):
        vt.run(vt.Family(Screen), Witness, runs=1, steps=9, callback=stop_at(8, Crash), out=tmp_path)
    vt.run(vt.Family(Screen), Witness, runs=1, steps=9, out=tmp_path)

    assert Witness.seen[8:16] == Witness.seen[:8]
    assert [mask for _, mask in Witness.seen[:2]] == [[False, True], None]


def test_an_interrupted_episode_is_not_scored_by_its_first_part(tmp_path):
    family, options = vt.Family(Corridor, gamma=0.9), {"runs": 1, "steps": 11, "out": tmp_path}
    with pytest.raises(Crash):
        vt.run(family, Always, callback=stop_at(5, Crash), **options)

    results = vt.run(family, Always, **options)

    assert results.episodes.length.tolist() == [3, 2, 3, 3]
    assert results.cuts.end_step.tolist() == [5]
    np.testing.assert_allclose(results.scores(), 0.9**2)


def test_a_torn_journal_costs_only_its_last_step(tmp_path):
    options = {"runs": 1, "steps": 20, "out": tmp_path}
    journal = tmp_path / "chunks" / "0-0.journal"
    for step, damage in [(5, lambda data: data[:-3]), (12, lambda data: data[:-9] + b"\xff" * 9)]:
        with pytest.raises(Crash):
            vt.run(vt.Family(Tank), Filler, callback=stop_at(step, Crash), **options)
        journal.write_bytes(damage(journal.read_bytes()))

    results = vt.run(vt.Family(Tank), Filler, **options)

    assert len(Tank.paid) == 22
    assert results.scores().iloc[0, 0] == pytest.approx(np.delete(Tank.paid, [4, 12]).mean())


@pytest.mark.parametrize("method", ["ft", Always])
def test_a_failed_run_goes_on_from_its_failure(paid, faults, tmp_path, method):
    faults[slip_of(paid, 1)] = RuntimeError("sensor offline")
    with pytest.raises(KeyboardInterrupt):
        vt.run(paid, method, runs=3, out=tmp_path, callback=stop_at(25, KeyboardInterrupt))
    faults.clear()
    with pytest.warns(UserWarning, match="at step 10"):
        first = vt.run(paid, method, runs=3, out=tmp_path)

    results = vt.run(paid, method, runs=3, out=tmp_path)

    assert Corridor.steps_taken == results.steps().to_numpy().sum() + 1  # The step that raised.
    assert results.unfinished.empty
    assert_frame_equal(results.scores().drop(1), first.scores().drop(1))


def test_a_journal_of_other_sources_is_refused(paid, tmp_path):
    with pytest.raises(Crash):
        vt.run(paid, Always, runs=1, callback=stop_at(5, Crash), out=tmp_path)

    with pytest.raises(ValueError, match="other sources"):
        vt.run(dataclasses.replace(paid, sources=pushers(2.0)), Always, runs=1, out=tmp_path)


def test_steps_beyond_those_asked_for_are_announced_and_can_be_declined(caplog):
    family = vt.Family(Corridor, gamma=0.9)

    results = vt.run(family, Always, runs=2, steps=10)
    assert (Corridor.steps_taken, results.steps().loc["Always"].tolist()) == (24, [20, 4, 0])
    assert "took 4 steps beyond" in caplog.text

    caplog.clear()
    results = vt.run(family, Always, runs=2, steps=10, finish_episodes=False)
    assert (Corridor.steps_taken, caplog.text) == (24 + 20, "")
    np.testing.assert_allclose(results.scores(), 0.9**2)


def test_more_runs_and_methods_add_only_their_own_steps(paid, tmp_path):
    vt.run(paid, [Dice], runs=2, chunk_runs=3, out=tmp_path)

    results = vt.run(paid, [Dice, Always], runs=5, chunk_runs=3, out=tmp_path)

    assert Corridor.steps_taken == results.steps().to_numpy().sum()
    assert_same(results, vt.run(paid, [Dice, Always], runs=5))
    with pytest.raises(ValueError, match="differing in runs"):
        vt.run(paid, [Dice, Always], runs=4, chunk_runs=3, out=tmp_path)


@pytest.mark.parametrize("notches", [False, True])
def test_free_steps_end_as_if_undisturbed_in_any_action_space(tmp_path, notches):
    family = vt.Family(Tank, {"notches": notches}, [fill, drain], gamma=0.8, steps=30, free_steps=True)
    with pytest.raises(KeyboardInterrupt):
        vt.run(family, runs=2, callback=stop_at(17, KeyboardInterrupt), out=tmp_path)

    assert_same(vt.run(family, runs=2, out=tmp_path), vt.run(family, runs=2))
