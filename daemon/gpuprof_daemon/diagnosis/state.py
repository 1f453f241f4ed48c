"""One rank as the rules see it. Its times are ages, so that nodes' clocks need not agree."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from gpuprof_protos import vitals
from gpuprof_protos.v1.node_pb2 import RankVitals
from gpuprof_protos.vitals import Sample, Span, Vitals

_decode = msgspec.json.Decoder(Vitals).decode


class RankState:
    def __init__(self, report: RankVitals) -> None:
        self.report = report
        self.about = report.rank
        self.rank = report.rank.rank
        try:
            self.vitals = _decode(report.vitals_json)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.vitals = Vitals()

    def age(self, moment: float) -> float:
        return max(0.0, self.report.read_at - moment)

    @property
    def step_age(self) -> float:
        return self.age(self.about.last_step_at or self.report.started_at)

    @property
    def is_dead(self) -> bool:
        return self.report.process == "dead"

    @functools.cached_property
    def samples(self) -> list[Sample]:
        samples = vitals.unpack_samples(self.report.samples)
        return [sample for sample in samples if 0 < sum(sample.phases) < math.inf]

    @functools.cached_property
    def spans(self) -> list[Span]:
        spans = vitals.unpack_spans(self.report.spans)
        return [
            span for span in spans if math.isfinite(sum(span[3:8]) + sum(span.phases)) and span.seconds > 0
        ]


class Captured:
    """The steps that our own captures slowed. One rank's stall is every rank's."""

    def __init__(self, ranks: Iterable[RankState]) -> None:
        self._ranges = {bounds for rank in ranks for bounds in rank.vitals.captured_steps}

    def touches(self, first_step: int, steps: int = 1) -> bool:
        return any(first < first_step + steps and first_step <= last for first, last in self._ranges)

    def spans_outside(self, rank: RankState) -> list[Span]:
        """A long span is kept: a capture is a small part of it."""
        if not self._ranges:
            return rank.spans
        return [span for span in rank.spans if span.steps > 4096 or not self.touches(*span[:2])]


def by_work(ranks: Sequence[RankState]) -> list[list[RankState]]:
    """Pipeline stages, for one, differ by design."""
    classes = defaultdict(list)
    for rank in ranks:
        classes[rank.vitals.work].append(rank)
    return list(classes.values())
