"""The job, or one of its ranks, ends or stops while a window is open."""

import os
import signal
import socket

import pytest

from gpuprof_client import CaptureOptions
from tests.support import traces
from tests.support.machine import wait_until
from tests.support.reference import assert_unharmed


@pytest.mark.parametrize(("how", "code"), [("normally", 0), ("exception", 1), ("SIGTERM", 42), ("thread", 0)])
def test_the_partial_trace_and_the_exit_code_are_kept(machine, how, code):
    job = machine.train("ends_in_window.py", how)

    client = machine.ctl("capture", "--steps", "50", "--json")

    assert (client.code, client.json["state"]) == (3, "partial")
    (result,) = client.json["ranks"]
    assert result["state"] == "truncated"
    assert "3 of 50" in result["error"]
    steps = range(result["first_step"], result["last_step"] + 1)
    assert traces.names_by_step(traces.load(result["trace"]), "work ") == {k: [f"work {k}"] for k in steps}
    assert len(steps) == 3
    assert_unharmed(machine, job, code)
    assert not [path for path in machine.runtime_dir.iterdir() if path.suffix in (".page", ".sock")]


def test_exit_with_a_window_open_on_a_stuck_daemon_thread(machine, client):
    job = machine.train("ends_in_window.py", "daemon-thread")

    (result,) = client.capture(steps=50).ranks

    assert result.state == "failed"
    assert "the job ended" in result.error
    assert job.code == 0


def test_after_sigkill_nothing_stale_is_listed(machine):
    job = machine.train("ends_in_window.py", "SIGKILL")

    client = machine.ctl("capture", "--steps", "50", "--json")

    assert (client.code, client.json["state"]) == (1, "failed")
    assert "died" in client.json["error"]
    assert job.code == -signal.SIGKILL
    assert machine.ctl("list", "--json").json == {"ranks": []}
    assert not [path for path in machine.runtime_dir.iterdir() if path.suffix in (".page", ".sock")]
    assert not list((machine.data_dir / "pending").iterdir())


def test_a_forked_child_does_not_keep_a_dead_rank_alive(machine, client):
    job = machine.train("lingering_child.py")
    (view,) = machine.ranks()

    job.signal(signal.SIGKILL)

    assert job.code == -signal.SIGKILL
    with socket.socket(socket.AF_UNIX) as probe, pytest.raises(ConnectionRefusedError):
        probe.connect(str(view.socket))
    assert client.list_ranks() == []


def test_a_job_that_ends_before_the_window_says_so(machine, client):
    job = machine.train("toy.py")
    capture = client.capture(steps=5, at_step=10**6, wait=False)

    assert_unharmed(machine, job)

    assert "before the window opened" in client.wait(capture.capture_id).ranks[0].error


@pytest.mark.parametrize(("handler", "code"), [("caught", 0), ("exits", 42)])
def test_what_a_signal_handler_raises_during_the_stall_reaches_the_job(machine, client, handler, code):
    job = machine.train("signal_in_stall.py", handler)

    (result,) = client.capture(steps=3).ranks

    traces.assert_holds_exactly(result, 3)
    assert_unharmed(machine, job, code)
    assert job.stdout.count("caught its own exception") == (handler == "caught")


@pytest.mark.slow
@pytest.mark.parametrize(("handler", "code"), [("caught", 0), ("exits", 42)])
@pytest.mark.parametrize(("moment", "steps"), [("before", 2), ("after", 3)])
def test_a_signal_handler_that_raises_at_a_mark_leaves_the_whole_steps(
    machine, client, handler, code, moment, steps
):
    job = machine.train("signal_at_mark.py", handler, moment, "3")

    (result,) = client.capture(steps=10).ranks

    assert (result.state, result.steps_recorded) == ("truncated", steps), result.error
    assert ("signal handlers" if handler == "caught" else "the job ended") in result.error
    numbers = range(result.first_step, result.first_step + steps)
    assert traces.names_by_step(traces.load(result.trace), "work ") == {k: [f"work {k}"] for k in numbers}
    assert_unharmed(machine, job, code)


@pytest.mark.slow
def test_a_signal_handler_that_raises_as_a_window_opens_costs_only_that_window(machine, client):
    job = machine.train("signal_at_mark.py", "caught", "before", "0")

    (result,) = client.capture(steps=3).ranks

    assert (result.state, result.trace) == ("failed", None)
    assert "signal handlers" in result.error
    traces.assert_holds_exactly(client.capture(steps=3).ranks[0], 3)
    assert_unharmed(machine, job)


@pytest.mark.parametrize(("fault", "reason"), [("die", "died"), ("hang", "stopped stepping in the window")])
@pytest.mark.slow
def test_one_rank_failing_leaves_a_partial_capture(machine, client, fault, reason):
    machine.tell(fault)
    jobs = [
        machine.train("replicas.py", run=["--job", "pair"], RANK=str(rank), WORLD_SIZE="2") for rank in (0, 1)
    ]

    machine.wait_for(lambda: machine.ranks()[1].step > 505, "rank 1 to use up its head start")

    command = machine.ctl("capture", "--steps", "10", "--timeout", "3s", "--json")

    assert (command.code, command.json["state"]) == (3, "partial")
    healthy, faulty = client.get(command.json["capture_id"]).ranks
    traces.assert_holds_exactly(healthy, 10)
    assert (faulty.state, faulty.trace) == ("failed", None)
    assert reason in faulty.error
    if fault == "hang":
        machine.tell("resume")
        traces.assert_holds_exactly(client.capture(ranks=[1], steps=3).ranks[0], 3)
        assert_unharmed(machine, jobs[1])
    else:
        assert [rank.rank for rank in client.list_ranks()] == [0]
        later = client.capture(steps=2)
        assert (later.state, later.ranks[1].error) == ("partial", "the process had already ended")
        assert later.warnings[0] == "the job has 2 ranks, but only rank 0 could be found"
        assert len(list(machine.runtime_dir.glob("*.page"))) == 2, (
            "a dead rank's page stays while its peers live"
        )
    assert_unharmed(machine, jobs[0])


@pytest.mark.slow
def test_a_rank_that_holds_its_gil_is_reported_and_recovers(machine, client):
    os.mkfifo(machine.home / "release")
    job = machine.train("holds_gil.py")
    machine.tell("block")
    job.wait_for_output("blocking")
    machine.wait_for_state("unresponsive")

    (result,) = client.capture(steps=2, options=CaptureOptions(timeout_seconds=1)).ranks

    assert result.state == "failed"
    assert "GIL" in result.error
    (machine.home / "release").write_bytes(b"x")
    machine.wait_for_more_steps()
    machine.wait_for_state("running")
    traces.assert_holds_exactly(client.capture(steps=2).ranks[0], 2)
    assert_unharmed(machine, job)


@pytest.mark.slow
def test_an_elastic_restart_is_the_same_job_with_a_new_attempt(machine, client):
    machine.train("restarts.py", ranks=1, torchrun=["--max-restarts=1"])
    (first,) = client.list_ranks()

    machine.tell("fail")

    (second,) = wait_until(
        lambda: [rank for rank in client.list_ranks() if rank.pid != first.pid and rank.step > 3]
    )
    assert (second.job_id, first.attempt, second.attempt) == (first.job_id, 0, 1)
    capture = client.capture(steps=2)
    assert (capture.state, capture.attempt) == ("complete", 1)
