"""Kill experiments at random moments, and check what they end with.

    python benchmarks/kills.py --kills 20 --workers 1

Where steps are free, the results must be those of an experiment that was never disturbed. Where they are paid
for, the environment counts them, and a kill may cost only the step that each worker was taking.

The moments are spread over the work and not the clock, so that a busy machine cannot let the
experiment finish early: each kill comes a random time after a random number of chunks is saved.
SIGTERM, which leaves a checkpoint inside a chunk, alternates with SIGKILL.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np

PENDULUM = """
eval_episodes = 1
[family]
env = "kills:Pendulum"
sources = ["kills:swing_up", "kills:brake"]
tasks = { mass = { low = 0.6, high = 1.4 } }
"""
STUDIES = {
    "discrete": "rooms --method fvt --method ft --eval-every 200",
    "continuous": "{folder}/pendulum.toml --set family.free_steps=true --eval-every 200",
    "paid": "{folder}/pendulum.toml",
}
FILES = ("episodes.csv", "evaluations.csv", "trust.csv")


class Pendulum(gym.Wrapper):
    """Adds a byte for each step to the file that the variable METER names."""

    def __init__(self, mass: float) -> None:
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=50))
        self.unwrapped.m = mass

    def step(self, action: Any) -> Any:
        with open(os.environ["METER"], "ab") as meter:
            meter.write(b".")
        return super().step(action)


def swing_up(obs: np.ndarray) -> np.ndarray:
    cos, sin, speed = obs
    return np.array([-10 * sin - 2 * speed if cos > 0.8 else 2 * np.sign(speed)])


def brake(obs: np.ndarray) -> np.ndarray:
    return -obs[2:]


def stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def saved(out: Path) -> int:
    return len(list(out.glob("chunks/[0-9]*.safetensors")))


def started(command: list[str], out: Path) -> subprocess.Popen[bytes]:
    """Start the experiment, and wait until it has claimed its folder."""
    before, variables = stamp(out / "config.toml"), os.environ | {"METER": f"{out}.meter"}
    process = subprocess.Popen(
        [*command, "--out", str(out)], stdout=subprocess.DEVNULL, cwd=Path(__file__).parent, env=variables
    )
    while stamp(out / "config.toml") == before and process.poll() is None:
        time.sleep(0.01)
    return process


def survives(study: str, folder: Path, args: argparse.Namespace) -> bool:
    """Run a study once in peace and once under kills, and compare."""
    (folder / "pendulum.toml").write_text(PENDULUM)
    options = f"--runs {2 * args.kills} --steps 200 --set chunk_runs=2 --workers {args.workers}"
    command = [sys.executable, "-m", "pyro_vt", "run", *options.split()]
    command += [word.format(folder=folder) for word in STUDIES[study].split()]
    calm, killed, rng = folder / "calm", folder / "killed", random.Random(args.seed)
    process, begun = started(command, calm), time.monotonic()
    if process.wait():
        raise SystemExit("The undisturbed experiment failed.")
    chunks, kills = saved(calm), 0
    per_chunk = (time.monotonic() - begun) / chunks
    for reached in sorted(rng.randrange(chunks * 2 // 3) for _ in range(args.kills)):
        process = started(command, killed)
        while saved(killed) < reached and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, per_chunk))
        process.kill() if kills % 2 else process.terminate()
        kills += process.wait() != 0
        partly = len(list(killed.glob("chunks/*.checkpoint")))
        print(f"kill {kills}: {saved(killed)} of {chunks} chunks saved, and {partly} in part", flush=True)
    if started(command, killed).wait():
        raise SystemExit("The killed experiment could not be finished.")
    steps = json.loads((killed / "summary.json").read_text())["steps"]
    if study == "paid":
        paid, held = Path(f"{killed}.meter").stat().st_size, sum(sum(x.values()) for x in steps.values())
        passed, finding = (
            0 <= paid - held <= kills // 2 * args.workers,
            f"{paid:,} steps paid for {held:,} held",
        )
    else:
        same = {name: (calm / name).read_bytes() == (killed / name).read_bytes() for name in FILES}
        passed, finding = all(same.values()), f"equal byte for byte: {same}"
    print(f"{study} ({', '.join(steps)}), after {kills} kills: {finding}", flush=True)
    return passed and kills == args.kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args, passed = parser.parse_args(), True
    for study in args.studies:
        with TemporaryDirectory() as folder:
            passed &= survives(study, Path(folder), args)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
