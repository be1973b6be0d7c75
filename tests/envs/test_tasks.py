import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from pyro_vt.envs import TaskDistribution


def draws(parameters, count=4_000):
    tasks, rng = TaskDistribution(parameters), np.random.default_rng(0)
    return [tasks.sample(rng) for _ in range(count)]


def test_ranges_are_uniform_entry_by_entry():
    values = np.array([task["x"] for task in draws({"x": {"low": [0, 5], "high": [1, 9]}})])
    assert stats.kstest(values[:, 0], stats.uniform(0, 1).cdf).pvalue > 0.001
    assert stats.kstest(values[:, 1], stats.uniform(5, 4).cdf).pvalue > 0.001
    assert abs(np.corrcoef(values.T)[0, 1]) < 0.05


def test_log_ranges_are_log_uniform():
    values = [task["x"] for task in draws({"x": {"low": 1e-4, "high": 1, "log": True}})]
    assert stats.kstest(values, stats.loguniform(1e-4, 1).cdf).pvalue > 0.001


def test_equal_bounds_fix_an_entry():
    assert {task["x"][0] for task in draws({"x": {"low": [5, 1], "high": [5, 9], "log": True}})} == {5}


def test_choices_are_equally_likely():
    values = [task["x"] for task in draws({"x": {"choice": range(4)}})]
    assert stats.chisquare(np.bincount(values, minlength=4)).pvalue > 0.001


def test_tasks_survive_json_and_make_environments():
    (task,) = draws({"doors": {"low": np.full(2, 0.5), "high": (9.5, 9.5)}, "random_start": np.int64(1)}, 1)
    assert json.loads(json.dumps(task)) == task
    assert list(gym.make("pyro_vt/Rooms-v0", **task).unwrapped.doors) == task["doors"]
    assert draws({"maze": Path("hall.txt")}, 1) == [{"maze": "hall.txt"}]


def test_order_and_fixed_keywords_do_not_change_the_draws():
    a, b = {"low": 0, "high": 1}, {"choice": [1, 2, 3]}
    assert [{**task, "aa": 7} for task in draws({"a": a, "b": b})] == draws({"b": b, "aa": 7, "a": a})


def test_changing_a_task_leaves_the_distribution_alone():
    tasks = TaskDistribution({"doors": [2, 8]})
    tasks.sample(np.random.default_rng(0))["doors"].clear()
    tasks.enumerate()[0]["doors"].clear()
    assert tasks.enumerate() == [{"doors": [2, 8]}]


def test_enumerate():
    tasks = TaskDistribution({"a": {"choice": [1, 2]}, "b": "x", "c": {"choice": [3, 4]}}).enumerate()
    assert tasks == [{"a": a, "b": "x", "c": c} for a in (1, 2) for c in (3, 4)]
    assert TaskDistribution({}).enumerate() == [{}]
    assert TaskDistribution({"a": {"choice": [1, 2]}, "b": {"low": 0, "high": 1}}).enumerate() is None


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"low": 0}, "give 'low' and 'high'"),
        ({"low": 0, "hihg": 1}, "'hihg'"),
        ({"choice": [1], "log": True}, "'choice' alone"),
        ({"choice": []}, "at least one value"),
        ({"choice": "abc"}, "must be a list"),
        ({"low": 2, "high": 1}, "must not exceed"),
        ({"low": [0, 0], "high": 1}, "two lists of one length"),
        ({"low": [0, 0], "high": [1]}, "two lists of one length"),
        ({"low": "0", "high": 1}, "low must be a finite number"),
        ({"low": 0, "high": float("inf")}, "finite numbers"),
        ({"low": 0, "high": 1, "log": True}, "low on a log scale must be positive"),
        ({"low": 1, "high": 2, "log": "yes"}, "true or false"),
        (object(), "finite numbers, text"),
    ],
)
def test_a_bad_description_is_refused_by_name(spec, message):
    with pytest.raises(ValueError, match=f"'force'.*{message}"):
        TaskDistribution({"force": spec})
