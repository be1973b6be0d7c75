import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_vt as vt
from pyro_vt.logs import files

CLEAN = """\
time,obs_0,obs_1,action,reward
2024-01-13 00:00,20.5,1200.25,1,-0.125
2024-01-13 00:15,21.25,980,0,-1.5
2024-01-13 00:30,19,1000,2,0.5
2024-01-13 01:00,18.5,3.5,1,2
2024-01-13 01:15,18,4,1,0
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = [[20.5, 1200.25, 1, -0.125], [21.25, 980, 0, -1.5], [18.5, 3.5, 1, 2]]
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def read(data, name="log.csv", **options):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        log = vt.Transitions.from_file(folder / name, **options)
        return np.column_stack(log.logged[:3])[log.used].tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";"),
        GERMAN,
        "sep=;\n" + GERMAN.replace("1200", "1.200").replace("1000", "1.000"),
        GERMAN.replace("1200", "1\N{NO-BREAK SPACE}200").replace("-0,", "\N{MINUS SIGN}0,"),
        re.sub(r"[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ","),
        CLEAN.replace("1200.25", '"1,200.25"').replace("1000", '"1,000"'),
        CLEAN.upper(),
        "Building 7, action and reward by quarter,,,,\n\n" + CLEAN,
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",\n"),
        "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("2024-01-13", "13.01.2024").rstrip(),
    ],
    ids=range(18),
)
def test_a_file_as_people_save_it_gives_the_clean_files_transitions(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "empty"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.replace("reward", "rewad"), "Did you mean 'rewad'"),
        ("Title\n\n" + CLEAN.replace(",980,", ",,"), "'obs_1' is empty in row 5"),
        (CLEAN.replace("21.25", "21,25"), "Row 3 has 6 cells"),
        (CLEAN[:-5], "Row 6 has 3 cells"),
        (GERMAN.replace("18,5", "18.5"), "decimal mark"),
        (CLEAN.replace("obs_1", "obs_0"), "2 columns called 'obs_0'"),
        (CLEAN.replace("obs_1", "load"), "which columns make the observation.*obs_0,load"),
        (CLEAN.replace("action", "mode"), r"'action'\. Known.*--action"),
        (CLEAN + "Total,1,1,1,1\n", "'Total' in row 7"),
        (CLEAN.encode("utf-16"), "encoding"),
        ("x;action;reward\n1,234;0;1\n2;0;1\n", "'1,234' in row 2.*thousands"),
        ("x;action;reward\n1.234;0;1\n2;0;1\n", "'1.234' in row 2.*thousands"),
    ],
    ids=range(14),
)
def test_faults_and_doubts_are_named_with_the_file(read, data, message):
    with pytest.raises(ValueError, match=rf"log\.csv: .*{message}"):
        read(data)


def test_options_settle_doubts(read):
    text = "°C;action;reward\n1,234;0;1\n2;0;1\n".encode("cp1252")

    assert read(text, decimal=",", encoding="cp1252") == [[1.234, 0, 1]]
    assert read(text, decimal=".", encoding="cp1252") == [[1234, 0, 1]]


def test_successor_columns_are_found_by_name(read):
    assert read("x,action,reward,next_x\n1,0,3,7\n") == [[1, 0, 3]]


def test_numbered_columns_are_taken_in_the_order_of_their_numbers(read):
    numbers = [10, 1, 11, *range(2, 10)]
    header, row = ",".join(f"x{n}" for n in numbers), ",".join(map(str, numbers))

    assert read(f"{header},action,reward\n{row},0,0\n{row},0,0\n") == [[*range(1, 12), 0, 0]]


def test_blocks_of_rows_make_no_difference(read, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_ROWS", 2)
    late = "x;action;reward\n1.234;0;1\n2;0;1\n3;0;1\n4;0;1\n5,5;0;1\n"  # The last row shows the mark.

    assert read(CLEAN) == read(GERMAN) == EXPECTED
    assert [x for x, *_ in read(late)] == [1234, 2, 3, 4]
    with pytest.raises(ValueError, match="'obs_1' is empty in row 5"):
        read(CLEAN.replace("3.5", ""))


def test_parquet_equals_csv_and_damage_is_named(read):
    header, *rows = (line.split(",") for line in CLEAN.splitlines())
    frame = pd.DataFrame(rows, columns=header).set_index("time").astype(float)

    assert read(frame.to_parquet(), "log.parquet") == EXPECTED
    assert read(frame.set_axis(pd.to_datetime(frame.index)).to_parquet(), "log.PARQUET") == EXPECTED
    with pytest.raises(ValueError, match="damaged"):
        read(frame.to_parquet()[:-20], "log.parquet")


def test_limits_are_enforced(read, monkeypatch, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="268,435,456 bytes"):
        vt.Transitions.from_file(tmp_path / "huge.csv")
    with pytest.raises(ValueError, match="1,048,576 characters"):
        read("," * files.LONGEST_LINE)
    repeated = pd.Categorical.from_codes(np.zeros(3_000, int), ["y" * 100_000])
    with pytest.raises(ValueError, match="once expanded"):
        read(pd.DataFrame({"x": repeated, "action": 0, "reward": 0}).to_parquet(), "log.parquet")
    monkeypatch.setattr(files, "MOST_CELLS", 24)
    with pytest.raises(ValueError, match="24 cells"):
        read(CLEAN)
    with pytest.raises(ValueError, match="24 cells"):
        read(pd.DataFrame(0, range(9), ["x", "action", "reward"]).to_parquet(), "log.parquet")


@seeded
@given(
    st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=5),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), (",", ",")]),
)
def test_numbers_survive_any_dialect_exactly(read, numbers, dialect):
    frame = pd.DataFrame({"x": numbers, "action": 0, "reward": 0.5})

    found = read(frame.to_csv(index=False, sep=dialect[0], decimal=dialect[1]))

    assert found == [[x, 0, 0.5] for x in numbers[:-1]]


@seeded
@given(
    st.sampled_from([CLEAN, GERMAN]),
    st.integers(0, len(CLEAN)),
    st.integers(0, 30),
    st.binary(max_size=3) | st.text(',;"\n\r\0 -.e19:/', max_size=4).map(str.encode),
)
def test_damaged_text_is_read_or_refused_with_a_message(read, text, at, cut, patch):
    try:
        found = read(text[:at].encode() + patch + text[at + cut :].encode())
    except ValueError as error:
        found = str(error)

    assert "log.csv: " in found if isinstance(found, str) else np.isfinite(found).all()
