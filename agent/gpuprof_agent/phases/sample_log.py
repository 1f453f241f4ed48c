"""The samples that the page keeps, and the estimate of each phase's total that follows from them."""

import statistics
from collections import deque

from gpuprof_agent.phases.schedule import STEADY_LEVEL, next_sampled_step
from gpuprof_protos.vitals import MOST_SAMPLES, PHASES, Sample

_SAMPLES_AVERAGED = 8


class SampleLog:
    def __init__(self) -> None:
        self._newest: deque[tuple[int, bytes]] = deque()
        self._older: deque[bytes] = deque(maxlen=MOST_SAMPLES // 2)
        self._usual: deque[list[float]] = deque(maxlen=_SAMPLES_AVERAGED)
        self._steps_counted = 0
        self.totals = [0.0] * len(PHASES)

    def add(self, sample: Sample, typical_seconds: float) -> None:
        self._newest.append((sample.step, sample.pack()))
        if len(self._newest) > MOST_SAMPLES // 2:
            step, packed = self._newest.popleft()
            # However densely this rank samples, it keeps enough in common with one that does not.
            if next_sampled_step(step - 1, STEADY_LEVEL) == step:
                self._older.append(packed)
        # A pause counts once, and is not taken to have happened on other steps too.
        scale = min(1.0, 2 * typical_seconds / sum(sample.phases))
        self._usual.append([scale * seconds for seconds in sample.phases])
        self._count(1, list(sample.phases))

    def estimate_until(self, steps: int) -> None:
        """Steps between samples are taken to be like the last few, so that totals grow evenly."""
        if self._usual and steps > self._steps_counted:
            means = list(map(statistics.fmean, zip(*self._usual, strict=True)))
            self._count(steps - self._steps_counted, means)

    def pack(self) -> bytes:
        return b"".join([*self._older, *(packed for _, packed in self._newest)])

    def _count(self, steps: int, phases: list[float]) -> None:
        self._steps_counted += steps
        self.totals = [total + steps * seconds for total, seconds in zip(self.totals, phases, strict=True)]
