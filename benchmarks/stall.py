"""The stall of a default 20-step window, in turns with plain torch.profiler in the same process."""

import statistics
from collections.abc import Iterator

from benchmarks.driven_job import DrivenJob
from benchmarks.figure import Figure
from gpuprof_client import Client
from tests.support.machine import Machine

ROUNDS = 21
# A plain profile is in a reference cycle, so a script frees it by a collection. The target is held against
# the stricter baseline, which is spared that.
BASELINES = {
    "stall / torch.profiler's": 0.65,
    "the same, its release by gc.collect()": None,
    "stall / torch.profiler's with trace_only": None,
}


def run(machine: Machine) -> Iterator[Figure]:
    ours, theirs = [], []
    with DrivenJob() as job, Client() as client:
        for _ in range(ROUNDS):
            trace_only, _ = job.ask("plain_stall", 20, True)
            job.ask("train", True)
            (result,) = client.capture(steps=20).ranks
            assert result.state == "complete"
            ours.append(result.stall_seconds or 0)
            job.ask("train", False)
            theirs.append([*job.ask("plain_stall", 20, False), trace_only])
    for (what, at_most), stalls in zip(BASELINES.items(), zip(*theirs, strict=True), strict=True):
        # Within each round, because a shared machine's speed drifts.
        ratio = statistics.median(our / their for our, their in zip(ours, stalls, strict=True))
        medians = f"{statistics.median(ours):.3g} s against {statistics.median(stalls):.3g} s"
        yield Figure(what, ratio, "", at_most, medians)
