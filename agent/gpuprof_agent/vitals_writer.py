"""Turn the training thread's raw marks into the page's vitals, on the heartbeat."""

import ctypes
import statistics
import threading
import time
from collections import deque
from dataclasses import replace

from gpuprof_agent import collectives, gpu
from gpuprof_agent.cpu_delay import scheduling_seconds
from gpuprof_agent.history import History
from gpuprof_agent.nccl_link import NcclTotals
from gpuprof_agent.page_writer import PageWriter
from gpuprof_agent.phases import gc_clock, probes
from gpuprof_agent.phases.sample_log import SampleLog
from gpuprof_agent.phases.sampler import Sampler
from gpuprof_agent.phases.totals import PhaseTotals
from gpuprof_agent.stall_watch import StallWatch
from gpuprof_agent.steps import Steps
from gpuprof_protos import page
from gpuprof_protos.vitals import GC, PHASES, Sample, Span, Stall, Vitals

_STALL_SECONDS = 2.0
_WARM_UP_STEPS = 10
_MOST_PAUSES = 8
# A window prepares two steps early, and its stall falls into the step after it.
_CAPTURE_MARGIN_STEPS = 2


class VitalsWriter:
    def __init__(self, steps: Steps, writer: PageWriter) -> None:
        self._steps = steps
        self._page = writer
        self._capturing = False
        self._captured: deque[tuple[int, int]] = deque(maxlen=8)
        self._sampler = Sampler(steps, lambda: self._capturing)
        self._samples = SampleLog()
        self._phase_totals = PhaseTotals()
        self._history = History()
        self._started_at = time.monotonic()
        self._spanned = 0
        self._spanned_until = 0.0
        self._pauses: list[tuple[int, float]] = []
        self._nccl = NcclTotals()
        self._totals: tuple[float, ...] = ()
        self._watch: StallWatch | None = None
        self._vitals = Vitals()
        self.groups: list[page.GroupProgress] = []

    @property
    def training_thread(self) -> int:
        return self._sampler.thread or threading.main_thread().ident or 0

    @property
    def phase_seconds(self) -> list[float]:
        exact = {GC: gc_clock.total_ns[0] / 1e9}
        return (
            [exact.get(*each) for each in enumerate(self._phase_totals.seconds)] if probes.installed else []
        )

    def note_window(self, status: page.WindowStatus) -> None:
        capturing, number = status.phase in ("recording", "saving"), self._steps.number
        if capturing and not self._capturing:
            self._captured.append((number - _CAPTURE_MARGIN_STEPS, page.OPEN_ENDED))
        elif self._capturing and not capturing:
            self._captured[-1] = (self._captured[-1][0], number + _CAPTURE_MARGIN_STEPS)
        self._capturing = capturing

    def update(self, typical_seconds: float) -> None:
        self.groups = collectives.progress()
        samples = self._take_samples()
        if self._steps.count != self._spanned:
            if self._watch and probes.timeline is None:
                probes.take_out()
            self._watch = None
            self._add_span(samples, typical_seconds)
        stall = self._look_for_stall(typical_seconds)
        self._vitals = Vitals(
            phases_on=probes.installed,
            work=probes.parameters and f"{probes.parameters}/{probes.replicas}",
            hides_waits=not probes.replicas and bool(gpu.devices_with_context()),
            pauses=self._pauses,
            captured_steps=list(self._captured),
            groups=(self._watch and self._watch.positions) or collectives.memberships(),
            stall=stall,
        )
        self._page.write_vitals(self._vitals, self._samples.pack(), self._history.pack())

    def abandon_in_child(self) -> None:
        """Destroying a CUDA event in a forked child aborts it, so whatever may hold one is never freed."""
        if sampled := probes.end():
            sampled.spoiled = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((sampled, self._sampler)))

    def note_end(self) -> None:
        self._page.write_vitals(replace(self._vitals, ended=True, stall=None), b"", b"")

    def _take_samples(self) -> list[Sample]:
        samples = []
        while self._sampler.finished:
            timeline = self._sampler.finished.popleft()
            phases = timeline.seconds_by_phase()
            if timeline.spoiled or not sum(phases):
                continue
            samples.append(Sample(timeline.step, _wall(timeline.ended_at_ns / 1e9), phases))
            self._samples.add(samples[-1])
        return samples

    def _add_span(self, samples: list[Sample], typical_seconds: float) -> None:
        steps = self._steps
        count, (_, delay) = steps.count, scheduling_seconds(self._sampler.native_thread)
        totals = (gc_clock.total_ns[0] / 1e9, delay, *self._nccl.read())
        durations, ended_at = steps.durations(self._spanned, count), steps.ended_at(count)
        if typical_seconds:
            self._sampler.follow_step_time(durations, typical_seconds)
        if self._spanned and durations:
            grown = (max(0.0, new - old) for old, new in zip(self._totals, totals, strict=True))
            gc_seconds, cpu_delay, nccl_bytes, nccl_seconds = grown
            length = count - self._spanned
            means = map(statistics.fmean, zip(*(sample.phases for sample in samples), strict=True))
            span = Span(
                first_step=steps.number - length + 1,
                steps=length,
                sampled_steps=len(samples),
                ended_at=_wall(ended_at),
                seconds=ended_at - self._spanned_until,
                typical_seconds=max(statistics.median_low(durations), 1e-9),
                gc_seconds=gc_seconds,
                cpu_delay_seconds=cpu_delay,
                nccl_bytes=nccl_bytes,
                nccl_seconds=nccl_seconds,
                phases=tuple(means) or (0.0,) * len(PHASES),
            )
            self._history.add(span)
            self._phase_totals.add(span, durations, samples, typical_seconds)
            if self._spanned > _WARM_UP_STEPS and (longest := max(durations)) > _STALL_SECONDS:
                pause = (steps.number - len(durations) + 1 + durations.index(longest), longest)
                self._pauses = sorted([*self._pauses, pause], key=lambda each: -each[1])[:_MOST_PAUSES]
        self._spanned, self._spanned_until, self._totals = count, ended_at, totals

    def _look_for_stall(self, typical_seconds: float) -> Stall | None:
        steps = self._steps
        since = steps.ended_at(steps.count) if steps.count else self._started_at
        if time.monotonic() - since < max(_STALL_SECONDS, 2 * typical_seconds):
            return None
        self._watch = self._watch or StallWatch(_wall(since))
        return self._watch.look(self.training_thread, self.groups)


def _wall(monotonic_seconds: float) -> float:
    return monotonic_seconds + time.time() - time.monotonic()
