"""The idle step hook and an idle range, beside torch's own."""

from collections.abc import Iterator

from benchmarks.driven_job import DrivenJob
from benchmarks.figure import Figure
from tests.support.machine import Machine


def run(machine: Machine) -> Iterator[Figure]:
    with DrivenJob() as job:
        ours, theirs = job.ask("idle_calls")
        our_range, their_range = job.ask("idle_ranges")
        assert machine.ranks()[0].boundaries > 600_000, "the hook must really have counted"
    yield Figure("idle step hook", ours * 1e6, " µs", 1, f"idle torch.profiler step(): {theirs * 1e6:.3g} µs")
    yield Figure("idle step hook / idle step()", ours / theirs, "", 1 / 25, f"{theirs / ours:.0f} times less")
    yield Figure("idle range", our_range * 1e6, " µs", None, f"record_function: {their_range * 1e6:.3g} µs")
