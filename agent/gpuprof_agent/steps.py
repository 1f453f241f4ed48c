"""Counting and timing steps. `boundary` runs on the training thread; the rest may run on any."""

import bisect
import itertools
import statistics
import time
from collections.abc import Callable

from gpuprof_protos.page import BOUNDARIES, LAST_STEP_NS, STEP_BUCKETS, STEP_OFFSET

NEVER = 2**62
_RING_SIZE = 4096
# Half of the ring, so that steps cannot overwrite what is being read.
_MOST_READ = _RING_SIZE // 2
_SAMPLE_SIZE = 32
_SAMPLE_SECONDS = 5.0


class Steps:
    def __init__(self, counters: memoryview, clock: Callable[[], int] = time.monotonic_ns) -> None:
        self._counters = counters
        self._clock = clock
        self._ends_ns = [0] * _RING_SIZE
        self.count = 0
        """Boundaries seen by this process."""
        self.listener: Callable[[], object] | None = None
        """Called at each boundary while a capture needs it. It must not raise."""
        self.due = NEVER
        self.on_due: Callable[[], object] = lambda: None
        """Called at the first boundary whose count is at least `due`."""

    def boundary(self) -> None:
        count, counters, clock = self.count + 1, self._counters, self._clock
        self._ends_ns[count % _RING_SIZE] = counters[LAST_STEP_NS] = clock()
        self.count = counters[BOUNDARIES] = count
        if count >= self.due:
            self.on_due()
        listener = self.listener
        if listener is not None:
            listener()

    @property
    def number(self) -> int:
        """The last completed step, in the job's own numbering."""
        return self.count + self._counters[STEP_OFFSET]

    @number.setter
    def number(self, number: int) -> None:
        self._counters[STEP_OFFSET] = number - self.count

    def now(self) -> float:
        return self._clock() / 1e9

    def ended_at(self, count: int) -> float:
        """Valid for the last few thousand boundaries."""
        return self._ends_ns[count % _RING_SIZE] / 1e9

    def durations(self, after: int, until: int) -> list[float]:
        """In seconds, of the steps between two boundary counts, or of the last two thousand of them."""
        first = max(after, until - _MOST_READ, 1)
        ends = [self._ends_ns[count % _RING_SIZE] for count in range(first, until + 1)]
        return [(end - start) / 1e9 for start, end in itertools.pairwise(ends)]

    def recent_durations(self, after: int = 0) -> list[float]:
        """Of the last 32 steps or, if steps are short, of a sample from the last few seconds.

        A shorter look would mostly see the load of the client that is asking.
        """
        count = self.count
        readable = range(max(after + 1, count - _MOST_READ, 2), count + 1)
        older = bisect.bisect(readable, self.ended_at(count) - _SAMPLE_SECONDS, key=self.ended_at)
        recent = readable[max(0, min(older, len(readable) - _SAMPLE_SIZE)) :]
        sample = recent[:: max(1, len(recent) // _SAMPLE_SIZE)]
        return [self.ended_at(each) - self.ended_at(each - 1) for each in sample]

    def typical_seconds(self) -> float:
        recent = self.recent_durations()
        return statistics.median_low(recent) if recent else 0.0


class StepHistogram:
    """Built by the heartbeat, to keep it off the training thread."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._counted = 0
        self._counted_until = 0.0
        self.bucket_counts = [0] * (len(STEP_BUCKETS) + 1)
        self.seconds_sum = 0.0

    def update(self) -> None:
        count = self._steps.count
        if count == self._counted:
            return
        if not self._counted:
            self._counted = max(1, count - _MOST_READ)
            self._counted_until = self._steps.ended_at(self._counted)
        until = self._steps.ended_at(count)
        durations = self._steps.durations(self._counted, count)
        for seconds in durations:
            self.bucket_counts[bisect.bisect_left(STEP_BUCKETS, seconds)] += 1
        elapsed = until - self._counted_until
        if unseen := count - self._counted - len(durations):
            mean = (elapsed - sum(durations)) / unseen
            self.bucket_counts[bisect.bisect_left(STEP_BUCKETS, mean)] += unseen
        self.seconds_sum += elapsed
        self._counted, self._counted_until = count, until
