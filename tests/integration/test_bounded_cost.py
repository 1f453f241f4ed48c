"""A capture's cost is limited and reported. How close the limits come is measured in benchmarks/."""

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
    assert_unharmed(machine, job)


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


def test_an_evaluation_in_the_window_is_not_recorded_past_the_limits(machine, client):
    job = machine.train("evaluates.py")
    capture = client.capture(steps=10, options=CaptureOptions(max_memory_bytes=8 << 20), wait=False)
    (view,) = machine.wait_for(
        lambda: client.get(capture.capture_id).ranks[0].steps_recorded == 2 and machine.ranks(), "two steps"
    )
    machine.wait_for(lambda: machine.ranks()[0].heartbeat_at > view.heartbeat_at + 3, "three heartbeats")

    machine.tell("evaluated")

    (result,) = client.wait(capture.capture_id).ranks
    assert (result.state, result.steps_recorded) == ("truncated", 2)
    assert "far longer than the others" in result.error
    trace = traces.load(result.trace)
    assert traces.slices(trace, "aten::ones")
    assert not traces.slices(trace, "aten::zeros")
    assert_unharmed(machine, job)
