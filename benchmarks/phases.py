"""What everything that is always on costs a job, as a share of its time.

That is the CPU time that the agent adds to the training thread of a real DDP job, and all the CPU time of its
own thread, although the job loses that only while it wants the GIL.
"""

import json
import math
import statistics
import sys
from collections.abc import Iterator

from benchmarks.driven_job import JOBS
from benchmarks.figure import Figure
from benchmarks.timing import run_timed
from gpuprof_protos.grouping import group_by
from tests.support.machine import BIN, Machine

# All steps are measured from 0.15 s, or 0.18 s at a restless pace, and those of 0.3 s get more samples too.
KINDS = ("0.02", "0.05", "0.1", "0.15", "0.3", "2", "0.02,restless", "0.18,restless")
BLOCKS, BLOCK_SECONDS = 8, 6


def run(machine: Machine) -> Iterator[Figure]:
    jobs = machine.launch(JOBS / "phased.py", *KINDS)
    assert jobs.popen.wait() == 0, jobs.stderr
    by_kind = group_by(map(json.loads, jobs.stdout.splitlines()), lambda line: line[0])
    for kind in KINDS:
        (_, first), (_, second) = by_kind[kind]
        shares = {
            name: list(map(statistics.fmean, zip(first[name], second[name], strict=True))) for name in first
        }
        mean = {name: statistics.fmean(each) for name, each in shares.items()}
        interval = math.hypot(_interval(shares["in_steps"]), _interval(shares["steady"]))
        parts = (
            f"±{interval:.3%}; {mean['in_steps']:.3%} in steps, with {mean['measured']:.0%} measured; "
            f"{mean['in_steps'] + mean['new']:.3%} while it is new"
        )
        total = mean["in_steps"] + mean["steady"]
        seconds, _, manner = kind.partition(",")
        yield Figure(f"always on, {manner or 'steady'} steps of {seconds} s", 100 * total, "%", 0.3, parts)
    yield _lost_to_agents_thread()


def _lost_to_agents_thread() -> Figure:
    """What that thread really takes from the job that wants the GIL most. It needs an idle machine."""
    job = [sys.executable, JOBS / "gil_bound.py", BLOCKS, BLOCK_SECONDS]
    ours, plain = (json.loads(run_timed([*run, *job])[1]) for run in ([BIN / "gpuprof-ctl", "run", "--"], []))
    interval = math.hypot(_interval(ours), _interval(plain))
    lost, baseline = statistics.fmean(ours) - statistics.fmean(plain), statistics.fmean(plain)
    what = "a job that is all Python waits for the agent's thread"
    return Figure(what, 100 * lost, "%", None, f"±{interval:.3%}; with no agent it waits {baseline:.3%}")


def _interval(values: list[float]) -> float:
    """Half the width of their mean's 95% confidence interval, with an approximation of Student's factor."""
    freedom = len(values) - 1
    return (1.96 + 2.4 / freedom + 3.2 / freedom**2) * statistics.stdev(values) / len(values) ** 0.5
