"""`report` on a generated 1 GB nsys export, beside one a tenth of its size."""

import json
import os
import subprocess
from collections.abc import Iterator

from benchmarks.figure import Figure
from tests.support.machine import BIN, Machine
from tests.support.nsys_exports import write_export

KERNELS = 5_000_000
KERNELS_A_STEP = 1000
# Real kernel rows have some thirty more columns.
PADDING = "x" * 140


def run(machine: Machine) -> Iterator[Figure]:
    small_bytes, small_seconds, small_peak = _measure(machine, KERNELS // 10)
    size, seconds, peak = _measure(machine, KERNELS)
    yield Figure(
        f"memory to read a {size / 1e9:.2f} GB export", peak, " MB", 200, f"a tenth: {small_peak:.0f} MB"
    )
    growth = (seconds / size) / (small_seconds / small_bytes)
    yield Figure(
        "its time a byte / that of a tenth",
        growth,
        "",
        1.25,
        f"{seconds:.3g} s against {small_seconds:.3g} s",
    )


def _measure(machine: Machine, count: int) -> tuple[int, float, float]:
    path = machine.home / f"{count}.sqlite"
    ticks = range(count)
    step_ns = KERNELS_A_STEP * 1000
    steps = (
        (tick * 1000, tick * 1000 + step_ns, f"ProfilerStep#{tick}", 7) for tick in ticks[::KERNELS_A_STEP]
    )
    layers = ((tick * 1000, tick * 1000 + 9000, "layer", 7) for tick in ticks[::10])
    write_export(
        path,
        names=[f"kernel {index}" for index in range(200)],
        # Streams overlap, so starts are not in order.
        kernels=((tick * 1000 + tick % 7 * 900, tick * 1000 + 7000, tick, 7, tick % 200) for tick in ticks),
        launches=((tick * 1000, tick, 7, 1) for tick in ticks),
        ranges=(each for group in (steps, layers) for each in group),
        padding=PADDING,
    )
    with subprocess.Popen([BIN / "gpuprof-ctl", "report", path, "--json"], stdout=subprocess.PIPE) as report:
        assert report.stdout
        (summary,) = json.load(report.stdout)["ranks"]
        usage = os.wait4(report.pid, 0)[2]
    assert (summary["kernel_count"], summary["profiler_steps"]) == (count, count // KERNELS_A_STEP)
    return path.stat().st_size, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
