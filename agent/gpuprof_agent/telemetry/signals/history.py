"""The job's pace since it began, and the total time of each phase."""

import statistics
from collections import deque

from gpuprof_agent.runtime import gc_clock, gpu
from gpuprof_agent.runtime.cpu_delay import scheduling_seconds
from gpuprof_agent.runtime.nccl_link import NcclTotals
from gpuprof_agent.telemetry.phases.gc_cost import GcCost
from gpuprof_agent.telemetry.phases.totals import PhaseTotals
from gpuprof_agent.telemetry.signal import Signal, Training, wall_time
from gpuprof_agent.telemetry.span_log import SpanLog
from gpuprof_protos.formats.page import Draft
from gpuprof_protos.formats.vitals import PHASES, SPAN_RECORDS, Sample, Span


class History(Signal):
    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._log = SpanLog()
        self._phase_totals = PhaseTotals()
        self._gc_cost = GcCost()
        self._gc_per_step: deque[float] = deque(maxlen=8)
        self._nccl = NcclTotals()
        self._spanned, self._spanned_until = 0, 0.0
        self._totals: tuple[float, ...] = ()

    def fill(self, draft: Draft) -> None:
        if draft.vitals.steps_are_graphs:
            self._phase_totals.forget_samples()
        if self._steps.timed != self._spanned:
            self._add_span(draft.new_samples, draft.typical_seconds)
        draft.spans, draft.vitals.span_layout = self._log.pack(), SPAN_RECORDS.layout
        draft.vitals.gc_seconds = statistics.median(self._gc_per_step or [0.0])
        if draft.vitals.phases_on:
            draft.stats.phase_seconds = list(self._phase_totals.seconds)

    def _add_span(self, samples: list[Sample], typical_seconds: float) -> None:
        steps = self._steps
        count, (_, delay) = steps.timed, scheduling_seconds(self._chores.native_thread)
        totals = (gc_clock.total_ns[0] / 1e9, delay, *self._nccl.read())
        durations, ended_at = steps.durations(self._spanned, count), steps.true_end(count)
        if self._spanned and durations:
            grown = (max(0.0, new - old) for old, new in zip(self._totals, totals, strict=True))
            gc_seconds, cpu_delay, nccl_bytes, nccl_seconds = grown
            length, seconds = count - self._spanned, ended_at - self._spanned_until
            self._gc_per_step.append(gc_seconds / length)
            if gpu.training_device is not None:
                gc_seconds = self._gc_cost.of_span(gc_seconds, seconds - length * typical_seconds)
            means = [
                sum(each) / len(each) for each in zip(*[sample.phases for sample in samples], strict=True)
            ]
            span = Span(
                first_step=steps.number_of(self._spanned + 1),
                steps=length,
                sampled_steps=len(samples),
                ended_at=wall_time(steps.ended_at(count)),
                seconds=seconds,
                typical_seconds=max(statistics.median_low(durations), 1e-9),
                gc_seconds=gc_seconds,
                cpu_delay_seconds=cpu_delay,
                nccl_bytes=nccl_bytes,
                nccl_seconds=nccl_seconds,
                phases=tuple(means) or (0.0,) * len(PHASES),
            )
            self._log.add(span)
            self._phase_totals.add(span, durations, samples, typical_seconds)
        self._spanned, self._spanned_until, self._totals = count, ended_at, totals
