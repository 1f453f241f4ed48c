"""The histogram, the recovery verdict and the budget, on an injected clock and heap."""

import itertools

import pytest

from gpuprof_agent.backends.kineto import budget
from gpuprof_agent.capture.recovery import RecoveryWatch
from gpuprof_agent.steps.steps import StepHistogram, Steps
from gpuprof_protos.formats.agent_messages import WindowRequest
from gpuprof_protos.formats.page import STEP_BUCKETS


def test_the_histogram_counts_every_step_even_when_the_ring_overflows():
    durations_ms = [0] + [2] * 10 + [2000] + [4] * 10_000
    ends = itertools.accumulate(milliseconds * 10**6 for milliseconds in durations_ms)
    steps = Steps(memoryview(bytearray(40)).cast("q"), lambda: next(ends))
    histogram = StepHistogram(steps)

    for burst in (0, 1, 11, 10_000):
        for _ in range(burst):
            steps.boundary()
        histogram.update()

    counts = {
        bound: count for bound, count in zip(STEP_BUCKETS, histogram.bucket_counts, strict=False) if count
    }
    assert counts == {0.0025: 10, 0.005: 10_000, 2.5: 1}
    assert histogram.seconds_sum == pytest.approx(sum(durations_ms) / 1000)
    assert steps.typical_seconds() == pytest.approx(0.004)


def test_a_run_of_steps_is_read_across_the_end_of_the_ring():
    steps = Steps(
        memoryview(bytearray(40)).cast("q"), (count**2 * 10**9 for count in range(1, 5000)).__next__
    )
    for _ in range(4100):
        steps.boundary()

    assert steps.durations(4090, 4100) == [2 * count - 1 for count in range(4091, 4101)]
    assert steps.ends_between(4090, 4100, 0.5) == [count**2 + 0.5 for count in range(4091, 4101)]
    assert steps.durations(4100, 4100) == steps.ends_between(4100, 4100, 0) == []


@pytest.mark.parametrize(
    ("durations_ms", "typical_ms"),
    [([2] * 3000 + [5] * 100, 2), ([100] * 500 + [200] * 30, 200), ([9000, 9000, 1, 9000], 9000), ([7], 0)],
)
def test_the_typical_step_ignores_a_moments_load_but_follows_a_lasting_change(durations_ms, typical_ms):
    ends = itertools.accumulate(milliseconds * 10**6 for milliseconds in durations_ms)
    steps = Steps(memoryview(bytearray(40)).cast("q"), lambda: next(ends))

    for _ in durations_ms:
        steps.boundary()

    assert steps.typical_seconds() == pytest.approx(typical_ms / 1000)


def test_steps_count_once_the_device_has_timed_them_and_by_the_host_where_it_has_not():
    ends = itertools.count(0, 10**6)
    steps = Steps(memoryview(bytearray(40)).cast("q"), lambda: next(ends))

    for _ in range(2):
        steps.boundary()
    steps.start_true_time()
    for _ in range(4):
        steps.boundary()
    steps.add_true_time(4, [0.04, 0.05])
    assert steps.durations(0, 6) == [0.001, 0.04, 0.05]

    steps.start_true_time()
    assert steps.durations(0, 6) == [0.001, 0.04, 0.05, 0.001, 0.001]


@pytest.mark.parametrize(
    ("before", "after", "recovered", "seconds"),
    [
        ([0.1] * 9, [5.0] + [0.1] * 99, True, 0.1),  # The first step waited for another rank's stall.
        ([0.1] * 9, [0.12] * 99, False, 0.12),
        ([0.1] * 9, [0.1] + [0.2] * 4 + [0.1] * 99, True, None),
        ([0.05, 0.15] * 5, [0.15] * 99, True, 0.15),
        ([10.0] * 3, [10.0], True, 10),
        ([10.0] * 3, [25.0, 10.0], True, 10),
        ([10.0] * 3, [12.0] * 4, False, 12),
        ([], [0.1] * 99, None, 0.1),
    ],
)
def test_recovery(before, after, recovered, seconds):
    ends_ns = (round(end * 1e9) for end in itertools.accumulate([1, after[0] + 7, *after[1:]]))
    steps = Steps(memoryview(bytearray(40)).cast("q"), ends_ns.__next__)
    steps.boundary()
    watch = RecoveryWatch("id", before, steps, stall_seconds=7)

    verdict = None
    while not verdict:
        steps.boundary()
        verdict = watch.observe()

    assert verdict.recovered is recovered
    assert seconds is None or verdict.step_seconds == pytest.approx(seconds)


def steps_allowed(monkeypatch, heap_after_step):
    monkeypatch.setattr(budget.time, "monotonic", lambda: step)
    monkeypatch.setattr(budget, "scheduling_seconds", lambda _: (0, 0))
    step = 0
    limit = budget.Budget(
        WindowRequest(max_stall_seconds=1e6, max_memory_bytes=700 << 20), lambda: heap_after_step(step) << 20
    )
    for step in range(1, 1000):
        if limit.after_step():
            assert not limit.limit_passed(), "the job's own memory must not cost the trace"
            return step
    return None


def test_the_budget_is_not_misled_by_the_jobs_own_memory(monkeypatch):
    """700 MiB pay for 100 MiB of events, a tenth of which is kept in reserve."""
    assert steps_allowed(monkeypatch, lambda step: step) == 90
    assert steps_allowed(monkeypatch, lambda step: step + 500 * (step == 20)) == 90
    assert steps_allowed(monkeypatch, lambda step: step - 500 * (step > 20)) == 90
    assert steps_allowed(monkeypatch, lambda step: step + 500 * (step >= 20)) == 21
    assert steps_allowed(monkeypatch, lambda step: 0) is None
