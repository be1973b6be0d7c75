"""Stored files: what is refused, and why."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from agent_toys import CELLS, MAIN, agent_of, class_of, env_for, optimal_values, ring_sources

import pyro_vt as vt
from pyro_vt.core.storage import FORMAT_VERSION, load_state, save_state

STORED = Path(__file__).parents[1] / "stored" / "1"
LOADERS = {"agent": vt.Agent.load, "sources": vt.Sources.load}


def test_stored_sources_hold_the_values_of_value_iteration():
    sources = vt.Sources.load(STORED / "sources.safetensors")

    assert (sources.names, sources.gamma, sources[1].task) == (["goal 0", "goal 1"], 0.8, {"goal": 1})
    assert sources.q_values(np.arange(CELLS)) == pytest.approx(np.stack([optimal_values(x) for x in (0, 1)]))


@pytest.mark.parametrize("method", [*MAIN, "har"])
def test_stored_agents_believe_what_they_did_and_go_on(method):
    expected = json.loads((STORED / "beliefs.json").read_text())[method]

    agent = class_of(method).load(STORED / f"{method}.safetensors", env_for(method))

    found = agent.tables()["mean"] if method == "har" else agent.q_values(np.arange(CELLS), 4_096).mean
    if method == "fvt":  # It now reports the optimal values, so only its choices can be compared.
        assert (
            agent.predict(np.arange(CELLS)).tolist() == np.reshape(expected, (CELLS, -1)).argmax(1).tolist()
        )
    else:
        assert np.ravel(found) == pytest.approx(expected, abs=0.03)
    assert agent.learn(5).steps == 45


def saved(kind, path, method="ddqn"):
    if kind == "sources":
        ring_sources().save(path)
    else:
        agent_of(method).learn(6, checkpoint=path)
    return path


def with_header(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, header | changes)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (flip_last_byte, "checksum"),
        (lambda path: path.write_bytes(pickle.dumps({"weights": [1.0]})), "another format"),
        (lambda path: torch.save(torch.ones(3), path), "a zip archive.*from_sb3"),
        (lambda path: safetensors.numpy.save_file({"x": np.ones(1)}, path), "another program"),
        (lambda path: save_state(path, "chunk", {}), "holds pyro-vt chunk"),
        (lambda path: with_header(path, version=str(FORMAT_VERSION + 1), crc32="?"), "newer.*upgrade"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(kind, spoil, cause, tmp_path):
    spoil(saved(kind, tmp_path / "mine.bin"))

    with pytest.raises(ValueError, match=rf"mine\.bin as pyro-vt {kind}: .*{cause}"):
        LOADERS[kind](tmp_path / "mine.bin")


def edit(path, kind, place, value):
    state = parent = load_state(path, kind)
    *above, last = (int(key) if key.isdigit() else key for key in place.split("/"))
    for key in above:
        parent = parent[key]
    parent[last] = value(parent[last]) if callable(value) else value
    save_state(path, kind, state)


@pytest.mark.parametrize(
    ("method", "place", "value", "cause"),
    [
        (None, "members/0/weights", lambda x: x[1:], "'goal 0' has 9 weights"),
        (None, "members/1/weights", lambda x: x * np.nan, "'goal 1' has a NaN"),
        (None, "members/0/q/kind", "Transformer", "Upgrade"),
        (None, "members", 3, "inconsistent"),
        (None, "spaces/observation/n", 4, "'goal 0' does not fit"),
        (None, "spaces/action/n", 3, "'goal 0' does not fit"),
        ("ddqn", "method", "sarsa", "Unknown method"),
        ("ddqn", "gamma", 2, "gamma"),
        ("ddqn", "settings/lr", -1, "lr"),
        ("ddqn", "loop", {}, "inconsistent"),
        ("ddqn", "loop/history/open", [], "history"),
        ("ddqn", "loop/environments/obs", [np.ones(3)], "observation"),
        ("ddqn", "loop/learner/weights", lambda x: x[:, :1], "weights must be finite and of shape"),
        ("ddqn", "loop/learner/weights", lambda x: x * np.nan, "weights must be finite"),
        ("ddqn", "loop/learner/replay/counts/0", 99, "replay"),
        ("ddqn", "loop/learner/replay/columns/numbers", lambda x: x[..., 1:], "replay"),
        ("1-mgvt", "loop/learner/guide/loc", lambda x: x[..., 1:], "inconsistent"),
        ("1-mgvt", "loop/learner/guide/loc", lambda x: x * np.nan, "not finite"),
        ("fvt", "loop/learner/belief/inference/guide/loc", lambda x: x * np.nan, "not finite"),
        ("fvt", "settings/fourier_pairs", 5, "shape"),
    ],
)
def test_a_file_that_contradicts_itself_is_named_too(method, place, value, cause, tmp_path):
    kind = "agent" if method else "sources"
    edit(saved(kind, tmp_path / "mine.bin", method), kind, place, value)

    with pytest.raises(ValueError, match=rf"(?s)mine\.bin as pyro-vt {kind}: .*{cause}"):
        LOADERS[kind](tmp_path / "mine.bin")


@pytest.fixture
def importable(tmp_path, monkeypatch):
    (tmp_path / "bystander.py").write_text("Thing = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert "bystander" not in sys.modules


@pytest.mark.usefixtures("importable")
@pytest.mark.parametrize("name", ["bystander:Thing", "bystander.Thing", "bystander"])
@pytest.mark.parametrize(
    ("method", "place"),
    [
        *(("1-mgvt", x) for x in ("method", "settings/method", "settings/guide", "settings/prior")),
        *(("1-mgvt", x) for x in ("settings/guide_options/init_loc_fn", "sources/members/0/q/kind")),
        ("har", "settings/graph"),
    ],
)
def test_a_stored_agent_never_gets_code_imported(method, place, name, tmp_path):
    edit(saved("agent", tmp_path / "agent", method), class_of(method).kind, place, name)

    with pytest.raises(ValueError, match="Cannot read"):
        class_of(method).load(tmp_path / "agent")


@pytest.mark.usefixtures("importable")
def test_stored_results_never_get_code_imported(tmp_path):
    config = shutil.copytree(STORED / "results", tmp_path / "results") / "config.toml"
    text = config.read_text().replace('"pyro_vt/Rooms-v0"', '"bystander:Thing"')
    config.write_text(text.replace('method = "ft"', 'method = "bystander:Thing"'))

    results = vt.Results.load(config.parent)

    assert results.config["methods"]["ft"]["method"] == results.config["family"]["env"] == "bystander:Thing"
    assert list(results.table().index) == ["fvt", "ft"]


def test_a_chunk_that_contradicts_itself_is_named(tmp_path):
    chunk = shutil.copytree(STORED / "results", tmp_path / "results") / "chunks" / "0-0.safetensors"
    edit(chunk, "chunk", "episodes/length", lambda x: np.append(x, 1))

    with pytest.raises(ValueError, match=r"0-0\.safetensors as pyro-vt chunk: .*same length"):
        vt.Results.load(tmp_path / "results")
