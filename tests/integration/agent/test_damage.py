"""Full disks, deleted directories, garbage on the socket, and faults in the agent itself."""

import contextlib
import os
import random
import resource
import shutil
import socket
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest

from gpuprof_daemon.captures.store import Record, Store
from gpuprof_daemon.rpc.channels import unix_channel
from gpuprof_protos.formats.agent_messages import SERVICE
from gpuprof_protos.formats.manifest import CaptureOptions, Manifest, RankResult
from gpuprof_protos.text.names import new_capture_id
from gpuprof_protos.v1 import agent_pb2
from tests.support import needs, traces
from tests.support.machine import wait_until
from tests.support.reference import assert_same_result, assert_unharmed

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def small_disk(directory):
    needs.root()
    directory.mkdir()
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m,mode=0700", "none", directory], check=False
    )
    needs.need(mounted.returncode == 0, "needs the right to mount a tmpfs")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextlib.contextmanager
def read_only(directory):
    """A second mount, since the rank's open history keeps the first from being remounted."""
    subprocess.run(["mount", "--bind", "-o", "ro", directory, directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def test_a_full_disk_and_then_a_read_only_one(machine, client):
    with small_disk(machine.data_dir):
        job = machine.train("heavy.py")

        (result,) = client.capture(steps=5).ranks

        assert result.state == "failed"
        assert "No space left on device" in result.error
        assert not list((machine.data_dir / "pending").iterdir())

        with read_only(machine.data_dir):
            refused = machine.ctl("capture", "--steps", "5")

        assert refused.code == 1
        assert "Read-only file system" in refused.stderr
        assert len(refused.stderr.splitlines()) == 1
        assert client.list_ranks()[0].state == "running"
        assert_unharmed(machine, job)


def fill(directory):
    with contextlib.suppress(OSError):
        (directory / "filling").write_bytes(bytes(2 << 20))


def test_a_schedule_outlasts_a_full_disk(machine, client):
    with small_disk(machine.data_dir):
        temporary = machine.data_dir / "tmp"  # Where `run` collects its ranks' messages.
        temporary.mkdir()
        fill(machine.data_dir)
        machine.train("toy.py", run=["--capture-steps=20:21/100"], TMPDIR=str(temporary))
        machine.wait_for_ranks(step=130)
        assert machine.ranks()[0].stats.off_reason == ""

        (machine.data_dir / "filling").unlink()

        machine.wait_for(lambda: "complete" in [each.state for each in client.captures()], "a window")


def test_an_unfinished_capture_is_listed_on_a_full_disk(machine):
    with small_disk(machine.data_dir):
        manifest = Manifest(new_capture_id(), "j", 0, 1, 1.0, CaptureOptions(), [RankResult(0, "host")])
        Store(machine.data_dir).create(Record(manifest, {}))
        fill(machine.data_dir)

        listed = machine.ctl("captures")

    assert manifest.capture_id in listed.stdout
    assert "No space left" in listed.stderr


def test_an_export_that_cannot_be_read_is_kept(machine, client):
    job = machine.train("cuts_its_export.py")

    capture = client.capture(steps=2)

    (result,), kept = capture.ranks, Path(capture.directory, "rank-0.unchecked")
    assert result.state == "failed"
    assert f"it is cut short; torch's own export is kept as {kept}" in result.error
    assert b"aten::linear" in kept.read_bytes()
    assert_unharmed(machine, job)


def test_a_file_size_limit_in_the_rank(machine, client):
    job = machine.train("heavy.py")
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))

    (result,) = client.capture(steps=3).ranks

    assert result.state == "failed"
    assert "File too large" in result.error
    assert_unharmed(machine, job)


def test_agent_and_daemon_come_back_when_their_directories_are_deleted(machine, client):
    daemon = machine.daemon()
    job = machine.train("toy.py", STEP_SECONDS="0.02")
    with machine.holding("in the window"):
        capture = client.capture(steps=150, wait=False)
        machine.wait_for_state("recording")

        machine.runtime_dir.rename(machine.home / "gone")
        shutil.rmtree(machine.home / "gone")

    traces.assert_holds_exactly(client.wait(capture.capture_id).ranks[0], 150)
    wait_until((machine.runtime_dir / "gpuprofd.sock").exists)
    shutil.rmtree(machine.data_dir, ignore_errors=True)
    assert machine.ctl("capture", "--steps", "2").code == 0
    assert daemon.value("gpuprof_steps_total") > 150
    assert machine.runtime_dir.stat().st_mode & 0o777 == 0o700
    assert_unharmed(machine, job)


