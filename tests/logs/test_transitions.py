import itertools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_vt as vt

SPACES = vt.Spaces(gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(3, start=1))


def frame(rows=4, **columns):
    return pd.DataFrame({"x": np.arange(rows), "a": 2, "r": np.arange(rows) / 2} | columns)


def steps(log, spaces=SPACES, **options):
    return vt.Transitions.from_frame(log, **{"obs": "x", "action": "a", "reward": "r"} | options).steps(
        spaces
    )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from(["end", "cut", "gap", "episode"])), max_size=5))
def test_chains_come_back_as_they_were_logged(chains):
    rows, expected, place, time, episode = [], [], itertools.count(), 0, 0
    for length, ending in [(8, "gap"), *chains]:
        xs = [next(place) for _ in range(length)]
        for x in xs:
            time += 1
            last = x == xs[-1]
            rows.append(
                (x, 1 + x % 3, x / 2, time, f"e{episode}", last and ending == "end", last and ending == "cut")
            )
        expected += [(x, x % 3, x / 2, x + 1, False, x == xs[-2] and ending != "end") for x in xs[:-1]]
        expected += [(xs[-1], xs[-1] % 3, xs[-1] / 2, xs[-1], True, False)] * (ending == "end")
        time, episode = time + 2 * (ending == "gap"), episode + (ending == "episode")
    log = pd.DataFrame(rows, columns=["x", "a", "r", "t", "e", "end", "cut"])

    found = steps(log, time="t", episode="e", terminated="end", truncated="cut")

    assert list(zip(*(np.ravel(field).tolist() for field in found[:6]), strict=True)) == expected


def test_given_successors_keep_every_row_and_break_the_chain_where_they_jump():
    found = steps(frame(y=[1, 9, 3, 4]), next_obs="y")

    assert found.next_obs.ravel().tolist() == [1, 9, 3, 4]
    assert found.truncated.tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    "times",
    [
        [0, 15, 31, 60, 75],
        pd.to_datetime([0, 15, 30, 60, 75], unit="m", utc=True),
        [
            f"2024-03-31T{x}"
            for x in ("01:30+01:00", "01:45+01:00", "03:00+02:00", "03:30+02:00", "03:45+02:00")
        ],
        ["12/03/2024 23:30", "12/03/2024 23:45", "13/03/2024 00:00", "13/03/2024 00:30", "13/03/2024 00:45"],
        [f"2024-10-27 02:{minute}" for minute in ("15", "30", "45", "00", "15")],
    ],
)
def test_a_gap_or_a_clock_change_breaks_the_chain(times):
    assert steps(frame(5, t=times), time="t").obs.ravel().tolist() == [0, 1, 3]


def test_times_may_be_the_index_and_the_longest_gap_may_be_given():
    log = frame(5, t=pd.to_datetime([0, 15, 30, 60, 75], unit="m")).set_index("t")

    assert len(steps(log, time="t", max_gap="30min").obs) == 4


def test_a_longest_gap_with_no_times_to_measure_is_refused():
    with pytest.raises(ValueError, match="max_gap needs a column of times"):
        steps(frame(), max_gap="30min")


def test_columns_may_go_by_numpys_numbers_and_a_file_by_the_home_folder(tmp_path, monkeypatch):
    numbered = frame().set_axis(np.arange(3), axis=1)
    frame().to_csv(tmp_path / "log.csv", index=False)
    monkeypatch.setenv("HOME", str(tmp_path))

    found = steps(numbered, **dict(zip(["obs", "action", "reward"], np.arange(3), strict=True)))

    assert found.reward.tolist() == [0, 0.5, 1]
    assert len(vt.Transitions.from_file("~/log.csv", obs="x", action="a", reward="r")) == 3


def test_names_masks_durations_and_arrays_are_read():
    log = frame(
        3,
        a=["Off", " e\u0301leve\u0301", "off"],
        v=list(np.eye(3)),
        d=[1, 2.5, 3],
        m=["yes", "NO", "true"],
        one=1,
    )
    spaces = vt.Spaces(gym.spaces.Box(0, 1, (3,)), SPACES.action_space)

    found = steps(
        log, spaces, obs="V", actions=["off", "low", "élevé"], duration="d", allowed=["m", "one", "one"]
    )

    assert found.action.tolist() == [0, 2]
    assert found.next_obs.tolist() == np.eye(3)[1:].tolist()
    assert found.duration.tolist() == [1, 2.5]
    assert found.next_allowed.tolist() == [[False, True, True], [True, True, True]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"obs": "xx"}, "Unknown column 'xx'. Did you mean 'x'"),
        ({"r": [0, None, 0, 0]}, {}, "'r' is empty in row 11"),
        ({"x": ["1", "2", " ", "3"]}, {}, "'x' is empty in row 12"),
        ({"x": [0, 0, np.inf, 0]}, {}, "inf in row 12"),
        ({"r": [0, "n/a", 0, 0]}, {}, "'n/a' in row 11"),
        ({"a": [1, 1, 1, 0]}, {}, "row 13, which is not an action"),
        ({"a": [1, 1.5, 1, 1]}, {}, "1.5 in row 11"),
        ({"a": list("aabz")}, {"actions": list("abc")}, "'z' in row 13"),
        ({"a": list("aabb")}, {"actions": list("ab")}, "actions has 2 entries"),
        ({"d": [0, 0, 2, 0]}, {"terminated": "d"}, "2 in row 12"),
        ({"t": [4, 3, 2, 1]}, {"time": "t"}, "row 11.*Sort"),
        ({"t": [f"0{i}/02/2024" for i in range(1, 5)]}, {"time": "t"}, "first or second"),
        ({"t": ["2024-01-01", "2024-01-02", "soon", "2024-01-04"]}, {"time": "t"}, "'soon' in row 12"),
        ({"e": [0, 1, 0, 1]}, {"episode": "e"}, "No row"),
        ({}, {"obs": ["x", "r"]}, "2 numbers for each observation"),
        ({}, {"obs": {"level": "x"}}, "as a list"),
    ],
)
def test_faults_are_refused_naming_the_row(columns, options, message):
    with pytest.raises(ValueError, match=message):
        steps(frame(**columns).set_axis(range(10, 14)), **options)


def test_observations_are_checked_against_the_space():
    with pytest.raises(ValueError, match=r"row 7: .*outside Discrete\(7\)"):
        steps(frame(9), vt.Spaces(gym.spaces.Discrete(7), SPACES.action_space))
    mixed = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (1,))])
    with pytest.warns(UserWarning, match="'x' is mostly outside.*order and units"):
        steps(frame(9), vt.Spaces(mixed, SPACES.action_space), obs=["a", "x"])


def test_columns_named_after_the_keys_of_a_dict_go_to_those_keys():
    parts = {
        "stock": gym.spaces.Box(0, 9, (1,)),
        "pos": gym.spaces.Box(0, 9, (2,)),
        "day": gym.spaces.Discrete(7),
    }
    spaces = vt.Spaces(gym.spaces.Dict(parts), SPACES.action_space)
    log = frame(2, Stock=[8, 9], pos_0=1, pos_1=2, day=[5, 6])

    found = steps(log, spaces, obs=["Stock", "pos_0", "day", "pos_1"])

    assert spaces.labels == ["day", "pos[0]", "pos[1]", "stock"]
    assert (found.obs.tolist(), found.next_obs.tolist()) == ([[5, 1, 2, 8]], [[6, 1, 2, 9]])
    with pytest.raises(ValueError, match="'Stock' is in the place of 'day'"):
        steps(log, spaces, obs=["Stock", "x", "a", "day"])
