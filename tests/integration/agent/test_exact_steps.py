"""Exactly N steps, and the same ones on every chosen rank."""

import math

import pytest

from gpuprof_client import CaptureOptions, GpuprofError
from gpuprof_daemon.coordinator import planning
from tests.support import traces


def assert_aligned(capture, ranks, steps):
    assert (capture.state, capture.aligned) == ("complete", True)
    assert [result.rank for result in capture.ranks] == ranks
    assert len({result.first_step for result in capture.ranks}) == 1
    return [traces.assert_holds_exactly(result, steps) for result in capture.ranks]


def test_chosen_ranks_of_a_ddp_job_record_the_same_steps(machine, client):
    machine.train("ddp.py", ranks=4)

    capture = client.capture(ranks=[0, 3], steps=20)

    for trace in assert_aligned(capture, [0, 3], 20):
        assert trace["distributedInfo"]["world_size"] == 4
        assert len(traces.slices(trace, "gloo:all_reduce")) == 20
        assert all(len(names) == 1 for names in traces.names_by_step(trace, "Optimizer.step#").values())
        assert traces.slices(trace, "ProfilerStep#")[0]["tid"] == traces.slices(trace, "work ")[0]["tid"]
    assert traces.slices_lost_in_perfetto(capture.ranks[1].trace) == 0


@pytest.mark.slow
def test_millisecond_steps_stay_aligned_even_when_the_first_choice_is_missed(machine, client, monkeypatch):
    machine.train("ddp.py", ranks=2, STEP_SECONDS="0")
    for _ in range(3):
        assert_aligned(client.capture(steps=7), [0, 1], 7)
    attempts = []

    def too_early_at_first(progress, lead_seconds, attempt, choose=planning.first_step):
        attempts.append(attempt)
        return choose(progress, lead_seconds, attempt) if attempt else max(rank.step for rank in progress)

    monkeypatch.setattr(planning, "first_step", too_early_at_first)

    assert_aligned(client.capture(steps=7), [0, 1], 7)
    assert attempts[:2] == [0, 1]


@pytest.mark.slow
def test_ten_second_steps_do_not_trip_a_shorter_timeout(machine, client):
    machine.launch("ddp.py", ranks=2, STEP_SECONDS="10")
    machine.wait_for(
        lambda: [view.stats.step_seconds > 0 for view in machine.ranks()] == [True] * 2, "a step time"
    )

    capture = client.capture(steps=1, options=CaptureOptions(timeout_seconds=5))

    assert_aligned(capture, [0, 1], 1)
    assert capture.ranks[0].first_step == 5
    assert capture.ranks[0].step_seconds_after > 9


@pytest.mark.slow
def test_zero_counts_once_and_keeps_its_broadcast_in_the_step(machine, client):
    machine.train("ddp.py", "zero", ranks=2)

    for trace in assert_aligned(client.capture(steps=5), [0, 1], 5):
        broadcasts = traces.names_by_step(trace, "c10d::broadcast_").values()
        assert {len(names) for names in broadcasts} == {4}


@pytest.mark.parametrize("arrangement", ["two", "accumulation", "replaced"])
def test_a_step_is_one_iteration_however_optimizers_are_arranged(machine, client, arrangement):
    machine.train("optimizers.py", arrangement)

    assert_aligned(client.capture(steps=6), [0], 6)


def test_a_subclass_that_calls_the_inherited_step_counts_once(machine, client):
    machine.train("optimizers.py", "subclass")

    (trace,) = assert_aligned(client.capture(steps=6), [0], 6)

    assert [len(names) for names in traces.names_by_step(trace, "after the inherited").values()] == [1] * 6


def test_a_new_optimizer_takes_over_from_one_that_is_no_longer_stepped(machine, client):
    machine.train("optimizers.py", "retired")

    (result,) = client.capture(steps=4).ranks

    assert [len(names) for names in traces.names_by_step(traces.load(result.trace), "work ").values()] == [
        1
    ] * 4


@pytest.mark.slow
def test_a_compiled_optimizer_is_followed_and_not_compiled_again(machine, client):
    job = machine.train("optimizers.py", "compiled")

    assert_aligned(client.capture(steps=6), [0], 6)

    machine.tell("stop")
    assert job.code == 0
    before, after = job.wait_for_output(r"graphs (\d+) (\d+)").groups()
    assert before == after != "0"


def test_steps_that_end_inside_backward_are_refused(machine, client):
    job = machine.train("optimizers.py", "inside_backward")

    (result,) = client.capture(steps=2).ranks

    assert result.state == "failed"
    assert "--step-on" in result.error
    machine.tell("stop")
    assert job.code == 0


@pytest.mark.slow
def test_no_slice_is_lost_when_the_scripts_ranges_cross_our_boundaries(machine, client):
    machine.train("optimizers.py", "inside_a_range")

    plain = client.capture(steps=5)
    detailed = client.capture(steps=5, options=CaptureOptions(shapes=True, stacks=True, memory=True))

    (trace,) = assert_aligned(plain, [0], 5)
    assert len(traces.slices(trace, "iteration")) == 5
    assert traces.slices_lost_in_perfetto(plain.ranks[0].trace) == 0
    assert not any(event.get("cat") == "python_function" for event in trace["traceEvents"])
    (trace,) = assert_aligned(detailed, [0], 5)
    assert traces.slices(trace, "aten::addmm")[0]["args"]["Input Dims"][:3] == [[8], [4, 4], [4, 8]]
    assert any("toy.py" in event["name"] for event in traces.slices(trace))
    assert any(event["name"] == "[memory]" for event in trace["traceEvents"])
    # With stacks, torch's own ranges cross its own Python frames, and Perfetto drops those regardless.
    unmarked = traces.copy_without_step_marks(detailed.ranks[0].trace, machine.home / "unmarked.json.gz")
    assert traces.slices_lost_in_perfetto(detailed.ranks[0].trace) == traces.slices_lost_in_perfetto(unmarked)


def test_independent_replicas_each_take_their_next_steps(machine, client):
    machine.launch("replicas.py", ranks=2, STEP_SECONDS="0.05")
    machine.wait_for(
        lambda: [view.step > 5 + 500 * view.identity.rank for view in machine.ranks()] == [True] * 2, "steps"
    )

    capture = client.capture(steps=4)

    assert (capture.state, capture.aligned) == ("complete", False)
    assert "do not move together" in capture.warnings[0]
    assert capture.ranks[0].last_step < capture.ranks[1].first_step
    for result in capture.ranks:
        traces.assert_holds_exactly(result, 4)


def test_duration_and_at_step(machine, client):
    machine.launch("toy.py", STEP_SECONDS="0.2")
    machine.wait_for_ranks(step=1)

    (timed,) = client.capture(duration_seconds=0.5).ranks
    at_step = client.list_ranks()[0].step + 15
    (placed,) = client.capture(steps=2, at_step=at_step).ranks

    # Steps take 0.2 s or, on a crowded machine, a little more.
    assert 2 <= timed.steps <= math.ceil(0.5 / 0.2)
    traces.assert_holds_exactly(timed, timed.steps)
    assert placed.first_step == at_step
    traces.assert_holds_exactly(placed, 2)
    with pytest.raises(GpuprofError, match="too late for step 3"):
        client.capture(steps=2, at_step=3)
