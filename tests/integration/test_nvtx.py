"""gpuprof_agent.range under a real Nsight Systems. Its profiler ranges are in test_step_sources.py."""

import contextlib
import sqlite3
import sys

from tests.support import needs
from tests.support.machine import SCRIPTS


def test_ranges_reach_nvtx(machine):
    options = ["--trace=nvtx", "--sample=none", "--cpuctxsw=none", "--export=sqlite", "--output=report"]

    nsys = machine.spawn(
        needs.program("nsys"), "profile", *options, sys.executable, SCRIPTS / "ranges_only.py"
    )

    assert nsys.code == 0, nsys.stderr
    query = """select coalesce(text, value) from NVTX_EVENTS left join StringIds on textId = id
               where end is not null order by start"""
    with contextlib.closing(sqlite3.connect(machine.home / "report.sqlite")) as report:
        assert [name for (name,) in report.execute(query)] == ["outer {braces}"] + ["awaited"] * 3
