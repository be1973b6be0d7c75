import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_vt.envs.layout import load_layout, parse_layout

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@st.composite
def mazes(draw):
    """Combs, which are always connected: an open top row, and columns walled up from the bottom."""
    height = draw(st.integers(2, 6))
    depths = draw(st.lists(st.integers(1, height), min_size=3, max_size=8))
    rows = ["".join("." if row < depth else "#" for depth in depths) for row in range(height)]
    return ("G" + rows[0][1:], *rows[1:])


@seeded
@given(
    rows=mazes(),
    title=st.sampled_from(["", "Maze 7", "# Ground floor", "Entrepôt", "Big hall.\n========="]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "  \r\n", "\t\n    "]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    case=st.sampled_from([str.lower, str.upper]),
    ending=st.booleans(),
)
def test_reads_files_as_people_save_them(tmp_path_factory, rows, title, newline, encoding, case, ending):
    path = tmp_path_factory.getbasetemp() / "saved.TXT"
    path.write_bytes(case(newline.join([title, *rows]) + newline * ending).encode(encoding))
    assert load_layout(path).rows == load_layout(str(path)).rows == rows


@seeded
@given(rows=mazes(), typo=st.sampled_from("xo0S*é"), data=st.data())
def test_a_typo_is_named_and_never_taken_for_a_title(rows, typo, data):
    line, column = data.draw(st.integers(0, len(rows) - 1)), data.draw(st.integers(0, len(rows[0]) - 1))
    lines = list(rows)
    lines[line] = rows[line][:column] + typo + rows[line][column + 1 :]
    with pytest.raises(ValueError, match=f"line {line + 2}: tile {column + 1} is"):
        parse_layout("\n".join(["My maze", *lines]))


@seeded
@given(st.text(alphabet=".#Gg x\n\r\ufeff\x00", max_size=12))
def test_any_text_is_read_or_refused_clearly(text):
    try:
        layout = parse_layout(text, name="plan")
    except ValueError as error:
        assert str(error).startswith("plan")  # noqa: PT017
    else:
        assert parse_layout("\n".join(layout.rows)) == layout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row of tiles"),
        ("mazes/hall", "path must end in .txt"),
        ("..G\n\n..", "line 3: 2 tiles, but line 1 has 3"),
        ("..G\n. .", "line 2: tile 2 is ' '"),
        ("xx.\n..G", "line 1: tile 1 is 'x'"),
        ("...\n...", "no goal"),
        ("G#", "no floor"),
        ("Title\n.#G\n#..", "line 2: tile 1 has no way to the goal"),
        ("G" + "." * 100, "line 1: a maze may be at most 100 by 100"),
        ("G\n" + ".\n" * 100, "line 101: a maze may be at most 100 by 100"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_refusals_name_the_line_and_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        load_layout(text)


def test_size_limits(tmp_path):
    path = tmp_path / "large.txt"
    path.write_text(("G" + "." * 99 + "\r\n") * 100, encoding="utf-16")
    assert load_layout(path).size == (100, 100)
    path.write_text("." * 100_001)
    with pytest.raises(ValueError, match="at most 100,000 bytes"):
        load_layout(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.txt"):
        load_layout(str(tmp_path / "absent.txt"))
