"""Choose the steps to split into phases: one or two a second, and the same ones on every rank."""

import math
from collections import deque
from collections.abc import Callable
from threading import get_ident, get_native_id

from gpuprof_agent import failure, torch_private
from gpuprof_agent.phases import probes
from gpuprof_agent.phases.timeline import Timeline
from gpuprof_agent.steps import NEVER, Steps
from gpuprof_protos.vitals import MOST_SAMPLES, OTHER

# Samples are from one to two times this far apart.
_SPACING_SECONDS = 0.55
_HIGHEST_LEVEL = 24


class Sampler:
    def __init__(self, steps: Steps, is_capturing: Callable[[], bool]) -> None:
        self._steps = steps
        self._is_capturing = is_capturing
        self._level: int | None = None
        self._on_device: deque[Timeline] = deque(maxlen=4)
        self.finished: deque[Timeline] = deque(maxlen=MOST_SAMPLES)
        self.thread: int | None = None
        """The training thread, once a step has ended."""
        self.native_thread = 0
        """The kernel's id for it. After a fork, `threading` may still give the parent's."""
        self._next_step = 0
        steps.on_due, steps.due = self._on_due, 1

    def follow_step_time(self, typical_seconds: float) -> None:
        """From the heartbeat. If steps have become longer, the planned sample may be too far off."""
        level = level_for(typical_seconds)
        if self._level is not None and level < self._level and probes.timeline is None:
            self._steps.due = 0
        self._level = level

    @torch_private.hidden_from_dynamo
    @failure.guarded
    def _on_due(self) -> None:
        steps = self._steps
        count, number = steps.count, steps.number
        steps.due = NEVER
        if ended := probes.end():
            ended.enter(OTHER)
            ended.step = number
            if not ended.spoiled and ended.began_at_boundary == count - 1:
                self._on_device.append(ended)
        while self._on_device and self._on_device[0].settle():
            self.finished.append(self._on_device.popleft())
        if self.thread != get_ident():
            self.thread, self.native_thread = get_ident(), get_native_id()
        if failure.off_reason or not probes.installed:
            return
        if ended or self._next_step != number + 1:
            level = self._level
            if level is None:
                level = level_for(steps.ended_at(count) - steps.ended_at(count - 1)) if count > 1 else 0
            self._next_step = next_sampled_step(number, level)
        steps.due = count + max(1, self._next_step - number - 1)
        # A profiled step is not a fair sample, and our wrappers have no place in its trace.
        if self._next_step == number + 1 and not (
            self._is_capturing() or torch_private.any_profiler_is_recording()
        ):
            probes.begin(Timeline(count))


def level_for(step_seconds: float) -> int:
    return min(max(math.ceil(math.log2(_SPACING_SECONDS / max(step_seconds, 1e-9))), 0), _HIGHEST_LEVEL)


def next_sampled_step(after: int, level: int) -> int:
    """One step in each block of 2**level.

    Its place varies, so that nothing periodic is always hit or always missed. It is also the choice of
    one half of the block, so ranks at different levels still have samples in common.
    """
    block = (after + 1) >> level
    while True:
        step = block
        for depth in range(level, 0, -1):
            mixed = (step * 64 + depth) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
            step = 2 * step + (((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 63) & 1)
        if step > after:
            return step
        block += 1
