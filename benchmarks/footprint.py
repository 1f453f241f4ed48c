"""What an idle agent adds to a rank, and what `run` adds to processes that never import torch."""

import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.driven_job import DrivenJob
from benchmarks.figure import Figure
from benchmarks.timing import medians_in_turns, run_timed
from tests.support.machine import BIN, Machine

SAMPLE_SECONDS = 15


def run(machine: Machine) -> Iterator[Figure]:
    with DrivenJob() as ours, DrivenJob(with_agent=False) as plain:
        jobs = (ours, plain)
        threads, threads_plain = (job.process.num_threads() for job in jobs)
        memory, memory_plain = (job.process.memory_info().rss / 1e6 for job in jobs)
        yield Figure("threads added", threads - threads_plain, "", 1, f"no agent: {threads_plain}")
        yield Figure("memory added", memory - memory_plain, " MB", 12, f"no agent: {memory_plain:.0f} MB")
        for training in (False, True):
            for job in jobs:
                job.ask("train", training)
            before = list(map(_wake_ups, jobs))
            time.sleep(SAMPLE_SECONDS)
            rate, rate_plain = (
                (_wake_ups(job) - then) / SAMPLE_SECONDS for job, then in zip(jobs, before, strict=True)
            )
            what = f"wake-ups added while the job {'trains' if training else 'sleeps'}"
            # A new rank's five stack samples and its heartbeat, each of which may block for the GIL as well.
            yield Figure(
                what, rate - rate_plain, "/s", 13 if training else 7, f"no agent: {rate_plain:.2g}/s"
            )
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    wrapped = json.loads(run_timed([BIN / "gpuprof-ctl", "run", "--", sys.executable, "-c", dump])[1])
    empty = [sys.executable, "-c", ""]
    start, start_plain = medians_in_turns((empty, wrapped), (empty, None), rounds=200)
    yield Figure(
        "added to Python's start",
        (start - start_plain) * 1e3,
        " ms",
        5,
        f"no agent: {start_plain * 1e3:.3g} ms",
    )


def _wake_ups(job: DrivenJob) -> int:
    """Every time that a thread other than the training thread has blocked: on a timer, or for the GIL."""
    tasks = [
        task for task in Path(f"/proc/{job.process.pid}/task").iterdir() if int(task.name) != job.process.pid
    ]
    return sum(
        int(re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", (task / "status").read_text())[0])
        for task in tasks
    )
