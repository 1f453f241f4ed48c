"""Where in the job's own code the training thread is, from a few samples of its stack each second."""

import sys
import time
from collections import deque

from gpuprof_agent.runtime import gc_clock, gpu
from gpuprof_agent.runtime.blocked_call import is_in_device_sync, is_in_gc_collect, is_in_native_wait
from gpuprof_agent.runtime.cpu_delay import is_runnable
from gpuprof_agent.runtime.foreign_frames import are_safe_while_running
from gpuprof_agent.telemetry import latest_notes, stacks
from gpuprof_agent.telemetry.attention import CLOSE_SAMPLE_SECONDS
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.signal import Signal, Training
from gpuprof_agent.telemetry.stack_samples import look_at
from gpuprof_agent.telemetry.step_samples import Sample, StepSamples, busiest
from gpuprof_protos.formats.ledger import SLOW_FACTOR, SYNC, SYNC_IN_MODEL, Pause
from gpuprof_protos.formats.page import Draft
from gpuprof_protos.formats.vitals import FORWARD, GC, OPTIMIZER, OTHER, WAIT

# A function that takes a tenth of the time is then seen ten times.
_MOST_SAMPLES = 100
# After a change of pace, older samples speak of another job. Noticing the change takes about this many,
# or this many steps if those are long.
_CHANGE_OF_PACE, _SAMPLES_KEPT, _STEPS_KEPT = 0.15, 15, 16
_MOST_LINES = 12


class Functions(Signal):
    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._is_capturing = training.is_capturing
        self._sampled_pace = 0.0
        self._collected_ns = gc_clock.total_ns[0]
        self._sampled_at = time.monotonic()
        self._recent: deque[tuple[int, Sample]] = deque(maxlen=_MOST_SAMPLES)
        self._by_step = StepSamples()

    def sample(self, late_seconds: float) -> None:
        steps, now = self._steps, time.monotonic()
        # A call that holds the GIL delays the sample, which then stands for all of that time.
        seconds, self._sampled_at = now - self._sampled_at, now
        total_ns, earlier_ns = gc_clock.total_ns[0], gc_clock.total_ns[1]
        collection_ns, self._collected_ns = total_ns - max(earlier_ns, self._collected_ns), total_ns
        if not steps.count or not probes.installed or not are_safe_while_running():
            return
        step, running = steps.number + 1, now - steps.ended_at(steps.count)
        frames = stacks.frames_of(self._chores.thread)
        is_slow = running > SLOW_FACTOR * self._by_step.usual_seconds > 0
        seen = look_at(frames, whole=is_slow)
        phase, location = seen.phase, seen.location
        latest_notes.glimpses.append((now, step, seen.location or "".join(stacks.describe(frames[:1]))))
        if is_in_gc_collect(frames):
            phase = GC
        elif sys.getswitchinterval() < late_seconds < 2 * collection_ns / 1e9:
            phase, location = GC, ""  # Any line can set off the collector.
        elif (
            gpu.training_device is not None
            and phase in (FORWARD, OPTIMIZER, OTHER)
            and is_in_device_sync(frames)
        ):
            phase = SYNC if phase == OTHER else SYNC_IN_MODEL
        elif phase == OTHER and probes.in_group and is_in_native_wait(frames):
            phase = WAIT
        # Outside the model, only Python that holds the GIL or a call that blocks is the job's own time.
        elif phase == OTHER and (
            seen.in_torch
            or (late_seconds < sys.getswitchinterval() and is_runnable(self._chores.native_thread))
        ):
            phase = FORWARD
        if is_slow:
            while self._recent and self._recent[-1][0] == step:
                self._recent.pop()
        elif not self._is_capturing():
            # A sparse sample weighs no more than a close one, or a few old ones would hide a change.
            gap = min(self._attention.sample_seconds, 1.0)
            weight = CLOSE_SAMPLE_SECONDS * (1 + late_seconds / gap)
            self._recent.append((step, Sample(location, phase, weight)))
        sample = Sample(location, phase, seconds)
        self._by_step.add(step, sample, running, late_seconds, evaluates=seen.evaluates)

    def fill(self, draft: Draft) -> None:
        self._by_step.usual_seconds = draft.typical_seconds
        if abs(draft.typical_seconds - self._sampled_pace) > _CHANGE_OF_PACE * self._sampled_pace:
            self._sampled_pace = draft.typical_seconds
            while (
                len(self._recent) > _SAMPLES_KEPT and self._recent[0][0] <= self._steps.number - _STEPS_KEPT
            ):
                self._recent.popleft()
        recent = [sample for _, sample in self._recent]
        draft.notes.sampled_seconds, draft.notes.samples = sum(each.seconds for each in recent), len(recent)
        draft.add_sightings(0, busiest(recent, _MOST_LINES))
        draft.lines_of = self._by_step.lines_of
        draft.pauses |= dict.fromkeys(self._by_step.evaluations(), Pause.EVALUATION)
