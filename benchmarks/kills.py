"""Kill an experiment at random moments, and check that it ends as one that was never disturbed.

    python benchmarks/kills.py --kills 20 --workers 1

Each start is killed with SIGKILL a random time after it has claimed its folder, which is when the
work begins. The experiment has enough chunks for work to remain at the last kill.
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
    options = f"--method 1-mgvt --method ft --runs {runs} --steps 200 --set chunk_runs=2 --eval-every 200"
    command = [sys.executable, "-m", "pyro_vt", "run", "rooms", *options.split(), f"--workers={args.workers}"]
    with TemporaryDirectory() as folder:
        calm, killed = Path(folder, "calm"), Path(folder, "killed")
        process, begun = started(command, calm), time.monotonic()
        if process.wait():
            raise SystemExit("The undisturbed experiment failed.")
        mean_life, kills = 0.6 * (time.monotonic() - begun) / args.kills, 0
        while kills < args.kills:
            process = started(command, killed)
            try:
                process.wait(rng.uniform(0, 2 * mean_life))
                break
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            kills += 1
            print(
                f"kill {kills}: {len(list(killed.glob('chunks/[0-9]*')))} of {runs} chunks saved", flush=True
            )
        started(command, killed).wait()
        names = ["episodes.csv", "evaluations.csv", "trust.csv"]
        same = {name: (calm / name).read_bytes() == (killed / name).read_bytes() for name in names}
    print(f"After {kills} kills, equal byte for byte: {same}")
    raise SystemExit(not all(same.values()))


if __name__ == "__main__":
    main()
