import copy
import tomllib
import tracemalloc

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_vt as vt
from pyro_vt.experiments.config import MOST_BYTES, override, read_config
from pyro_vt.experiments.experiment import Experiment

CLEAN = """\
runs = 3

[family]
env = "study_toys:Corridor"
gamma = 0.9
tasks = { goal = { choice = [-1, 1] }, slip = { low = 0.0, high = 0.2 } }

[settings]
lr = 0.01

[methods]
slow = { method = "ddqn", batch_size = 8 }
mine = "study_toys:Dice"
"""
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
scalars = (
    st.booleans()
    | st.integers(-2, 10**12)
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(["nt", "a/b"])
)
values = st.recursive(
    scalars,
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(["method", "low", "choice", ""]), x),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "study.toml"

    def described(data):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return Experiment.parse(read_config(path)).describe()

    return described


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        "# A title\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("runs", "Runs").replace("[family]", "[FAMILY]").replace("gamma", "Gamma"),
        CLEAN.replace("lr", "LR").replace('method = "ddqn"', 'Method = "DDQN"'),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_experiment(described, text):
    assert described(text) == described(CLEAN)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace("0.01", "0,01"), "line 9.*with a point"),
        (CLEAN.replace('"study_toys:Dice"', "ddqn"), "in quotes"),
        (CLEAN.replace("gamma = 0.9", r'sources = "C:\Users\me"'), "single quotes"),
        (CLEAN.replace('"study_toys:Dice"', '{method = "study_toys:Dice", bias = "0.3"}'), "is text"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("Runs = 4\n" + CLEAN, "twice"),
        (CLEAN.replace("runs", "rusn"), "Did you mean 'runs'"),
        (CLEAN.replace("gamma", "gama"), "Did you mean 'gamma'"),
        (CLEAN.replace("0.9", "9"), "gamma"),
        (CLEAN.replace("batch_size", "batchsize"), "Did you mean 'batch_size'"),
        ('family = "room"', "Did you mean 'rooms'"),
        ("format_version = 99\n" + CLEAN, "newer"),
    ],
    ids=lambda x: repr(x)[:20],
)
def test_faults_are_named(described, data, message):
    with pytest.raises(ValueError, match=message):
        described(data)


@pytest.mark.parametrize(
    "text",
    ["#" * (MOST_BYTES + 1), "a = " + "[" * 50_000, "a." * 50_000 + "a = 1", "a." * 30 + "a = 1"],
    ids=len,
)
def test_huge_and_deep_files_are_refused_in_little_memory(described, text):
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"limit|deep"):
        described(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * MOST_BYTES


def test_source_tasks_are_listed_only_when_there_are_just_so_many():
    many = vt.Family("any", {f"k{i}": {"choice": list(range(10))} for i in range(30)})
    few = vt.Family("any", {"k": {"choice": [3, 1, 2]}, "fixed": 0})

    assert len(many.tasks_to_solve(5, 0)) == 5
    assert [task["k"] for task in few.tasks_to_solve(3, 0)] == [3, 1, 2]


def test_assignments_reach_their_places():
    config = {"family": "rooms", "methods": {"lam=0.1": "gvt", "ft": "ft"}}
    for assignment in [
        "lr=0.5",
        "RUNS = 2",
        'methods."lam=0.1".lam=0.1',
        "guide=low-rank",
        "family.gamma=0.5",
    ]:
        override(config, assignment)

    found = Experiment.parse(config).describe()

    assert (found["runs"], found["family"]["gamma"], found["family"]["sources"]) == (2, 0.5, "rooms")
    assert [found["methods"]["lam=0.1"][key] for key in ("lam", "guide", "lr")] == [0.1, "low-rank", 0.5]
    assert found["methods"]["ft"]["lr"] == 0.5


def test_settings_for_an_unknown_method_are_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="Did you mean 'mgvt'"):
        Experiment.parse({"family": vt.Family("any", settings={"3-mgvt": {"lam": 1}})})


@seeded
@given(
    st.lists(
        st.text(st.characters(categories="LNPS"), min_size=1, max_size=5), min_size=1, max_size=3, unique=True
    ),
    st.floats(1e-9, 1e3),
    st.lists(st.integers(1, 99), max_size=3),
    st.integers(0, 2**63 - 1),
    st.none() | st.integers(1, 10**6),
)
def test_a_written_configuration_describes_itself(described, labels, lr, hidden, seed, every):
    methods = {label: {"method": "nt", "lr": lr, "hidden": hidden} for label in labels}
    config = tomllib.loads(CLEAN) | {"methods": methods, "seed": seed, "eval_every": every}

    first = Experiment.parse(config).describe()

    assert described(tomli_w.dumps(first)) == first
    assert [(label, x["lr"]) for label, x in first["methods"].items()] == [(label, lr) for label in labels]


def read_or_refused(read):
    try:
        found = read()
    except (ValueError, OSError) as error:
        return len(str(error)) > 10
    return found["runs"] >= 1 and bool(tomli_w.dumps(found))


PLACES = ["runs", "family", "methods", "settings", "format_version", "methods.slow", "methods.slow.method"]
PLACES += [
    f"family.{x}" for x in ("env", "tasks", "tasks.goal", "sources", "settings", "training", "extends")
]


@seeded
@given(st.sampled_from([*PLACES, "family.source_tasks", "family.window", "settings.hidden"]), values)
def test_any_value_anywhere_is_read_or_refused_with_a_message(described, place, value):
    config = table = tomllib.loads(CLEAN)
    *parents, name = place.split(".")
    for parent in parents:
        table = table[parent]
    table[name] = value

    assert read_or_refused(lambda: described(tomli_w.dumps(config)))


@seeded
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.binary(max_size=3) | st.sampled_from([b"[", b'"', b"=", b"."]),
)
def test_damaged_bytes_are_read_or_refused_with_a_message(described, at, cut, patch):
    assert read_or_refused(lambda: described(CLEAN[:at].encode() + patch + CLEAN[at + cut :].encode()))


@seeded
@given(st.sampled_from(["", *PLACES, "runs.a", "methods.x.y"]), st.text('.="[]{}a1 ', max_size=8))
def test_any_assignment_is_applied_or_refused_with_a_message(place, text):
    def read(clean=tomllib.loads(CLEAN)):  # noqa: B008
        config = copy.deepcopy(clean)
        override(config, place + text)
        return Experiment.parse(config).describe()

    assert read_or_refused(read)
