"""A capture's cost is limited and reported. How close the limits come is measured in benchmarks/."""

import pytest

from gpuprof_client import CaptureOptions
from tests.support import traces
from tests.support.reference import assert_unharmed


def test_a_window_ends_at_a_boundary_before_it_costs_too_much(machine, client):
    job = machine.train("heavy.py")

    for flag, limit in (("--max-stall", "500ms"), ("--max-memory", "64MiB")):
        command = machine.ctl("capture", "--steps", "5000", flag, limit, "--json")

        assert (command.code, command.json["state"]) == (3, "partial")
        (result,) = command.json["ranks"]
        assert result["state"] == "truncated"
        assert flag in result["error"]
        steps = range(result["first_step"], result["last_step"] + 1)
        assert 1 <= len(steps) < 40
        assert traces.names_by_step(traces.load(result["trace"]), "work ") == {
            k: [f"work {k}"] for k in steps
        }
    assert_unharmed(machine, job)


def test_light_records_user_ranges_but_no_operators(machine, client):
    job = machine.train("heavy.py")

    (result,) = client.capture(steps=60, options=CaptureOptions(light=True, max_memory_bytes=64 << 20)).ranks

    assert traces.slices(traces.assert_holds_exactly(result, 60), "aten::") == []
    (rank,) = machine.ctl("report", "--json", result.trace).json["ranks"]
    for step in rank["steps"]:
        assert all(step["phases_us"][phase] > 0 for phase in ("forward", "backward", "optimizer"))
    assert rank["breakdown"] is None, "the operators that were left out are not idle time"
    assert_unharmed(machine, job)


def test_a_light_window_has_its_first_steps_phases_though_every_step_is_being_measured(machine, client):
    machine.train("toy.py", STEP_SECONDS="0.15")

    (result,) = client.capture(steps=2, options=CaptureOptions(light=True)).ranks

    (rank,) = machine.ctl("report", "--json", result.trace).json["ranks"]
    assert [{"forward", "backward"} <= step["phases_us"].keys() for step in rank["steps"]] == [True, True]


def test_the_stall_and_step_times_are_reported_and_a_lasting_slowdown_is_warned_of(machine):
    machine.train("slower_afterwards.py")
    machine.wait_for_more_steps(40)

    command = machine.ctl("capture", "--steps", "3", "--json")

    (result,) = command.json["ranks"]
    assert (command.code, result["recovered"]) == (0, False)
    assert result["stall_seconds"] > 0
    assert (
        result["step_seconds_before"]
        < 0.25
        <= min(result["step_seconds_during"], result["step_seconds_after"])
    )
    assert "did not recover on rank 0" in command.stderr


@pytest.mark.parametrize(
    ("where", "option"),
    [
        ("main", None),
        ("main", "stacks"),
        ("main", "memory"),
        ("pool", "stacks"),
        ("thread", None),
        ("thread", "stacks"),
    ],
)
@pytest.mark.slow
def test_an_evaluation_in_the_window_is_not_recorded_past_the_limits(machine, client, where, option):
    job = machine.train("evaluates.py", where, "calls" if option == "stacks" else "operators")
    limit = (300 if option == "stacks" else 100) << 20
    options = CaptureOptions(max_memory_bytes=limit, **({option: True} if option else {}))

    (result,) = client.capture(steps=10, options=options).ranks

    assert (result.state, result.steps_recorded) == ("truncated", 2)
    assert "all of one step could have passed --max-memory" in result.error
    events = traces.slices(traces.load(result.trace))
    assert [
        any(name in event["name"] for event in events) for name in ("evaluation began", "evaluation ended")
    ] == [where != "pool", False]
    assert_unharmed(machine, job)
    assert int(job.wait_for_output(r"the peak rose by (\d+) bytes")[1]) < limit


def test_a_window_that_cannot_be_paused_is_dropped_instead_of_passing_the_limits(machine, client):
    job = machine.train("evaluates.py", "hooked thread", "operators")

    (result,) = client.capture(steps=10, options=CaptureOptions(max_stall_seconds=0.5)).ranks

    assert result.state == "failed"
    assert "too much to stop within --max-stall (500 ms)" in result.error
    traces.assert_holds_exactly(client.capture(steps=2).ranks[0], 2)
    assert_unharmed(machine, job)


def test_tensors_of_varying_size_are_not_taken_for_events(machine, client):
    job = machine.train("varying_batches.py")

    def capture(**options):
        # A crowded CPU lengthens the stall that is predicted, which is not the point here.
        return client.capture(steps=6, options=CaptureOptions(max_stall_seconds=3600, **options)).ranks[0]

    for result in (capture(memory=True), capture()):
        traces.assert_holds_exactly(result, 6)
    # With stacks the limit is a quarter of one step's tensors. If the watch lacks a CPU while one is made, it
    # looks like a stream of events, and that window rightly ends early.
    assert any(capture(stacks=True).state == "complete" for _ in range(4))

    assert_unharmed(machine, job)
