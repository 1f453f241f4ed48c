"""Every module in this folder that has `run(machine)` is a benchmark."""

import contextlib
import importlib
import os
import pkgutil
import sys

import benchmarks
from tests.support.machine import Machine

_NAMES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "__main__"]
_MODULES = {name: importlib.import_module(f"benchmarks.{name}") for name in _NAMES}
BENCHMARKS = {name: module.run for name, module in _MODULES.items() if hasattr(module, "run")}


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
