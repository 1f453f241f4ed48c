"""200 captures of one job. A twin that is never captured takes the machine's own drift out of step times."""

import os
import statistics
from collections.abc import Iterator

from benchmarks.driven_job import DrivenJob
from benchmarks.figure import Figure
from gpuprof_client import Client
from tests.support.machine import Machine

CAPTURES = 200


def run(machine: Machine) -> Iterator[Figure]:
    with DrivenJob() as job, DrivenJob(name="twin") as twin, Client() as client:
        first = _relative_step_time(job, twin)
        job.ask("train", True)
        memory = [job.process.memory_info().rss / 1e6]
        for _ in range(CAPTURES):
            assert client.capture(job="bench", steps=5).state == "complete"
            memory.append(job.process.memory_info().rss / 1e6)
        job.ask("train", False)
        last = _relative_step_time(job, twin)
    middle, end = statistics.median(memory[90:110]), statistics.median(memory[-20:])
    history = (
        f"{memory[0]:.0f} MB before any, {memory[1]:.0f} after 1, {middle:.0f} after 100, {end:.0f} after 200"
    )
    yield Figure("memory growth over the last 100 captures", (end / middle - 1) * 100, "%", 1, history)
    change = (last / first - 1) * 100
    yield Figure(
        f"step time after {CAPTURES} captures",
        change,
        "%",
        1,
        f"{first:.4f} of the twin's before, {last:.4f} after",
    )


def _relative_step_time(job: DrivenJob, twin: DrivenJob) -> float:
    """In short turns on one core, so that both meet the same conditions."""
    cores = sorted(os.sched_getaffinity(0))
    for each in (job, twin):
        each.process.cpu_affinity(cores[-1:])
    ratios = [min(job.ask("time_steps", 3)) / min(twin.ask("time_steps", 3)) for _ in range(400)]
    job.process.cpu_affinity(cores)
    return float(statistics.median(ratios))
