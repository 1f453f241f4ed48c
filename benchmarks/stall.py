"""The stall of a default 20-step window, in turns with plain torch.profiler in the same process."""

import statistics
from collections.abc import Iterator

from benchmarks.driven_job import DrivenJob
from benchmarks.figure import Figure
from gpuprof_client import Client
from tests.support.machine import Machine


def run(machine: Machine) -> Iterator[Figure]:
    ours, plain = [], []
    with DrivenJob() as job, Client() as client:
        for _ in range(11):
            job.ask("train", True)
            (result,) = client.capture(steps=20).ranks
            assert result.state == "complete"
            ours.append(result.stall_seconds or 0)
            job.ask("train", False)
            plain.append(job.ask("plain_stall", 20))
    stall = statistics.median(ours)
    # A plain profile is in a reference cycle, so a script frees it by a collection. The target is held
    # against the stricter baseline, which is spared that.
    strict, collected = map(statistics.median, zip(*plain, strict=True))
    yield Figure(
        "stall / torch.profiler's", stall / strict, "", 0.65, f"{stall:.3g} s against {strict:.3g} s"
    )
    yield Figure(
        "the same, its release by gc.collect()", stall / collected, "", None, f"against {collected:.3g} s"
    )
