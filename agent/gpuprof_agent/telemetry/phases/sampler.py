"""Begin and end measured steps, at the boundaries that the schedule chooses."""

from collections import deque
from collections.abc import Callable

from gpuprof_agent.runtime import torch_private
from gpuprof_agent.steps import graphs
from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import NEVER, Steps
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.phases.schedule import affordable_level, next_sampled_step
from gpuprof_agent.telemetry.phases.timeline import Timeline
from gpuprof_protos.formats.vitals import MOST_SAMPLES, OTHER

_STEPS_FOR_DEVICE_TO_CATCH_UP = 2
# Enough to hold a few slow steps, whose time pays for measuring the quick ones between them.
_STEPS_IN_MEAN = 128
# If steps this many times shorter could all be measured too, there is time for more stack samples.
_SPARE_FACTOR = 2


class Sampler:
    def __init__(self, steps: Steps, chores: Chores, is_capturing: Callable[[], bool]) -> None:
        self._steps = steps
        self._is_capturing = is_capturing
        self._level: int | None = None
        self._open: Timeline | None = None
        self._on_device: deque[Timeline] = deque()
        self._latest: Timeline | None = None
        self.finished: deque[Timeline] = deque(maxlen=MOST_SAMPLES)
        self._next_step = self._planned_level = 0
        self.has_time_to_spare = False
        self._chore = chores.add("phases", self._at_boundary)

    def follow_step_time(self, *, steady: bool = False) -> None:
        """Choose how many steps to measure, and bring the next one forward if it is now too far off."""
        steps = self._steps
        last = steps.timed
        if (count := min(last - 1, _STEPS_IN_MEAN)) > 0:
            mean = (steps.true_end(last) - steps.true_end(last - count)) / count
            marks = len(latest.marks) if (latest := self._latest) else 0
            events = marks if latest and latest.stream is not None else 0
            self._level = affordable_level(mean, marks, events, steady=steady)
            self.has_time_to_spare = affordable_level(mean / _SPARE_FACTOR, marks, events, steady=True) == 0
            if self._level < self._planned_level and probes.timeline is None:
                self._chore.hurry()

    def abandon(self) -> None:
        if self._open and self._open is probes.timeline:
            probes.abandon()

    def _at_boundary(self) -> int:
        steps = self._steps
        count, number = steps.count, steps.number
        ended, self._open = self._open, None
        if ended:
            if probes.timeline is ended:  # A light window can have taken the probes over.
                probes.timeline = None
            self._queue(ended, count, number)
        while self._on_device and self._on_device[0].settle():
            self.finished.append(self._on_device.popleft())
        if not probes.installed:
            return NEVER
        if ended or self._next_step != number + 1:
            level = self._level
            if level is None:
                level = (
                    affordable_level(steps.ended_at(count) - steps.ended_at(count - 1)) if count > 1 else 0
                )
            self._planned_level = level
            self._next_step = next_sampled_step(number, level) if level else number + 1
        if self._next_step == number + 1 and self._may_sample():
            self._open = Timeline(count)
            probes.begin(self._open)
        elif ended and probes.timeline is None:
            probes.take_out()
        wait = self._next_step - number - 1 or 1
        return min(wait, _STEPS_FOR_DEVICE_TO_CATCH_UP) if self._on_device else wait

    def _queue(self, ended: Timeline, count: int, number: int) -> None:
        ended.enter(OTHER)
        ended.step = number
        ended.spoiled |= graphs.replays_end_steps
        if not ended.spoiled and ended.began_at_boundary == count - 1:
            self._latest = ended
            self._on_device.append(ended)
        else:  # Its counts still tell an evaluation.
            ended.spoiled = True
            ended.release()
            self.finished.append(ended)

    def _may_sample(self) -> bool:
        """Whether the next step can be measured.

        A profiled step is not a fair sample, and our wrappers have no place in its trace.
        """
        return len(self._on_device) < MOST_SAMPLES // 2 and not (
            probes.timeline or self._is_capturing() or torch_private.any_profiler_is_recording()
        )
