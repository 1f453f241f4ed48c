"""Measured steps, each split into input, forward, backward and so on."""

import statistics
from collections import deque

from gpuprof_agent.runtime import gpu
from gpuprof_agent.telemetry.phases import model, probes
from gpuprof_agent.telemetry.phases.sampler import Sampler
from gpuprof_agent.telemetry.phases.timeline import Timeline, Waits
from gpuprof_agent.telemetry.signal import Signal, Training, wall_time
from gpuprof_protos.formats.ledger import Entry, Pause
from gpuprof_protos.formats.page import Draft
from gpuprof_protos.formats.vitals import MOST_SAMPLES, SAMPLE_RECORDS, Sample

# A new epoch or a skipped step takes one or two more batches than usual.
_BATCHES_OF_AN_EVALUATION = 3


class Phases(Signal):
    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._sampler = Sampler(self._steps, self._chores, training.is_capturing)
        self._log: deque[bytes] = deque(maxlen=MOST_SAMPLES)
        self._untrained_batches: deque[int] = deque([0], maxlen=9)
        self._waits: set[Waits] = set()
        self._host_paced: deque[float] = deque([0.0], maxlen=9)
        self._upstream: int | None = None
        self._receives_all_first = self._is_routed = False

    def fill(self, draft: Draft) -> None:
        while self._sampler.finished:
            self._add(self._sampler.finished.popleft(), draft)
        self._sampler.follow_step_time(steady=not self._attention.measures_closely)
        self._attention.has_time_to_spare = self._sampler.has_time_to_spare
        draft.samples, draft.notes.upstream, vitals = b"".join(self._log), self._upstream, draft.vitals
        vitals.phases_on, vitals.sample_layout = probes.installed, SAMPLE_RECORDS.layout
        vitals.work = f"{model.parameters}/{model.replicas}" if probes.installed and model.parameters else ""
        draft.notes.receives_all_first, draft.notes.is_routed = self._receives_all_first, self._is_routed
        draft.notes.host_paced_seconds = statistics.median_low(self._host_paced)
        vitals.hides_waits = self._hides_waits()

    def stop(self) -> None:
        self._sampler.abandon()

    def _add(self, timeline: Timeline, draft: Draft) -> None:
        untrained, usual = timeline.batches - timeline.passes, self._untrained_batches
        if (beyond := untrained - _BATCHES_OF_AN_EVALUATION) >= min(
            usual
        ) and beyond >= statistics.median_low(usual):
            draft.pauses[timeline.step] = Pause.EVALUATION
        usual.append(untrained)
        if timeline.spoiled or not any(phases := timeline.seconds_by_phase(draft.typical_seconds)):
            return
        self._waits |= timeline.waits
        self._upstream = timeline.upstream
        self._receives_all_first = self._upstream is not None and not timeline.receives_after_backward
        if timeline.stream is not None:
            self._host_paced.append(timeline.host_paced_seconds())
        draft.new_samples.append(Sample(timeline.step, wall_time(timeline.ended_at), phases))
        self._log.append(SAMPLE_RECORDS.pack(draft.new_samples[-1]))
        self._is_routed |= timeline.routed > 0
        work = (timeline.model_inputs or timeline.loaded) + timeline.routed
        draft.measured.append(Entry(timeline.step, work, timeline.passes, 0, 0, phases))

    def _hides_waits(self) -> bool:
        """Whether the rank waits for others in some way that the probes have not seen."""
        if model.is_tensor_parallel and Waits.FUNCTIONAL not in self._waits:  # As in a compiled graph.
            return True
        if gpu.training_device is None or model.replicas or Waits.SHARDED in self._waits:
            return False
        return not self._waits or Waits.ON_SIDE_STREAM in self._waits
