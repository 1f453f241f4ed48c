"""How often `diagnose` is right about seeded, planted faults in real jobs, and quiet about healthy ones.

A fault's run counts only if nothing is found before its onset, and the first thing found is right.
"""

import contextlib
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.figure import Figure
from gpuprof_client import Client
from gpuprof_daemon.diagnosis.result import LiveFinding
from tests.support.machine import Machine, wait_until

SEED = int(os.environ.get("SEED", "7"))
RUNS_A_FAULT, HEALTHY_RUNS, AT_ONCE = 7, 20, 7
DEADLINE_SECONDS, WATCHED_SECONDS = 15.0, 90.0
# Sampling is dense for about the first 260 steps, so faults begin on both sides of that.
ONSETS = (50, 550)
# The kind, cause, phase and condition that each fault must be given. None is not compared.
EXPECTED = {
    "input": ("straggler", "input", "input", None),
    "forward": ("straggler", "compute", "forward", None),
    "backward": ("straggler", "compute", "backward", None),
    "gc": ("straggler", "gc", "gc", None),
    "rotating": ("straggler", "compute", "forward", None),
    "slowdown": ("slowdown", None, None, None),
    "skip": ("hang", "communication", None, None),
    "gil": ("hang", None, None, "gil"),
    "stop": ("hang", None, None, "stopped"),
}


@dataclass
class Run:
    name: str
    fault: str
    ranks: int
    culprit: int
    size: float
    onset: int
    phase: str
    batch_norm: bool
    seconds: float | None = None
    error: str = ""

    def is_named_by(self, finding: LiveFinding) -> bool:
        found = (finding.kind, finding.cause, finding.phase, finding.condition)
        if any(wanted not in (None, got) for wanted, got in zip(EXPECTED[self.fault], found, strict=True)):
            return False
        if self.fault == "slowdown":
            return finding.phase == self.phase and abs((finding.since_step or 0) - self.onset) <= 15
        return finding.rotating if self.fault == "rotating" else finding.ranks == [self.culprit]


def run(machine: Machine) -> Iterator[Figure]:
    choices = random.Random(SEED)
    faults = [fault for _ in range(RUNS_A_FAULT) for fault in EXPECTED] + ["none"] * HEALTHY_RUNS
    runs = [_draw(f"run{index}", fault, index % 2 == 0, choices) for index, fault in enumerate(faults)]
    for start in range(0, len(runs), AT_ONCE):
        _perform(runs[start : start + AT_ONCE])
    by_fault = defaultdict(list)
    for each in runs:
        by_fault[each.fault].append(each)
    healthy = by_fault.pop("none")
    for fault, those in by_fault.items():
        times = [each.seconds or 0 for each in those if not each.error] or [0]
        delay = f"median {statistics.median(times):.1f} s after onset, slowest {max(times):.1f} s"
        yield Figure(
            f"{fault}: right, of {len(those)}", sum(not each.error for each in those), "", None, delay
        )
    faulty = [each for each in runs if each.fault != "none"]
    missed = sum(bool(each.error) for each in faulty)
    yield Figure(
        "planted faults missed", 100 * missed / len(faulty), "%", 5, f"{missed} of {len(faulty)} runs"
    )
    alarms = sum(bool(each.error) for each in healthy)
    yield Figure(
        "healthy runs with a finding", alarms, "", 0, f"of {len(healthy)}, each {WATCHED_SECONDS:.0f} s long"
    )


def _draw(name: str, fault: str, batch_norm: bool, choices: random.Random) -> Run:
    ranks = choices.choice((3, 4))
    size = choices.choice((0.2, choices.uniform(0.2, 0.5), choices.uniform(0.5, 1.5)))
    phase = choices.choice(("input", "forward", "backward"))
    return Run(
        name, fault, ranks, choices.randrange(ranks), size, choices.randint(*ONSETS), phase, batch_norm
    )


def _perform(runs: list[Run]) -> None:
    """They begin together, so that no job's start-up slows another's steps."""
    with contextlib.closing(Machine()) as machine:
        os.environ.update(machine.environment)
        jobs = []
        for each in runs:
            (home := machine.home / each.name).mkdir()
            (home / "hold").touch()
            (home / "onset").write_text(str(each.onset))
            flags = [f"--ranks={each.ranks}", f"--culprit={each.culprit}", f"--size={each.size}"]
            flags += [f"--phase={each.phase}", f"--seed={SEED}{each.name[3:]}", f"--home={home}"]
            flags += ["--batch-norm"] * each.batch_norm + ["--pauses"] * (each.fault == "none")
            jobs.append(machine.launch("planted.py", each.fault, *flags, run=["--job", each.name]))
        for job in jobs:
            job.wait_for_output("ready")
        for each in runs:
            (machine.home / each.name / "hold").unlink()
        wait_until(lambda: len(machine.ranks()) == sum(each.ranks for each in runs))
        with ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(lambda each: _watch(each, machine), runs))
    for each in (each for each in runs if each.error):
        print(f"       {each}", flush=True)


def _watch(run: Run, machine: Machine) -> None:
    marker, give_up_at, judged = machine.home / run.name / "began", time.time() + WATCHED_SECONDS, False
    with Client() as client:
        while time.time() < give_up_at:
            diagnosis = client.diagnose(run.name)
            judged |= diagnosis.verdict == "healthy"
            began = float(marker.read_text() or 0) if marker.exists() and run.fault != "none" else 0
            give_up_at = began + DEADLINE_SECONDS if began else give_up_at
            if findings := diagnosis.findings:
                run.seconds = time.time() - began
                if (
                    not began
                    or len(findings) > 1
                    or not run.is_named_by(findings[0])
                    or time.time() > give_up_at
                ):
                    run.error = "; ".join(f"{each.summary} {each.evidence}" for each in findings)
                return
            time.sleep(0.5)
    if run.fault != "none" or not judged:
        run.error = f"it said: {diagnosis.verdict} {diagnosis.notes}"
