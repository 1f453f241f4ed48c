"""What always-on phases add to a step, from interleaved blocks of a real DDP loop."""

import json
import sys
from collections.abc import Iterator

from benchmarks.driven_job import JOBS
from benchmarks.figure import Figure
from benchmarks.timing import run_timed
from gpuprof_agent.phases.sampler import level_for
from tests.support.machine import BIN, Machine


def run(machine: Machine) -> Iterator[Figure]:
    for layers, rounds in ((2, 1500), (40, 700)):
        command = [BIN / "gpuprof-ctl", "run", "--", sys.executable, JOBS / "phased.py", layers, rounds]
        added = json.loads(run_timed(command)[1])
        baseline = f"a step without them: {added['step']:.0f} µs"
        yield Figure(
            f"phases, a step between samples, {layers} layers", added["waiting"], " µs", 15, baseline
        )
        yield Figure(f"phases, a sampled step, {layers} layers", added["sampling"], " µs", None, baseline)
        for seconds in (added["step"] / 1e6, 0.1):
            period = 2 ** level_for(seconds)
            mean = added["waiting"] + (added["sampling"] - added["waiting"]) / period
            what = f"phases, mean at {seconds * 1e3:.2g} ms steps, {layers} layers".replace("1e+02", "100")
            yield Figure(what, mean, " µs", 15, f"from the two above, with 1 step in {period} sampled")
