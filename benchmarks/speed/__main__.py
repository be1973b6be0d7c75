"""Time every feature beside its rival, and print the table of docs/speed.md.

    python benchmarks/speed [SECTION ...]

Times are processor time on one thread. It needs Linux and the ``dev`` extra.
"""

import argparse
import os
import time
from importlib import import_module

os.environ["OMP_NUM_THREADS"] = "1"

import steps
import uses
from timing import cells

LEARNING = [steps.paper, steps.methods, steps.ddqn, steps.fvt, steps.ceiling, steps.sizes, steps.long]
USUAL = [*LEARNING, uses.calls, uses.commands]
RARE = [uses.workers, steps.pauses, steps.returns, steps.million, steps.gpu]
SECTIONS = {section.__name__: section for section in USUAL + RARE}


def main() -> None:
    """Run the sections named, or else the usual ones."""
    listing = "\n".join(f"  {name:10}{section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"sections:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="By default all but the last five.")
    names = parser.parse_args().sections
    if unknown := set(names) - SECTIONS.keys():
        parser.error(f"unknown sections {sorted(unknown)}; choose from {list(SECTIONS)}")
    for module in ("torch._dynamo", "pyro_vt.algorithms.fvt", "pyro_vt.agent"):
        import_module(module)  # Once here, and not in each fork's timed steps.

    cells(["Case", "Ours", "Peak MB", "Rival", "Peak MB", "Speed-up"])
    cells(["---", *["---:"] * 5])
    start = time.perf_counter()
    for section in [SECTIONS[name] for name in names] or USUAL:
        section()
    busy, clock = sum(os.times()[:4]), time.perf_counter() - start
    print(f"\n{busy:.0f} processor seconds in {clock:.0f}; load average {os.getloadavg()[1]:.1f}.")


if __name__ == "__main__":
    main()
