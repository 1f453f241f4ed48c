"""How well `diagnose` explains recurring delays, over far more kinds of them than real jobs could cover.

The ranks are simulated, but choose what to measure and publish as real ones do. SEED chooses the runs.
"""

import os
import random
from collections import Counter
from collections.abc import Iterator

from benchmarks.diagnosis import MOST_COST_ERROR, SEED
from benchmarks.figure import Figure
from gpuprof_daemon.diagnosis.result import Diagnosis
from tests.support.machine import Machine
from tests.support.recurring import ALL, IN_TURN, Recurring

RUNS = 500
LIMITS = {
    "name an innocent rank": 0,
    "are called healthy": 0,
    "say that the cause is not yet known": None,
    "have another cause or ranks, or a second finding": None,
    "have a cost that is over 15% off": None,
    "are right in all that": None,
}


def run(_: Machine) -> Iterator[Figure]:
    choices = random.Random(SEED)
    for name, periods in (("every 2 to 5 steps", range(2, 6)), ("every 6 to 100 steps", range(6, 101))):
        outcomes = Counter(_judge(_draw(choices, periods)) for _ in range(RUNS))
        for outcome, most in LIMITS.items():
            yield Figure(f"delays {name} that {outcome}", outcomes[outcome], "", most, f"of {RUNS}")


def _draw(choices: random.Random, periods: range) -> Recurring:
    step_seconds, period = choices.choice((0.02, 0.035, 0.06, 0.1, 0.3, 1)), choices.choice(periods)
    who = choices.choice((1, 1, ALL, IN_TURN))
    # Work that all ranks do in the model is no finding, and their own Python needs samples with lines.
    phase = choices.choice(("input", "gc") if who == ALL else ("input", "gc", "other", "forward"))
    seconds = choices.uniform(0.15, 0.8) * step_seconds * period
    ranks, lasted, spread = (choices.choice(each) for each in ((2, 3, 8), (22, 100), (0, 0.3)))
    return Recurring(
        step_seconds, seconds, period, phase, who, ranks, lasted, spread, choices.randrange(10**6)
    )


def _judge(delay: Recurring) -> str:
    diagnosis, cost = delay.diagnose()
    return judge(delay, diagnosis, delay.culprits, delay.phase, cost)


def judge(case: object, diagnosis: Diagnosis, culprits: list[int], phase: str, cost: float) -> str:
    findings = diagnosis.findings
    happened = (
        any(set(each.ranks) - set(culprits) for each in findings),
        diagnosis.verdict == "healthy",
        all(each.phase is None for each in findings),
        [(each.ranks, each.phase) for each in findings] != [(culprits, phase)],
        any(abs(each.seconds_per_step / cost - 1) > MOST_COST_ERROR for each in findings),
        True,
    )
    outcome = list(LIMITS)[happened.index(True)]
    if LIMITS[outcome] == 0 or os.environ.get("VERBOSE"):
        print(f"       {outcome}: {case} {cost:.4f} {[each.summary for each in findings]}", flush=True)
    return outcome
