"""The script's own profiler wins, and nothing may point into a profiler that has stopped."""

import sys

import pytest

from gpuprof_client import BusyError, CaptureOptions
from tests.support import traces
from tests.support.reference import assert_unharmed

# Large blocks are then unmapped as they are freed, so a stale pointer crashes instead of lurking.
UNFORGIVING_HEAP = {"MALLOC_MMAP_THRESHOLD_": "16384"}


def assert_both_profilers_work(machine, client, job):
    assert job.wait_for_output(r"own trace has (\d+) ranges")[1] == "2"
    machine.wait_for_more_steps(5)
    traces.assert_holds_exactly(client.capture(steps=3).ranks[0], 3)
    assert_unharmed(machine, job)


@pytest.mark.parametrize("phase", ["before", "warm_up"])
def test_a_rank_is_busy_while_the_script_profiles(machine, client, phase):
    job = machine.train("own_profiler.py", phase)

    with pytest.raises(BusyError, match="script's own profiler"):
        client.capture(steps=3)

    assert client.captures() == []
    machine.tell("go on")
    assert_both_profilers_work(machine, client, job)


@pytest.mark.parametrize("relation", ["during", "around", "warm_up_before_agent"])
def test_our_window_yields_to_the_script(machine, client, relation):
    launch = machine.python if relation == "warm_up_before_agent" else machine.launch
    job = launch("own_profiler.py", relation)
    machine.wait_for_ranks()

    (result,) = client.capture(steps=50).ranks

    assert (result.state, result.steps_recorded) == ("truncated", 3)
    assert "script started its own profiler" in result.error
    assert len(traces.slices(traces.load(result.trace), "ProfilerStep#")) == 3
    assert_both_profilers_work(machine, client, job)


def test_our_window_yields_to_a_profiler_on_another_thread(machine, client):
    job = machine.train("own_profiler.py", "other_thread")

    (result,) = client.capture(steps=50).ranks

    assert result.state == "failed"
    assert "script started its own profiler" in result.error
    assert_both_profilers_work(machine, client, job)


@pytest.mark.parametrize("arguments", [[], ["own-profiler-first"]])
@pytest.mark.slow
def test_back_to_back_windows_with_a_range_that_spans_them(machine, client, arguments):
    job = machine.train("long_ranges.py", *arguments, **UNFORGIVING_HEAP)

    for _ in range(4):
        trace = traces.assert_holds_exactly(client.capture(steps=3).ranks[0], 3)
        assert len(traces.slices(trace, "epoch")) == 1

    assert_unharmed(machine, job)


@pytest.mark.parametrize("operation", ["all_reduce", "functional", "irecv"])
@pytest.mark.slow
def test_a_gloo_operation_in_flight_delays_the_stop(machine, client, operation):
    machine.train("async_collective.py", operation, ranks=2, **UNFORGIVING_HEAP)

    for _ in range(2):
        trace = traces.assert_holds_exactly(client.capture(ranks=[0], steps=2).ranks[0], 2)
        assert [event["args"].get("finished", True) for event in traces.slices(trace, "gloo:")] == [
            True,
            True,
        ]

    machine.wait_for_more_steps()


def test_a_cprofile_that_starts_in_a_window_with_stacks_sees_every_call(machine, client):
    job = machine.train("starts_cprofile.py")

    (result,) = client.capture(steps=10, options=CaptureOptions(stacks=True)).ranks

    if sys.version_info < (3, 12):  # Later, cProfile has a hook of its own, and the two run side by side.
        assert (result.state, result.steps_recorded) == ("truncated", 3)
        assert "its own Python profiler" in result.error
    assert job.wait_for_output(r"cProfile saw (\d+) steps")[1] == "20"
    traces.assert_holds_exactly(client.capture(steps=2, options=CaptureOptions(stacks=True)).ranks[0], 2)
    assert_unharmed(machine, job)
