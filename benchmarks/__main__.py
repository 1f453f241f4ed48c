import contextlib
import os
import sys

from benchmarks import footprint, hook, latency, limits, many_ranks, nsys_export, soak, stall
from tests.support.machine import Machine

BENCHMARKS = {
    module.__name__.rpartition(".")[2]: module.run
    for module in (hook, latency, many_ranks, stall, limits, footprint, soak, nsys_export)
}


def main() -> int:
    chosen = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(chosen) - BENCHMARKS.keys():
        raise SystemExit(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    missed = 0
    for name in chosen:
        with contextlib.closing(Machine()) as machine:
            os.environ.update(machine.environment)
            for figure in BENCHMARKS[name](machine):
                print(figure, flush=True)
                missed += not figure.met
    return int(missed > 0)


sys.exit(main())
