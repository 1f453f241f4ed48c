"""The stack samples of the latest steps, and what they say about a step that turns out to be slow.

A delay can begin anywhere in a step's usual work. So a sample is sure to be inside it only if the step had
already run for a usual step's time, and went on for as long again. Any other is at the step's *edge*.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuprof_protos.formats.page import Lines

_LINES_OF_A_SLOW_STEP = 3
# The ledger takes a step's lines as soon as its GPU has run it.
_MOST_STEPS = 64
# A hang can last for days, so a step's samples are added up when there are this many.
_MOST_SAMPLES, _LINES_KEPT = 100, 12


class Sample(NamedTuple):
    location: str
    phase: int
    seconds: float


@dataclass
class _Step:
    samples: list[Sample] = field(default_factory=list)
    running_seconds: float = 0.0
    """For how long it had run at its last sample."""
    late_seconds: float = 0.0
    """How late that sample came, as it does after a call that holds the GIL."""
    evaluates: bool = False


class StepSamples:
    def __init__(self) -> None:
        self.usual_seconds = 0.0
        self._steps: dict[int, _Step] = {}

    def add(
        self, number: int, sample: Sample, running: float, late: float = 0.0, *, evaluates: bool = False
    ) -> None:
        """Keep a sample that came `running` seconds into a step, and stands for the time since the last."""
        step = self._steps.setdefault(number, _Step())
        if len(step.samples) >= _MOST_SAMPLES:
            step.samples = [Sample(*line, total) for line, total in busiest(step.samples, _LINES_KEPT)]
        # Where samples are further apart than an edge is long, one that falls there says nothing.
        says_nothing = running < self.usual_seconds < sample.seconds
        step.samples.append(sample._replace(seconds=0.0 if says_nothing else min(sample.seconds, running)))
        step.running_seconds, step.late_seconds = running, late
        step.evaluates |= evaluates
        if len(self._steps) > _MOST_STEPS:
            del self._steps[next(iter(self._steps))]

    def evaluations(self) -> list[int]:
        return [number for number, step in self._steps.items() if step.evaluates]

    def lines_of(self, number: int, step_seconds: float) -> Lines:
        """Where a slow step spent its time. A line that was seen only at an edge can have no seconds."""
        if (step := self._steps.get(number)) is None:
            return []
        last, usual = step.samples[-1], self.usual_seconds
        if (until_edge := step_seconds - usual - step.running_seconds) >= 0:
            seconds = last.seconds + until_edge * (step.running_seconds >= usual)
        elif step.late_seconds > usual:
            seconds = min(last.seconds, step.late_seconds)
        else:
            seconds = 0.0 if last.seconds > usual else last.seconds
        return busiest([*step.samples[:-1], last._replace(seconds=seconds)], _LINES_OF_A_SLOW_STEP)


def busiest(samples: Iterable[Sample], most: int) -> Lines:
    totals: dict[tuple[str, int], float] = defaultdict(float)
    for location, phase, seconds in samples:
        totals[location, phase] += seconds
    return sorted(totals.items(), key=lambda line: -line[1])[:most]
