"""Fixed schedules, with no client and no daemon."""

import json

import pytest

from gpuprof_client import RankResult
from tests.support import traces
from tests.support.machine import SCRIPTS, wait_until
from tests.support.reference import assert_same_result


def delivered(output):
    """As the files stand on disk, oldest step first."""
    captures = []
    for path in output.glob("*/manifest.json"):
        manifest = json.loads(path.read_text())
        assert manifest["state"] == "complete", [rank["error"] for rank in manifest["ranks"]]
        captures.append(
            [RankResult(**rank | {"trace": path.parent / rank["trace"]}) for rank in manifest["ranks"]]
        )
    return sorted(captures, key=lambda ranks: ranks[0].first_step)


@pytest.mark.slow
def test_chosen_ranks_share_one_capture_that_is_finished_when_run_returns(machine):
    job = machine.launch(
        "ends_after_steps.py", ranks=3, run=["--capture-steps", "10:20", "--ranks", "0,2", "-o", "out"]
    )

    assert job.code == 0, job.stderr
    (ranks,) = delivered(machine.home / "out")
    assert [(result.rank, result.first_step) for result in ranks] == [(0, 10), (2, 10)]
    for result in ranks:
        traces.assert_holds_exactly(result, 11)
    assert f"rank 2: complete, steps 10-20, in {machine.home}/out/step10-" in job.stderr
    assert_same_result(job)


def test_from_step_two_until_exit_with_the_default_directory(machine):
    job = machine.launch("ends_after_steps.py", run=["--capture-steps", "2:"])

    assert job.code == 0
    ((result,),) = delivered(machine.data_dir)
    assert result.first_step == 2
    traces.assert_holds_exactly(result, 19)


@pytest.mark.parametrize(("quota", "kept"), [("1GiB", [4, 9, 14, 19]), ("1KB", [19])])
def test_a_repeating_schedule_obeys_the_quota(machine, quota, kept):
    run = ["--capture-steps", "4:5/5", "-o", "out"]

    job = machine.launch("ends_after_steps.py", run=run, GPUPROFD_STORAGE_MAX_SIZE=quota)

    assert job.code == 0
    for place in (machine.home / "out", machine.data_dir):
        assert [ranks[0].first_step for ranks in delivered(place)] == kept, job.stderr
    for (result,) in delivered(machine.home / "out"):
        traces.assert_holds_exactly(result, 2)


def test_a_second_launch_with_the_same_identity_loses_nothing(machine):
    same = {"GPUPROF_JOB": "j", "WORLD_SIZE": "2", "MASTER_PORT": "1"}

    for _ in range(2):
        assert (
            machine.launch("ends_after_steps.py", run=["--capture-steps", "3:4", "-o", "out"], **same).code
            == 0
        )

    for place in (machine.home / "out", machine.data_dir):
        assert len({ranks[0].trace_sha256 for ranks in delivered(place)}) == 2


@pytest.mark.parametrize("way", ["variables", "arguments"])
def test_the_same_settings_work_without_run(machine, way):
    if way == "variables":
        job = machine.python(
            "ends_after_steps.py", GPUPROF_CAPTURE_STEPS="5:7", GPUPROF_RANKS="0", GPUPROF_OUTPUT="out"
        )
    else:
        arguments = "capture_steps='5:7', ranks=[0], backend='torch', output='out'"
        start = f"import gpuprof_agent; gpuprof_agent.start({arguments})"
        job = machine.spawn(
            machine.bin / "python", "-c", f"{start}; import ends_after_steps", PYTHONPATH=str(SCRIPTS)
        )

    assert job.code == 0, job.stderr
    ((result,),) = wait_until(lambda: delivered(machine.home / "out"))
    assert result.first_step == 5
    traces.assert_holds_exactly(result, 3)


