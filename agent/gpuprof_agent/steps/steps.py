"""Count and time steps. The training thread writes, and any thread may read.

A step has two ends: when its host has launched it, and when its GPU has run it. Only the second gives true
durations. Without a GPU they are the same.
"""

import bisect
import itertools
import statistics
import time
from collections.abc import Callable

from gpuprof_agent.runtime import gc_clock
from gpuprof_protos.errors import GpuprofError
from gpuprof_protos.formats.numbering import BY_JOB, FROM_ATTACH, FROM_START, Milestones
from gpuprof_protos.formats.page import BOUNDARIES, LAST_STEP_NS, STEP_BUCKETS, STEP_OFFSET
from gpuprof_protos.grouping import flat

NEVER = 2**62
_RING_SIZE = 4096
_RING_MASK = _RING_SIZE - 1  # Quicker than a remainder, which matters only in the hook.
# Half of the ring, so that steps cannot overwrite what is being read.
_MOST_READ = _RING_SIZE // 2
_RUN_OF_A_SAMPLE = 4
_SAMPLE_SIZE = 32
_SAMPLE_SECONDS = 5.0


class Steps:
    def __init__(self, counters: memoryview, clock: Callable[[], int] = time.monotonic_ns) -> None:
        self._counters = counters
        self._clock = clock
        self._ends_ns = self._true_ends_ns = [0] * _RING_SIZE
        self._gc_total_ns, self._collected_ns = gc_clock.total_ns, [0] * _RING_SIZE
        self._timed_on_device: int | None = None
        self.count = 0
        """Boundaries seen by this process."""
        self.numbering = FROM_START
        self.fresh_starts = 0
        """How often the meaning of a step has changed, which voids the milestones."""
        self.shifted_by = 0
        """What has been added to the numbers, in all, to match other ranks'."""
        self.milestones: Milestones = {}
        """The latest, without that shift."""
        self.listener: Callable[[], object] | None = None
        """Called at each boundary while a capture needs it. It must not raise."""
        self.due = NEVER
        self.on_due: Callable[[], object] = lambda: None
        """Called at the first boundary whose count is at least `due`."""
        self.catch_up: Callable[[], object] = lambda: None
        """Times the steps that the GPU has finished by now. Only the training thread may call it."""
        self.time_next_step: Callable[[], object] = lambda: None
        """Gives that step a GPU event of its own, so that a window's stall is not spread over others."""

    def boundary(self) -> None:
        count, counters, clock = self.count + 1, self._counters, self._clock
        self._ends_ns[place := count & _RING_MASK] = counters[LAST_STEP_NS] = clock()
        self._collected_ns[place] = self._gc_total_ns[0]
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

    def renumber(self, group: str, collectives: int, number: int) -> None:
        """Shift the numbers so that a recent milestone has this one. Asking twice changes nothing."""
        if self.numbering == BY_JOB:
            raise GpuprofError("the job gives its steps their numbers")
        if (unshifted := dict(self.milestones.get(group, ())).get(collectives)) is None:
            raise GpuprofError("it has forgotten that step")
        shift = number - unshifted - self.shifted_by
        self._counters[STEP_OFFSET] += shift
        self.shifted_by += shift

    def start_afresh(self) -> None:
        """Steps end at another place from now on, which each rank has switched to at its own moment."""
        self.numbering, self.milestones = FROM_ATTACH, {}
        self.fresh_starts += 1

    def number_of(self, count: int) -> int:
        return count + self._counters[STEP_OFFSET]

    def number_at(self, moment: float) -> int:
        """The step that the host was in at that moment of the monotonic clock, if it is a recent one."""
        recent = range(max(1, self.count - _MOST_READ), self.count + 1)
        return self.number_of(recent.start + bisect.bisect(recent, moment, key=self.ended_at))

    def now(self) -> float:
        return self._clock() / 1e9

    def ended_at(self, count: int) -> float:
        """When the host passed that boundary. Valid for the last few thousand."""
        return self._ends_ns[count % _RING_SIZE] / 1e9

    def ends_between(self, after: int, until: int, offset: float) -> list[float]:
        """`ended_at` for a run of boundaries, each with `offset` added."""
        return [end / 1e9 + offset for end in _read_ring(self._ends_ns, after + 1, until)]

    def true_end(self, count: int) -> float:
        """When the step's work was done, on a clock that is good only for differences."""
        return self._true_ends_ns[count % _RING_SIZE] / 1e9

    @property
    def timed(self) -> int:
        """The count of the last boundary that has a true end."""
        return self.count if self._timed_on_device is None else self._timed_on_device

    def start_true_time(self) -> None:
        """Begin timing steps on the device.

        From this boundary on, `add_true_time` gives the true ends. Until it, the host's stand.
        """
        if self._timed_on_device is None:
            self._true_ends_ns, self._timed_on_device = self._ends_ns.copy(), self.count
        else:
            self.add_true_time(self.count, self.host_durations(self.timed, self.count))

    def add_true_time(self, until: int, durations: list[float]) -> None:
        """Add the device's durations of the steps that lead up to the boundary count `until`."""
        ends = self._true_ends_ns
        end = ends[self.timed % _RING_SIZE]
        for count, seconds in enumerate(durations, until - len(durations) + 1):
            end = ends[count % _RING_SIZE] = end + round(seconds * 1e9)
        self._timed_on_device = until

    def durations(self, after: int, until: int) -> list[float]:
        """The seconds of each timed step between two boundary counts, or of their last two thousand."""
        return _intervals(self._true_ends_ns, after, min(until, self.timed))

    def host_durations(self, after: int, until: int) -> list[float]:
        return _intervals(self._ends_ns, after, until)

    def collected_seconds(self, count: int) -> float:
        """The time that garbage collection took in the step that ended at that boundary."""
        return sum(_intervals(self._collected_ns, count - 1, count))

    def recent_durations(self, after: int = 0) -> list[float]:
        """The seconds of the last 32 steps or, if steps are short, of a sample from the last few seconds.

        A shorter look would mostly see the load of the client that is asking.
        """
        count = self.timed
        readable = range(max(after + 1, count - _MOST_READ, 2), count + 1)
        older = bisect.bisect(readable, self.true_end(count) - _SAMPLE_SECONDS, key=self.true_end)
        recent = readable[max(0, min(older, len(readable) - _SAMPLE_SIZE)) :]
        # Single steps at even gaps could all be the slow ones of a periodic task, so it takes short runs.
        gap = _RUN_OF_A_SAMPLE * max(1, len(recent) // _SAMPLE_SIZE)
        sample = flat(recent[first : first + _RUN_OF_A_SAMPLE] for first in range(0, len(recent), gap))
        return [self.true_end(each) - self.true_end(each - 1) for each in sample]

    def typical_seconds(self) -> float:
        recent = self.recent_durations()
        return statistics.median_low(recent) if recent else 0.0


def _intervals(ends_ns: list[int], after: int, until: int) -> list[float]:
    ends = _read_ring(ends_ns, max(after, until - _MOST_READ, 1), until)
    return [(end - start) / 1e9 for start, end in itertools.pairwise(ends)]


def _read_ring(ring: list[int], first: int, last: int) -> list[int]:
    start = first % _RING_SIZE
    stop = start + max(last - first + 1, 0)
    return ring[start:stop] + ring[: max(stop - _RING_SIZE, 0)]


class StepHistogram:
    """Counts steps by their duration. The heartbeat updates it, to keep that off the training thread."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._counted = 0
        self._counted_until = 0.0
        self.bucket_counts = [0] * (len(STEP_BUCKETS) + 1)
        self.seconds_sum = 0.0

    def update(self) -> None:
        count = self._steps.timed
        if count == self._counted:
            return
        if not self._counted:
            self._counted = max(1, count - _MOST_READ)
            self._counted_until = self._steps.true_end(self._counted)
        until = self._steps.true_end(count)
        durations = self._steps.durations(self._counted, count)
        for seconds in durations:
            self.bucket_counts[bisect.bisect_left(STEP_BUCKETS, seconds)] += 1
        elapsed = until - self._counted_until
        if unseen := count - self._counted - len(durations):
            mean = (elapsed - sum(durations)) / unseen
            self.bucket_counts[bisect.bisect_left(STEP_BUCKETS, mean)] += unseen
        self.seconds_sum += elapsed
        self._counted, self._counted_until = count, until
