"""How well `diagnose` explains a fault in a job that also pauses, or whose steps differ in length.

The ranks are simulated, but choose what to measure and publish as real ones do. SEED chooses the runs.
"""

import random
from collections import Counter
from collections.abc import Iterator

from benchmarks.diagnosis import SEED
from benchmarks.figure import Figure
from benchmarks.recurring import LIMITS, RUNS, judge
from tests.support.habits import FAULTS, HABITS, Case
from tests.support.machine import Machine

_PAUSES = ("none", "checkpoints", "evaluations")
_STEPS = [habit for habit in HABITS if habit not in _PAUSES[1:]]


def run(_: Machine) -> Iterator[Figure]:
    choices = random.Random(SEED)
    cases = [_draw(choices, choices.choice(list(FAULTS))) for _ in range(RUNS)]
    outcomes = Counter(judge(case, case.diagnose(), *FAULTS[case.fault][:2], case.cost) for case in cases)
    for outcome, most in LIMITS.items():
        yield Figure(f"faults that {outcome}", outcomes[outcome], "", most, f"of {RUNS}")
    verdicts = Counter(_verdict_on(_draw(choices, None)) for _ in range(RUNS))
    yield Figure("healthy jobs with a finding", verdicts["problem"], "", 0, f"of {RUNS}")
    yield Figure("healthy jobs with too little data", verdicts["too_little_data"], "", None, f"of {RUNS}")


def _verdict_on(case: Case) -> str:
    if (diagnosis := case.diagnose()).findings:
        print(f"       {case} {[each.summary for each in diagnosis.findings]}", flush=True)
    return diagnosis.verdict


def _draw(choices: random.Random, fault: str | None) -> Case:
    habits, scale = (choices.choice(_STEPS), choices.choice(_PAUSES)), choices.choice((0.4, 1, 3, 10))
    onset, lasted = choices.randrange(300, 3000), choices.randrange(max(130, int(250 / scale)), 800)
    return Case(habits, fault, onset, lasted, scale, choices.choice((2, 3, 8)), choices.randrange(10**6))