def test_a_repeating_schedule_takes_the_options_of_capture_as_flags_and_as_variables(machine):
    run = ["--capture-steps", "4:5/10", "--shapes", "--max-stall", "20s", "-o", "out"]

    job = machine.launch("ends_after_steps.py", run=run, GPUPROF_MEMORY="1", GPUPROF_MAX_STALL="1s")

    assert job.code == 0, job.stderr
    (first,), (second,) = delivered(machine.home / "out")
    for result in (first, second):
        events = traces.assert_holds_exactly(result, 2)["traceEvents"]
        assert any(event.get("args", {}).get("Input Dims") for event in events)
        assert any(event["name"] == "[memory]" for event in events)
        options = json.loads(result.trace.with_name("manifest.json").read_text())["options"]
        assert (options["shapes"], options["memory"], options["max_stall_seconds"]) == (True, True, 20)
    assert_same_result(job)


@pytest.mark.slow
def test_a_schedule_keeps_to_its_limits(machine):
    job = machine.launch("ends_after_steps.py", run=["--capture-steps", "3:", "--max-memory", "100KB"])

    assert job.code == 0
    assert "--max-memory (97.7 KiB)" in job.stderr


def test_the_memory_backend_is_refused_without_cuda(machine):
    job = machine.launch("ends_after_steps.py", run=["--capture-steps", "4:5", "--backend", "memory"])

    assert job.code == 0
    assert "rank 0: failed" in job.stderr and "it uses no CUDA device" in job.stderr
    assert_same_result(job)


def test_the_job_is_told_where_to_keep_its_history(machine):
    command = machine.ctl("run", "--keep-history", "kept", "--", "printenv", "GPUPROF_KEEP_HISTORY")

    assert command.stdout == f"{machine.home}/kept\n"


def test_a_schedule_that_is_never_reached_is_reported(machine):
    job = machine.launch("ends_after_steps.py", run=["--capture-steps", "100:110"])
    no_rank = machine.ctl("run", "--capture-steps", "100:110", "--", "sh", "-c", "exit 5")

    assert (job.code, no_rank.code) == (0, 5)
    assert "never reached the window at step 100: it ended after step 20" in job.stderr
    assert "no rank started" in no_rank.stderr
    assert delivered(machine.data_dir) == []


def test_a_signal_to_run_reaches_the_job_and_its_trace_is_still_delivered(machine):
    job = machine.launch("ends_in_window.py", "never", run=["--capture-steps", "2:"])
    machine.wait_for_ranks(step=10)

    job.popen.terminate()

    assert job.code == 42
    assert delivered(machine.data_dir)[0][0].last_step >= 10


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("--capture-steps 20:10", 2, "before it starts"),
        ("--capture-steps 1:5", 2, "write 2:"),
        ("--capture-steps ten", 2, "10:20"),
        ("--capture-steps 5:9/6", 2, "every 7 steps"),
        ("--capture-steps 5:9 --backend vtune", 2, "no backend"),
        ("--capture-steps 5:9 --backend cuda", 2, "--nsys"),
        ("--capture-steps 5:9 -o /proc/nowhere", 1, "cannot write"),
        ("--ranks 0", 2, "--capture-steps"),
        ("--shapes", 2, "--capture-steps"),
        ("--capture-steps 5:9 --light --stacks", 2, "excludes"),
        ("--capture-steps 5:9 --nsys --shapes", 2, "--shapes needs --backend torch"),
        ("--capture-steps 5:9 --max-stall soon", 2, "in --max-stall"),
        ("--keep-history /proc/nowhere", 1, "give --keep-history another"),
    ],
)
def test_a_bad_schedule_is_refused_at_launch(machine, flags, code, cause):
    command = machine.ctl("run", *flags.split(), "--", "echo", "ran")

    assert (command.code, command.stdout) == (code, "")
    assert [cause in line for line in command.stderr.splitlines()] == [True]


def test_a_last_window_that_the_job_ended_in_does_not_spoil_the_others(machine):
    job = machine.launch("ends_after_steps.py", run=["--capture-steps=3:4/9", f"-o{machine.home / 'out'}"])
    assert job.code == 0

    report = machine.ctl("report", machine.home / "out", "--json")

    assert [rank["profiler_steps"] for rank in report.json["ranks"]] == [2, 2]
    assert "holds no whole step, and is left out" in report.stderr
