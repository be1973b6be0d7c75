"""The sections that time everything else: calls on an agent, the command line and workers."""

import shutil
import statistics
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from entrants import builtin, call, sb3_model, synthetic
from timing import Figure, cells, command, heading, race, row

import pyro_vt as vt

PROGRAM = shutil.which("pyro-vt", path=Path(sys.executable).parent)
LOG_ROWS = 10_000


def _agent(task, method: str = "fvt") -> vt.Agent:
    setup = task(1)
    agent = vt.Agent(setup.envs[0], setup.sources[0], method=method, seed=0)
    agent.learn(100)
    return agent


def _log() -> pd.DataFrame:
    """Log random actions in CartPole."""
    env, rng, rows = builtin("cartpole")(1).envs[0], np.random.default_rng(0), []
    obs, episode = env.reset(seed=0)[0], 0
    for action in rng.integers(2, size=LOG_ROWS).tolist():
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append([*obs, action, reward, episode, terminated])
        obs, episode = (env.reset()[0], episode + 1) if terminated or truncated else (following, episode)
    return pd.DataFrame(rows, columns=[*"abcd", "action", "reward", "episode", "terminated"])


def calls() -> None:
    """Predicting, saving, loading and inspecting."""
    task = builtin("cartpole")
    many = np.random.default_rng(0).uniform(-0.2, 0.2, (100_000, 4)).astype(np.float32)
    heading("Calls in CartPole, beside the same call of Stable-Baselines3's DQN")
    for text, obs in {"one observation": many[0], "100,000": many}.items():
        entrants = {
            x: call(partial(_agent, task, x), lambda a, obs=obs: a.predict(obs)) for x in ("fvt", "1-mgvt")
        }
        rival = call(partial(sb3_model, task), lambda model, obs=obs: model.predict(obs, deterministic=True))
        figures = race(entrants | {"rival": rival})
        for method in entrants:
            row(f"`predict`, {text}, `{method}`", figures[method], figures["rival"])
    large = (540, 540)
    with TemporaryDirectory() as folder:
        file, archive = Path(folder, "agent"), Path(folder, "rival.zip")
        for text, own, hidden in (
            ("", task, (64, 64)),
            (", 299,164 weights", synthetic(hidden=large), large),
        ):
            agent, model = partial(_agent, own), partial(sb3_model, own, hidden)
            figures = race(
                {
                    "save": call(agent, lambda x: x.save(file)),
                    "rival save": call(model, lambda x: x.save(archive)),
                    "load": call(tuple, lambda _: vt.Agent.load(file)),
                    "rival load": call(model, lambda x: x.load(archive, device="cpu")),
                    "from_sb3": call(tuple, lambda _: vt.Sources.from_sb3(archive)),
                }
            )
            for name, rival in (("save", "save"), ("load", "load"), ("from_sb3", "load")):
                row(f"`{name}`{text}", figures[name], figures[f"rival {rival}"])
    heading("Calls on an `fvt` agent with no rival")
    log = partial(vt.Transitions.from_frame, _log(), obs=[*"abcd"], action="action", reward="reward")
    uses = {
        "`q_values`, one observation": lambda x: x.q_values(many[0]),
        "`q_values`, 10,000": lambda x: x.q_values(many[:10_000]),
        f"`fit`, {LOG_ROWS:,} rows": lambda x: x.fit(log(episode="episode", terminated="terminated")),
        "`export`": vt.Agent.export,
        "`to_arviz`": vt.Agent.to_arviz,
        "`diagnose`": vt.Agent.diagnose,
    }
    for name, figure in race({name: call(partial(_agent, task), use) for name, use in uses.items()}).items():
        row(name, figure)


def commands() -> None:
    """Start-up, and each command at a small size."""
    starts = {
        "help": [PROGRAM, "--help"],
        "ours": [sys.executable, "-c", "import pyro_vt"],
        "gymnasium": [sys.executable, "-c", "import gymnasium"],
    }
    rounds = [{name: command(*words)[0] for name, words in starts.items()} for _ in range(5)]
    median = {
        name: Figure(*map(statistics.median, zip(*(x[name] for x in rounds), strict=True))) for name in starts
    }
    heading("Whole processes; the import is beside Gymnasium's")
    row("`pyro-vt --help`", median["help"])
    row("`import pyro_vt`", median["ours"], median["gymnasium"])
    with TemporaryDirectory() as name:
        folder = Path(name)
        _log().to_csv(folder / "log.csv", index=False)
        one = ["--workers", 1]
        lines = {
            "run rooms --method fvt --runs 20 --steps 500": ["--out", folder / "run", *one],
            "report": [folder / "run"],
            "sources cartpole --count 20 --steps 1000": ["--out", folder / "sources", *one],
            "fit cartpole": [folder / "log.csv", "--out", folder / "agent", "--obs", "a,b,c,d"],
            "reproduce 2c --runs 2 --set steps=100": ["--out", folder / "figure", *one],
        }
        for text, rest in lines.items():
            row(f"`pyro-vt {text}`", command(PROGRAM, *text.split(), *rest)[0])


def workers() -> None:
    """Two local workers beside one, by the clock. It needs two idle cores."""
    words = "run rooms --method 1-mgvt --runs 40 --steps 2500"
    with TemporaryDirectory() as folder:
        one, two = (
            command(PROGRAM, *words.split(), "--out", Path(folder, str(count)), "--workers", count)
            for count in (1, 2)
        )
    heading("Two workers beside one, by the clock")
    row(f"`pyro-vt {words}`", *(figure._replace(seconds=clock) for figure, clock in (two, one)))
    cells(["Processor time of the one worker", f"{one[0].seconds:.3g} s", "", "", "", ""])
