"""The same log, as different people and libraries write it."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import pyro_vt as vt

LINE = gym.spaces.Box(-np.inf, np.inf, (1,))
SPACES = vt.Spaces(LINE, gym.spaces.Discrete(3))


@pytest.fixture(params=["frame", "csv", "parquet"])
def read(request, tmp_path):
    def read(columns, spaces=SPACES, **options):
        frame, path = pd.DataFrame(columns), tmp_path / f"log.{request.param}"
        if request.param == "frame":
            return vt.Transitions.from_frame(frame, **options).steps(spaces)
        getattr(frame, f"to_{request.param}")(path)
        return vt.Transitions.from_file(path, **options).steps(spaces)

    return read


@pytest.fixture
def read_text(tmp_path):
    def read(text, spaces=SPACES, **options):
        (tmp_path / "log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return vt.Transitions.from_file(tmp_path / "log.csv", **options).steps(spaces)

    return read


def rows(**columns):
    return {"x": range(len(next(iter(columns.values())))), "action": 1, "reward": 0.5} | columns


def links(steps):
    """Write each transition as its two observations, with ! if the task was then over."""
    each = zip(steps.obs[:, 0], steps.next_obs[:, 0], steps.terminated, strict=True)
    return " ".join(f"{here:.0f}{there:.0f}{'!' * int(over)}" for here, there, over in each)


THIRD, OVER, CUT = [0, 0, 1, 0, 0, 0], "01 12 22! 34 45", "01 12 34 45"


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"terminals": THIRD}, OVER),
        ({"Terminateds": np.array(THIRD, bool)}, OVER),
        ({"terminations": np.array(THIRD, float)}, OVER),
        ({"terminal": [None, None, "yes", None, None, None]}, OVER),
        ({"timeouts": THIRD}, CUT),
        ({"TimeLimit.truncated": THIRD}, CUT),
        ({"dones": THIRD, "timeouts": THIRD}, CUT),
        ({"dones": THIRD, "timeouts": [0] * 6}, OVER),
        ({"terminals": [0] * 6, "episode_terminals": THIRD}, CUT),
        ({"episode_starts": [1, 0, 0, 1, 0, 0]}, CUT),
        ({"Episode ID": list("aaabbb")}, CUT),
        ({"eps_id": [2**60] * 3 + [2**60 + 1] * 3}, CUT),
        ({"episode": ["1", "1.0", "01", "2", None, "2"]}, CUT),
        ({"timestamp": [0, 1, 2, 9, 10, 11]}, CUT),
        ({"t": [0, 1, 2, 0, 1, 2]}, CUT),
        ({"step": [1, 2, 3, 1, 2, 3], "timestamp": range(6)}, CUT),
        ({"date": ["2025-01-13"] * 3 + ["2025-01-14"] * 3, "time": [f"09:0{x}" for x in range(6)]}, CUT),
        ({"T": [20.1, 20.4, 20.2, 19.7, 19.9, 20.6], "date": "2025-01-13", "done": 0}, "01 12 23 34 45"),
    ],
    ids=lambda x: "+".join(x) if isinstance(x, dict) else "",
)
def test_usual_names_end_an_episode(read, columns, expected):
    assert links(read(rows(**columns))) == expected


def test_done_alone_needs_to_be_told_which_end_it_is_and_any_column_can_be_declined(read):
    with pytest.raises(ValueError, match=r"terminated='done' if .* truncated='done' if"):
        read(rows(done=THIRD))

    assert links(read(rows(done=THIRD), terminated="done")) == OVER
    assert links(read(rows(done=THIRD), truncated="done")) == CUT
    assert links(read(rows(time=[5, 3, 1]), obs="x", time=False)) == "01 12"


def test_the_columns_of_rllib_and_d3rlpy_need_no_options(read):
    obs = [[0.0, 5.0], [1.0, 6.0], [2.0, 7.0]]
    spaces = vt.Spaces(gym.spaces.Box(0, 9, (2,)), SPACES.action_space)
    shared = {"actions": [2, 0], "rewards": [1.0, -1.0], "action_prob": 0.5}
    rllib = {
        "obs": obs[:2],
        "new_obs": obs[1:],
        "terminateds": [0, 1],
        "dones": [0, 1],
        "eps_id": 7,
        "t": [0, 1],
    }
    d3rlpy = {"observations_0": [0, 1], "observations_1": [5, 6], "terminals": [0.0, 1.0]}

    first, second = read(shared | rllib, spaces), read(shared | d3rlpy, spaces)

    for found in (first, second):
        assert (found.obs.tolist(), found.action.tolist(), found.reward.tolist()) == (
            obs[:2],
            [2, 0],
            [1, -1],
        )
        assert found.terminated.tolist() == [False, True]
    assert first.next_obs.tolist() == obs[1:]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, "01 12 34"),
        ({"episode": [0, 0, 0, 1, 1], "time": [0, 1, None, 0, 0]}, "01 12 34"),
        ({"terminated": [0, 1, None, 0, None], "truncated": [0, 0, None, 1, None]}, "01 12! 34"),
        ({"terminated": [0, 0, 1, 0, 0]}, "01 12! 34"),
    ],
)
def test_a_row_with_only_an_observation_is_the_successor(read, columns, expected):
    found = read(rows(action=[1, 2, None, 0, None], reward=[0, 5, None, 3, None], **columns))

    assert (links(found), found.action.tolist(), found.reward.tolist()) == (expected, [1, 2, 0], [0, 5, 3])
    assert (found.terminated | found.truncated).tolist() == [False, True, True]


def test_a_final_observation_may_have_a_column_of_its_own(read):
    log = {"obs": range(4), "action": 0, "reward": 0, "timeouts": [0, 1, 0, 0]}

    assert links(read(log | {"final_observation": [None, 9, None, None]})) == "01 19 23"


@pytest.mark.parametrize(
    ("cells", "actions"),
    [
        (["0", "0.5", "1"], [0.0, 0.5, 1.0]),
        (["-1.00", "-0.0", "+1e0"], ["-1", "0", "1"]),
        (np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3]),
        ([0, 0.333333, 0.666667], np.arange(3) / 3),
        (["None", "0.50", "FULL"], ["none", 0.5, "full"]),
    ],
)
def test_cells_match_by_value(read, cells, actions):
    found = read(rows(action=cells, terminated=["1.00", "TRUE", "yes"]), actions=actions)

    assert found.action.tolist() == [0, 1, 2]


def test_decimal_commas_hold_in_every_column(read_text):
    text = "x;action;reward;terminated;episode\n0;0,50;1,5;0,0;1,0\n1;1.000;2;1,0;1\n"

    found = read_text(text, actions=[1, 0.5, 1000])

    assert (links(found), found.action.tolist()) == ("01 11!", [1, 2])
    with pytest.raises(ValueError, match=r"2\.0 in row 2, which is not among"):
        read_text("x,action,reward\n0,2,0\n0,1,0\n", actions=[0, 1, 100_000])


GRID = np.arange(90, dtype=np.float32).reshape(3, 2, 15) / 8 - 1


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x,
        lambda x: x.tolist(),
        lambda x: tuple(x.ravel()),
        lambda x: list(x),
        lambda x: json.dumps(x.tolist()),
        lambda x: " ".join(map(str, x.ravel())),
        lambda x: ";".join(map(str, x.ravel())),
        repr,
        torch.tensor,
    ],
    ids=range(9),
)
def test_arrays_are_read_however_they_were_printed(read_text, write):
    spaces = vt.Spaces(gym.spaces.Box(-99, 99, (2, 15)), SPACES.action_space)
    frame = pd.DataFrame({"obs": pd.Series([None] * 3), "action": 0, "reward": 0.5})
    for row, obs in enumerate(GRID):
        frame.at[row, "obs"] = write(obs)

    for found in (vt.Transitions.from_frame(frame).steps(spaces), read_text(frame.to_csv(), spaces)):
        np.testing.assert_array_equal(found.next_obs, GRID[1:].reshape(2, -1))


def test_nested_lists_and_dictionaries_are_read(read):
    parts = {
        "pos": gym.spaces.Box(0, 9, (2, 1)),
        "day": gym.spaces.Discrete(7),
        "on": gym.spaces.MultiBinary(1),
    }
    obs = [{"pos": [[1.5], [x]], "on": True, "day": x} for x in (3, 4)]

    found = read(
        {"obs": obs, "action": 0, "reward": 0}, vt.Spaces(gym.spaces.Dict(parts), SPACES.action_space)
    )

    assert (found.obs.tolist(), found.next_obs.tolist()) == ([[3, 1, 1.5, 3]], [[4, 1, 1.5, 4]])


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (b"3,0", "Row 4 .* cut short"),
        (b"\0" * 200, "Line 4 .* cut short"),
        (b'1,0,"[1.5, 2', "row 4, an array that is cut short"),
        (b"1,0,\xc2", "last row was cut short"),
        (b"1,0,[1 ... 2]", "shortened for print"),
        (b"1,(2),[1 2]", "not a finite number"),
    ],
    ids=range(6),
)
def test_a_damaged_last_row_is_refused_with_its_cause(read_text, tail, message):
    with pytest.raises(ValueError, match=message):
        read_text(b"action,reward,obs\n0,1,[0 1]\n1,1,[1 1]\n" + tail)


# Hours from 21:00 on 31 May, over midnight and noon, with one missing.
HOURS = pd.date_range("2025-05-31 21:00", periods=20, freq="h").delete(17)
UNBROKEN = [*range(16), 17]
FORMS = [
    "%Y%m%d%H",
    "%Y%m%d%H%M",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M%S250",
    "%y%m%d%H%M",
    "%Y-%m-%d_%H-%M-%S",
    "%Y%m%dT%H%M%SZ",
    "%Y/%m/%d %H:%M",
    "%Y-%m-%d %I:%M %p",
    "%Y-%m-%d %H:%M:%S.%f CEST",
    "%m/%d/%Y %I:%M:%S %p",
    "%d.%m.%y %H:%M",
    "%d %b %Y %H:%M",
    "%d %B %Y %H:%M",
    "%d-%b-%y %I:%M%p",
    "%b %d, %Y %I:%M %p",
    "%a, %d %b %Y %H:%M:%S +0200",
    "%a %b %d %H:%M:%S %Y",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("max_gap", [None, "90min"])
def test_the_usual_spellings_of_time_give_the_same_chains(read_text, form, max_gap):
    found = read_text(pd.DataFrame(rows(time=HOURS.strftime(form))).to_csv(index=False), max_gap=max_gap)

    assert found.obs.ravel().tolist() == UNBROKEN


def test_twelve_hour_times_may_begin_at_midnight(read):
    times = pd.date_range("2025-01-13", periods=60, freq="15min").strftime("%m/%d/%Y %I:%M %p")

    for spelled in (times, times.str[11:], times.str.lower(), times.str.lower().str.replace("m", ".m.")):
        assert len(read(rows(time=spelled)).obs) == 59


@pytest.mark.parametrize(
    "max_gap",
    [5400, "5400", pd.Timedelta("90min"), np.timedelta64(5400 * 10**9, "ns"), pd.Timedelta("90min").value],
    ids=range(5),
)
def test_the_longest_gap_may_have_any_unit(read, max_gap):
    assert read(rows(time=HOURS), max_gap=max_gap).obs.ravel().tolist() == UNBROKEN


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_unix_time_shows_its_unit(read, unit):
    assert read(rows(time=HOURS.as_unit(unit).asi8), max_gap="90min").obs.ravel().tolist() == UNBROKEN


def test_an_index_of_times_is_used_and_an_unknown_unit_is_not_guessed():
    assert len(vt.Transitions.from_frame(pd.DataFrame(rows(x=range(19))).set_axis(HOURS))) == len(UNBROKEN)
    with pytest.raises(ValueError, match="unit is unknown"):
        vt.Transitions.from_frame(pd.DataFrame(rows(time=[0, 15, 45])), max_gap="20min")


def test_box_actions_and_their_limits_come_from_columns_or_arrays(read):
    spaces = vt.Spaces(LINE, gym.spaces.Box(-1, 1, (2,)))
    taken = [[0.5, -1], [0.25, 1.00001], [0, 0]]
    apart = {"x": range(3), "action_0": [0.5, 0.25, 0], "action_1": [-1, 1.00001, 0], "reward": 0}

    found = read(
        rows(action=taken, low=[[-2, -1], [0, 0.5], [0, 0]], high=[[1, 1]] * 3),
        spaces,
        obs="x",
        allowed=["low", "high"],
    )

    assert found.action.tolist() == read(apart, spaces).action.tolist() == [[0.5, -1], [0.25, 1]]
    assert found.allowed.tolist() == [[[-1, -1], [1, 1]], [[0, 0.5], [1, 1]]]
    assert found.next_allowed[0].tolist() == found.allowed[1].tolist()
    with pytest.raises(ValueError, match=r"\[0.0, 1.5\] in row \d, which is not an action of Box"):
        read(rows(action=[[0, 0], [0, 1.5], [0, 0]]), spaces)
    with pytest.raises(ValueError, match="1 numbers for each action"):
        read(rows(action=[0, 0]), spaces)


def test_multidiscrete_actions_may_have_names_and_masks(read):
    spaces = vt.Spaces(LINE, gym.spaces.MultiDiscrete([2, 3], start=[0, 5]))
    named = {"x": range(3), "fan": ["on", "off", "on"], "heat": [0.5, 1, 0], "reward": 0}

    found = read(rows(action=[[1, 6], [0, 7], [1, 5]], action_mask=[[1, 1, 0, 1, 1]] * 3), spaces)
    by_name = read(named, spaces, action=["fan", "heat"], actions=[["off", "on"], [0, 0.5, 1]])

    assert found.action.tolist() == by_name.action.tolist() == [[1, 1], [0, 2]]
    assert found.allowed.tolist() == [[True, True, False, True, True]] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_gives_the_transitions_that_were_lived(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    parts = [("speed", LINE), ("gear", gym.spaces.Discrete(9))]
    spaces = vt.Spaces(gym.spaces.Dict(parts), gym.spaces.Box(-1, 1, (2,)))
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={"speed": np.float32([[n], [n + 1], [n + 2]]), "gear": [8, 7, 6]},
            actions=np.float32([[0.5, 0], [0, -1]]),
            rewards=[1.0, 2.0],
            terminations=[False, over],
            truncations=[False, not over],
        )
        for n, over in [(0, True), (5, False)]
    ]
    keywords = {"observation_space": spaces.observation_space, "action_space": spaces.action_space}
    dataset = minari.create_dataset_from_buffers("car-v0", episodes, **keywords)

    for given in (dataset, "car-v0"):
        found = vt.Transitions.from_minari(given).steps(spaces)

        assert (links(found), found.truncated.tolist()) == ("01 12! 56 67", [False, False, False, True])
        assert found.next_obs[:, 1].tolist() == [7, 6] * 2
        assert (found.action.tolist(), found.reward.tolist()) == ([[0.5, 0], [0, -1]] * 2, [1, 2] * 2)
