"""How long the user waits for `list` and `capture`, as whole processes, beside a running job."""

import json
import statistics
import sys
from collections.abc import Iterator

from benchmarks.figure import Figure
from benchmarks.timing import medians_in_turns, run_timed
from tests.support import traces
from tests.support.machine import BIN, ROOT, Machine

CTL = BIN / "gpuprof-ctl"


def run(machine: Machine) -> Iterator[Figure]:
    machine.train(ROOT / "client/gpuprof_client/demo/train.py", ranks=4)
    machine.wait_for_more_steps(100)
    for how in ("no daemon", "through gpuprofd"):
        if how != "no daemon":
            machine.daemon()
        ours, bare = medians_in_turns(([CTL, "list"], None), ([sys.executable, "-c", ""], None), rounds=15)
        yield Figure(f"list beside the demo's busy job, {how}", ours, " s", 0.4, f"bare Python: {bare:.3g} s")
        extra, needed = zip(*(_capture() for _ in range(9)), strict=True)
        baseline = f"window plus stall: {statistics.median(needed):.3g} s; worst of 9: {max(extra):.3g} s"
        yield Figure(
            f"20-step capture beyond window and stall, {how}", statistics.median(extra), " s", 1.5, baseline
        )


def _capture() -> tuple[float, float]:
    seconds, output = run_timed([CTL, "capture", "--ranks", "0,3", "--steps", "20", "--json"])
    needed = max(
        sum(step["dur"] for step in traces.slices(traces.load(rank["trace"]), "ProfilerStep#")) / 1e6
        + rank["stall_seconds"]
        for rank in json.loads(output)["ranks"]
    )
    return seconds - needed, needed