def test_a_socket_that_is_deleted_again_and_again_leaks_no_descriptor(machine):
    machine.train("toy.py")
    (path,) = machine.runtime_dir.glob("*.sock")
    rank = psutil.Process(machine.ranks()[0].pid)
    before = len(rank.net_connections("unix"))

    for _ in range(2):
        path.unlink()
        machine.wait_for(path.exists, "a new socket")

    machine.wait_for(lambda: len(rank.net_connections("unix")) == before, "the old sockets to close")


def test_truncating_or_overwriting_the_page_does_not_touch_the_job(machine, client):
    job = machine.train("toy.py")
    (view,) = machine.ranks()

    for content in (b"", b"garbage" * 5000):
        view.path.write_bytes(content)
        machine.wait_for_ranks(step=view.step + 5)

    assert client.capture(steps=2).state == "complete"
    assert_unharmed(machine, job)


def test_garbage_oversized_and_idle_connections(machine, client):
    job = machine.train("toy.py")
    (view,) = machine.ranks()
    rank = psutil.Process(job.pid)
    descriptors, resident = rank.num_fds(), rank.memory_info().rss
    noise = random.Random(0)

    with contextlib.ExitStack() as idle:
        for index in range(200):
            connection = idle.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(os.fspath(view.socket))
            preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" * (index % 2)
            with contextlib.suppress(OSError):
                connection.sendall(preface + noise.randbytes(300) if index < 100 else b"")
        for message, expected in [
            (bytes(200 << 20), grpc.StatusCode.UNAVAILABLE),
            (b"\xff\xff\xff", grpc.StatusCode.INVALID_ARGUMENT),
            (
                agent_pb2.WindowRequest(capture_id="../../x", steps=1).SerializeToString(),
                grpc.StatusCode.INVALID_ARGUMENT,
            ),
        ]:
            with unix_channel(view.socket) as channel, pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(f"/{SERVICE}/Arm")(message, timeout=60)
            assert refusal.value.code() == expected

        wait_until(lambda: rank.num_fds() <= descriptors + 32, "idle connections to be dropped")
        assert rank.memory_info().rss < resident + (30 << 20)
        traces.assert_holds_exactly(client.capture(steps=2).ranks[0], 2)

    assert_unharmed(machine, job)
    assert [line for line in job.stderr.splitlines() if "USDT" not in line] == []


def test_names_that_make_torch_write_invalid_json_are_kept(machine, client):
    job = machine.train("odd_names.py")

    (result,) = client.capture(steps=3).ranks

    names = [event["name"] for event in traces.slices(traces.assert_holds_exactly(result, 3))]
    assert [names.count(name) for name in ('say "hi"', '", "pid', '"}', "ScriptStep#1")] == [3] * 4
    assert_unharmed(machine, job)


@pytest.mark.parametrize(
    "part",
    [
        "backends.torch_recorder:TorchRecorder.mark",
        "backends.torch_recorder:TorchRecorder.finish",
        "agent:Agent.publish",
    ],
)
def test_an_error_in_the_agent_logs_once_and_turns_it_off(machine, client, part):
    job = machine.train("broken_agent.py", part)

    (result,) = client.capture(steps=10**5 if part.endswith("publish") else 5).ranks

    assert result.state == "failed"
    assert "agent is off: ZeroDivisionError: planted" in result.error
    machine.wait_for_state("off")
    assert "agent is off" in client.capture(steps=1).ranks[0].error
    machine.wait_for_more_steps()
    machine.tell("stop")
    assert job.code == 0
    assert_same_result(job)
    assert job.stderr.count("gpuprof:") == 1


def test_an_unusable_runtime_directory_turns_the_agent_off_and_the_job_runs(machine):
    (machine.home / "file").touch()
    job = machine.python(
        "ends_after_steps.py", GPUPROF_ENABLE="1", GPUPROF_RUNTIME_DIR=str(machine.home / "file")
    )

    assert job.code == 0
    assert_same_result(job)
    assert job.stderr.count("gpuprof:") == 1
    assert "is not a directory" in job.stderr
