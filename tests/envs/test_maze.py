import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from pyro_vt.envs.maze import Maze, load_layout, parse_layout


def distance_to_segments(origin, angle, segments):
    """Intersect a ray with every segment, with no use of the grid."""
    ray = np.array([math.cos(angle), math.sin(angle)])
    offset, edge = segments[:, 0] - origin, segments[:, 1] - segments[:, 0]
    system = np.stack(np.broadcast_arrays(ray, -edge), axis=-1)
    length, along = np.linalg.solve(system, offset[..., None])[..., 0].T
    return length[(length >= 0) & (along >= 0) & (along <= 1)].min(initial=np.inf)


def test_builtin_mazes_are_distinct_connected_and_grouped_by_goal():
    layouts = [load_layout(index) for index in range(20)]
    goals = [tuple(layout.tiles("G")) for layout in layouts]
    assert len(set(layouts)) == 20
    assert len(set(goals)) == 4
    for index, layout in enumerate(layouts):
        assert layout.size == (10, 10)
        assert goals[index] == goals[index // 5 * 5]
        assert ndimage.label([[tile != "#" for tile in row] for row in layout.rows])[1] == 1


def test_rays_match_plane_geometry():
    env, sightings = Maze(".....\n.#G..\n.##..\n....#"), 0
    corners = np.array([(2, 2), (3, 2), (3, 3), (2, 3)], float)
    goal = np.stack([corners, np.roll(corners, 1, axis=0)], axis=1)
    for seed in range(150):
        obs, _ = env.reset(seed=seed)
        x, y, heading = env.state
        angles = heading + np.linspace(-math.pi / 2, math.pi / 2, 9)
        lengths = [min(2, distance_to_segments((x, y), angle, env.walls)) for angle in angles]
        seen = np.array([distance_to_segments((x, y), angle, goal) for angle in angles]) < lengths
        expected = [x, y, math.cos(heading), math.sin(heading), *lengths, *seen]
        np.testing.assert_allclose(obs, expected, atol=1e-6)
        sightings += seen.sum()
    assert sightings > 50


def test_rays_along_the_axes():
    env = Maze("...\n..G")
    obs = np.array(env.observation_at((1.5, 0.25, 0.0)))
    assert obs[[4, 8, 12]] == pytest.approx([0.25, 1.5, 1.75])
    assert obs[[13, 17, 21]].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("action", "change"), list(enumerate([(0.3, 0.4, 0), (0, 0, math.pi / 8), (0, 0, -math.pi / 8)]))
)
def test_actions_move_or_turn_with_noise(action, change):
    env, start, states = Maze("..G\n...\n..."), (1.2, 1.2, math.atan2(4, 3)), []
    env.reset(seed=0)
    for _ in range(1_000):
        env.state = start
        env.step(action)
        states.append(env.state)
    np.testing.assert_allclose(np.mean(states, 0), np.add(start, change), atol=0.006)
    np.testing.assert_allclose(np.std(states, 0), 0.05, atol=0.004)


def test_the_robot_stops_at_a_wall():
    env = Maze(".#G\n...")
    env.reset(seed=0)
    env.state = (0.8, 1.5, 0.0)
    assert 0.98 < env.step(0)[0][0] < 1


def test_no_move_crosses_a_wall_and_only_the_goal_pays():
    env, rng, arrivals = Maze("G.#.\n.#..\n....\n.#.#"), np.random.default_rng(0), 0
    env.reset(seed=0)
    for action in rng.choice(3, size=4_000, p=[0.5, 0.4, 0.1]):
        x, y, _ = env.state
        _, reward, terminated, _, _ = env.step(action)
        dx, dy = env.state[0] - x, env.state[1] - y
        if dx or dy:
            assert math.hypot(dx, dy) < distance_to_segments((x, y), math.atan2(dy, dx), env.walls)
        assert reward == terminated == (env.state[0] < 1 and env.state[1] >= 3)
        if terminated:
            arrivals += 1
            env.reset()
    assert arrivals > 3


def test_starts_cover_the_floor_evenly():
    env = Maze("#G\n..")
    env.reset(seed=0)
    starts = np.array([env.reset()[0][:4] for _ in range(2_000)])
    assert starts[:, 1].max() <= 1
    np.testing.assert_allclose(starts.mean(0), [1, 0.5, 0, 0], atol=0.05)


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
