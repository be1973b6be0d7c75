"""Kill an experiment at random moments, and check that it ends as one that was never disturbed.

    python benchmarks/kills.py --kills 20 --workers 1

The moments are spread over the work and not the clock, so that a busy machine cannot let the
experiment finish early: each kill comes a random time after a random number of chunks is saved.
SIGTERM, which leaves a checkpoint inside a chunk, alternates with SIGKILL.
"""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def saved(out: Path) -> int:
    return len(list(out.glob("chunks/[0-9]*.safetensors")))


def started(command: list[str], out: Path) -> subprocess.Popen[bytes]:
    """Start the experiment, and wait until it has claimed its folder."""
    before = stamp(out / "config.toml")
    process = subprocess.Popen([*command, "--out", str(out)], stdout=subprocess.DEVNULL)
    while stamp(out / "config.toml") == before and process.poll() is None:
        time.sleep(0.01)
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    runs, rng = 2 * args.kills, random.Random(args.seed)
    options = f"--method fvt --method ft --runs {runs} --steps 200 --set chunk_runs=2 --eval-every 200"
    command = [sys.executable, "-m", "pyro_vt", "run", "rooms", *options.split(), f"--workers={args.workers}"]
    with TemporaryDirectory() as folder:
        calm, killed = Path(folder, "calm"), Path(folder, "killed")
        process, begun = started(command, calm), time.monotonic()
        if process.wait():
            raise SystemExit("The undisturbed experiment failed.")
        per_chunk, kills = (time.monotonic() - begun) / runs, 0
        for reached in sorted(rng.randrange(runs - 3) for _ in range(args.kills)):
            process = started(command, killed)
            while saved(killed) < reached and process.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, per_chunk))
            process.kill() if kills % 2 else process.terminate()
            kills += process.wait() != 0
            partly = len(list(killed.glob("chunks/*.checkpoint")))
            print(f"kill {kills}: {saved(killed)} of {runs} chunks saved, and {partly} in part", flush=True)
        started(command, killed).wait()
        names = ["episodes.csv", "evaluations.csv", "trust.csv"]
        same = {name: (calm / name).read_bytes() == (killed / name).read_bytes() for name in names}
    print(f"After {kills} kills, equal byte for byte: {same}")
    raise SystemExit(kills < args.kills or not all(same.values()))


if __name__ == "__main__":
    main()
