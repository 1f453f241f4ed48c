"""One rank as the rules see it. Its times are ages, so that nodes' clocks need not agree."""

import bisect
import functools
import itertools
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from gpuprof_protos.formats import vitals
from gpuprof_protos.formats.page import OPEN_ENDED
from gpuprof_protos.formats.vitals import Group, Sample, Span, Vitals
from gpuprof_protos.v1.node_pb2 import RankVitals

_RECENT = 20
_decode = msgspec.json.Decoder(Vitals).decode


class RankState:
    def __init__(self, report: RankVitals) -> None:
        self.report = report
        self.about = report.rank
        self.rank = report.rank.rank
        try:
            self.vitals = _decode(report.vitals_json)
            if report.communicators_json and not any(group.waiting_in for group in self.vitals.groups):
                communicators = msgspec.json.decode(report.communicators_json, type=list[Group])
                self.vitals = replace(self.vitals, groups=self.vitals.groups + communicators)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # The records cannot be read without their layouts.
            self.vitals, report.samples, report.spans = Vitals(), b"", b""

    def age(self, moment: float) -> float:
        return max(0.0, self.report.read_at - moment)

    def has_signals(self, *names: str) -> bool:
        return not self.about.error and not any(name in self.about.failed_signals for name in names)

    @property
    def step_age(self) -> float:
        return self.age(self.about.last_step_at or self.report.started_at)

    @property
    def queued_seconds(self) -> float:
        """For how long its GPU can be busy with steps that the host has ended."""
        return self.about.queued_steps * self.about.step_seconds

    @property
    def on_gpu(self) -> bool:
        """Whether it trains on a GPU. The first release's agent says so only by hiding its waits."""
        return self.vitals.on_gpu or self.vitals.hides_waits

    @property
    def is_dead(self) -> bool:
        return self.report.process == "dead"

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return vitals.unpack_samples(self.report.samples, _RECENT, self.vitals.sample_layout)

    @functools.cached_property
    def recent_spans(self) -> list[Span]:
        return vitals.unpack_spans(self.report.spans, _RECENT, self.vitals.span_layout)

    @functools.cached_property
    def spans(self) -> list[Span]:
        return vitals.unpack_spans(self.report.spans, layout=self.vitals.span_layout)


def latest(spans: list[Span], seconds: float) -> list[Span]:
    """The newest spans, as many as it takes to cover that time. A steady job's are longer."""
    covered = itertools.accumulate(span.seconds for span in reversed(spans))
    return spans[-1 - bisect.bisect_left(list(covered), seconds) :]


class Captured:
    """The steps that our own captures slowed. One rank's stall is every rank's."""

    def __init__(self, ranks: Iterable[RankState]) -> None:
        # A rank that died, or whose agent failed, in a window never says where that window ended.
        self.ranges = {
            (first, last)
            for rank in ranks
            for first, last in rank.vitals.captured_steps
            if last != OPEN_ENDED or not (rank.is_dead or rank.about.error)
        }

    def touches(self, first_step: int, steps: int = 1) -> bool:
        return any(first < first_step + steps and first_step <= last for first, last in self.ranges)

    def longest_other_pause(self, rank: RankState) -> float:
        return max((seconds for step, seconds in rank.vitals.pauses if not self.touches(step)), default=0.0)

    def leave_out(self, spans: list[Span]) -> list[Span]:
        """The spans that no capture slowed, and long ones, of which a capture is only a small part."""
        if not self.ranges:
            return spans
        return [span for span in spans if span.steps > 4096 or not self.touches(*span[:2])]
