import subprocess
import sys
from importlib.metadata import version

import pandas as pd
import pytest
from study_toys import CALLED, drain, fill, pushers

import pyro_vt as vt
from pyro_vt.cli import main

STUDY = """
runs = 3
[family]
env = "study_toys:Corridor"
steps = 12
gamma = 0.9
tasks = { goal = { choice = [-1, 1] } }
training = { count = 2, steps = 10, hidden = [3], evaluations = 1, eval_episodes = 1, names = ["[red]", "b"] }
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path, quick_plots):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("warnings.formatwarning", None)
    (tmp_path / "study.toml").write_text(STUDY)

    def command(line):
        monkeypatch.setattr(sys, "argv", ["pyro-vt", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return command


def test_run_says_whether_transfer_helps_and_from_which_source(command):
    code, text = command("run study.toml --workers 1")

    results = vt.Results.load("results")
    assert code == 0
    assert f"{results.gains('bandit').gain['fvt']:+.3f} ± " in text
    assert all(source in text for source in results.most_trusted().source)
    assert f"goal={results.runs[0]['task']['goal']}" in text


def test_run_takes_labels_and_classes(command):
    methods = "--method study_toys:Dice --method bold=study_toys:Dice --set methods.bold.bias=0.9"
    code, text = command(f"run study.toml {methods} --eval-every 6 --workers 1 --out o")

    assert code == 0
    assert "add the method bandit" in text
    biases = {label: x["bias"] for label, x in vt.Results.load("o").config["methods"].items()}
    assert biases == {"study_toys:Dice": 0.5, "bold": 0.9}
    assert set(pd.read_csv("o/evaluations.csv").step) == {0, 6, 12}


def test_run_fails_if_runs_do(command, faults):
    faults["all"] = OSError("no sensor")

    code, _ = command("run study.toml --method ddqn --set family.training={} --workers 1")

    assert "Every run failed" in code
    assert "no sensor" in code


def test_sources_trains_a_set_but_overwrites_nothing_else(command, tmp_path):
    assert command("sources study.toml --out set --set hidden=[] --set steps=3 --workers 1")[0] == 0
    assert [(x.name, x.task["goal"], x.q.size) for x in vt.Sources.load("set")] == [
        ("[red]", -1, 4),
        ("b", 1, 4),
    ]

    code, text = command("sources study.toml --out study.toml")
    assert (code, "Choose another --out" in text) == (2, True)
    assert (tmp_path / "study.toml").read_text() == STUDY


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_fit_makes_the_agent_that_python_does(command, name):
    pushers().save("set")
    log = pd.DataFrame({"x": [0.0, 1, 2, 1], "move": ["go", "go", "back", "go"], "reward": [0, 0.5, 0, 0]})
    log.to_csv(name, index=False) if name.endswith("csv") else log.to_parquet(name)
    line = f"fit set {name} --out agent --action move --actions back,go --method mgvt --set lr=0.1"

    code, text = command(line)

    agent = vt.Agent(pushers().spaces, pushers(), method="mgvt", seed=0, lr=0.1)
    agent.fit(vt.Transitions.from_frame(log, obs="x", action="move", reward="reward", actions=["back", "go"]))
    assert code == 0
    assert (vt.Agent.load("agent").q_values([1.0]).mean == agent.q_values([1.0]).mean).all()
    assert all(f"{share:.3f}" in text for share in agent.trust().values())
    assert "--overwrite" in command(line)[1]
    assert "'go' in row" in command(f"fit set {name} --out other --action move")[1]


def test_fit_goes_on_with_an_agent(command, tmp_path):
    pushers().save("set")
    (tmp_path / "log.csv").write_text("x,action,reward\n0,5,0\n-1,5,1\n-2,6,0\n")
    command("fit set log.csv --out first --method ft")

    (tmp_path / "later.csv").write_text("x,action,reward\n0,6,0\n1,6,0\n2,6,1\n")

    assert command("fit first later.csv --out second")[0] == 0
    assert command("fit first log.csv --out same")[0] == 0
    assert [vt.Agent.load(name).learner.replay.total for name in ("first", "second", "same")] == [2, 4, 2]
    assert "keeps its settings" in command("fit first log.csv --out third --seed 1")[1]
    assert "log.csv as pyro-vt sources" in command("fit log.csv set --out third")[1]


def test_fit_takes_functions_and_asks_for_them_again(command, tmp_path):
    (tmp_path / "log.csv").write_text("x,in,out,reward\n0,1,0,-0.8\n0.2,1,0,-0.6\n0.4,0,1,-0.9\n")
    policies, columns = "study_toys:fill empty=study_toys:drain", "--obs x --action in,out"

    assert "Give --env" in command(f"fit {policies} log.csv --out first {columns}")[1]
    assert command(f"fit {policies} log.csv --out first {columns} --env study_toys:Tank")[0] == 0
    assert "code is never stored" in command(f"fit first log.csv --out second {columns}")[1]
    assert command(f"fit first {policies} log.csv --out second {columns}")[0] == 0
    agent = vt.Agent.load("second", policies={"fill": fill, "empty": drain})
    assert (agent.sources.names, agent.learner.replay.total) == (["fill", "empty"], 2)


def test_a_guide_a_prior_and_a_model_go_by_their_import_paths(command, tmp_path):
    pushers().save("set")
    (tmp_path / "log.csv").write_text("x,action,reward\n0,5,0\n-1,5,1\n-2,6,0\n")
    code = {"guide": "point_guide", "prior": "near_the_sources", "model": "unedited"}
    named = " ".join(f"--set {key}=study_toys:{name}" for key, name in code.items())

    for line in [
        f"run study.toml --set family.sources=set --method gvt {named} --runs 1 --workers 1",
        "run results/config.toml --out again --workers 1",
        f"fit set log.csv --out first --method gvt {named}",
        f"fit first log.csv --out second {named}",
    ]:
        CALLED.clear()
        status, text = command(line)
        assert (status, CALLED) == (0, set(code)), text


def test_help_is_whole_and_the_version_is_shown(command):
    assert "transfer helps." in " ".join(command("--help")[1].split())
    assert command("--version") == (0, f"pyro-vt {version('pyro-vt')}\n")


def test_a_mistyped_key_is_refused_without_torch(tmp_path):
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "import pyro_vt.__main__"
    (tmp_path / "study.toml").write_text(STUDY.replace("gamma", "gama"))

    done = subprocess.run(
        [sys.executable, "-c", script, "run", "study.toml"], cwd=tmp_path, capture_output=True, text=True
    )

    assert (done.returncode, done.stdout) == (2, "False\n")
    assert done.stderr.startswith("Error: Unknown family key 'gama'. Did you mean 'gamma'?")
