"""Getting code to run in another process, whatever it is doing and whatever happens meanwhile."""

import contextlib
import os
import shutil
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
import typing_extensions

from gpuprof_client.attach import bundle, calls, injection, proof, ptrace, signal_frame, stub
from gpuprof_client.attach.symbols import Symbols
from gpuprof_client.attach.target import CannotEnterError, Target
from gpuprof_client.outside.refusals import status_of
from tests.support import entering, needs
from tests.support.entering import POINTS, PYTHONS, at_point, enter
from tests.support.machine import ROOT, SCRIPTS, wait_until
from tests.support.namespaces import Namespace

ROUND_TRIP = """
import sys
from grpclib.client import Channel
from grpclib.server import Server
from gpuprof_protos.formats import agent_messages, page, wire

def libraries():
    from grpclib.metadata import decode_metadata
    from h2.connection import H2Connection
    client = H2Connection()
    client.initiate_connection()
    client.send_headers(1, [(":method", "GET"), (":path", "/"), (":scheme", "http"), (":authority", "a")])
    leaked = {"grpclib", "h2", "hpack", "hyperframe", "multidict"} & sys.modules.keys()
    return [client.data_to_send()[:3].decode(), decode_metadata([("a", "b")])["a"], sorted(leaked)]
"""


def start(machine, way, python=sys.executable):
    job = machine.spawn(python, "-S", SCRIPTS / "to_enter.py", way)
    job.wait_for_output("ready")
    return job


def assert_goes_on(machine):
    def progress():
        with contextlib.suppress(FileNotFoundError):
            return (machine.home / "progress").read_text()

    before = wait_until(progress)
    wait_until(lambda: progress() != before, "the job to go on")


def assert_ends_well(machine, job):
    machine.tell("stop")
    assert (job.code, job.stderr) == (0, "")


@pytest.mark.parametrize("way", ["works", "joins", "forks", "reads", "sleeps", "gets", "idles"])
def test_code_runs_wherever_the_main_thread_is_and_its_wait_goes_on(machine, way):
    job = start(machine, way)
    masks = status_of(job.pid)["SigCgt"]

    assert [enter(job.pid) for _ in range(10)] == [{"result": job.pid}] * 10

    job.signal(signal.SIGUSR1)
    job.wait_for_output("signal 1;")
    assert (job.stdout, job.stderr) == ("ready\nsignal 1;\n", "")
    assert int(status_of(job.pid)["SigCgt"], 16) & 0x7FFFFFFF == int(masks, 16) & 0x7FFFFFFF


@pytest.mark.slow
@pytest.mark.parametrize("version", PYTHONS)
@pytest.mark.parametrize("way", ["works", "sleeps"])
def test_any_python_loads_our_libraries_under_private_names(machine, version, way):
    shutil.copy(typing_extensions.__file__, machine.home)  # Every job has it, since torch needs it.
    machine.environment["PYTHONPATH"] = str(machine.home)
    job = start(machine, way, entering.python(version))
    payload = bundle.calling("gpuprof_agent.rpc.trial", "libraries")
    payload |= {
        "magic": b"",
        "modules": payload["modules"] | {payload["entry"][0]: ("t.py", ROUND_TRIP, b"")},
    }

    assert enter(job.pid, payload) == {"result": ["PRI", "b", []]}
    assert job.stderr == ""


@pytest.mark.parametrize("way", ["works", "joins"])
def test_our_death_at_any_point_neither_stops_nor_hurts_the_job(machine, way):
    job = start(machine, way)
    command = [sys.executable, SCRIPTS / "dies_while_entering.py", str(job.pid)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as killer:
        for point in POINTS:
            print(point, file=killer.stdin)
            assert int(killer.stdout.readline()) == -signal.SIGKILL
            assert_goes_on(machine)

    assert enter(job.pid) == {"result": job.pid}
    assert_ends_well(machine, job)


@pytest.mark.parametrize("way", ["works", "gets", "sleeps"])
def test_a_signal_at_any_point_reaches_its_handler_once(machine, way):
    job = start(machine, way)

    for point in POINTS:
        # Python itself misses a signal that comes just before it goes back to sleep.
        wait_until(lambda: way == "works" or psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING)
        with at_point(point, lambda: os.kill(job.pid, signal.SIGUSR1)) as reached:
            assert enter(job.pid) == {"result": job.pid}
        assert reached
        job.wait_for_output(f"signal {point};")

    assert (job.stdout.count("signal"), job.stderr) == (len(POINTS), "")


def test_a_signal_during_a_stop_ends_a_read_as_it_would_have(machine):
    job = start(machine, "reads")

    for count, point in enumerate([*POINTS[:9], *POINTS[13:-1]], start=1):
        wait_until(lambda: psutil.Process(job.pid).num_threads() == 1)
        with at_point(point, lambda: os.kill(job.pid, signal.SIGUSR1)):
            enter(job.pid)
        job.wait_for_output(f"signal {count};")


def test_a_blocked_write_is_not_cut_short(machine, monkeypatch):
    os.mkfifo(machine.home / "pipe")
    job = start(machine, "writes")
    monkeypatch.setattr(injection, "_ENTRY_SECONDS", 0.2)
    with (machine.home / "pipe").open("rb") as pipe:
        wait_until(lambda: Path(f"/proc/{job.pid}/syscall").read_text().startswith("1 "))

        with pytest.raises(CannotEnterError, match="safe place"):
            enter(job.pid)

        assert len(pipe.read()) == 200_000


@pytest.mark.slow
@pytest.mark.parametrize("version", PYTHONS)
def test_a_job_that_lingers_after_ctrl_c_still_ends_by_that_signal(machine, version):
    job = start(machine, "is_interrupted", entering.python(version))
    job.wait_for_output("KeyboardInterrupt")
    assert_goes_on(machine)

    assert "it is ending" in enter(job.pid)["error"]

    machine.tell("stop")
    assert job.code == -signal.SIGINT


def test_a_job_that_dies_at_any_point_keeps_its_exit_status(machine):
    for point in POINTS[:-1]:
        job = start(machine, "sleeps")

        with (
            at_point(point, partial(os.kill, job.pid, signal.SIGKILL)),
            pytest.raises(CannotEnterError, match="it has ended"),
        ):
            enter(job.pid)

        assert job.code == -signal.SIGKILL


def test_a_job_that_is_stopped_meanwhile_stays_stopped_and_goes_on_when_told(machine):
    job = start(machine, "works")

    with (
        at_point(1, lambda: os.kill(job.pid, signal.SIGSTOP)),
        pytest.raises(CannotEnterError, match="stopped"),
    ):
        enter(job.pid)

    wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    job.signal(signal.SIGCONT)
    assert_goes_on(machine)
    assert_ends_well(machine, job)


def test_several_that_race_all_get_in(machine):
    job = start(machine, "works")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(enter, [job.pid] * 20)) == [{"result": job.pid}] * 20

    assert_ends_well(machine, job)


def test_a_stranger_that_has_been_given_the_pid_is_not_even_woken(machine):
    output = Namespace(machine).run(sys.executable, SCRIPTS / "reuses_a_pid.py", PYTHONPATH=str(ROOT)).stdout

    assert output.splitlines() == ["found untouched", "opened untouched", "about to stop untouched"]


def test_a_debugger_is_named(machine):
    job = start(machine, "sleeps")
    hold = f"import ctypes; libc = ctypes.CDLL(None); libc.ptrace(0x4206, {job.pid}, 0, 0); libc.pause()"
    debugger = machine.spawn(sys.executable, "-c", hold)
    wait_until(lambda: status_of(job.pid)["TracerPid"] != "0")

    try:
        with pytest.raises(CannotEnterError, match=rf"\(pid {debugger.pid}\) is tracing it"):
            enter(job.pid)
    finally:
        debugger.kill_tree()


def test_another_architecture_is_refused_before_the_process_is_touched(machine, monkeypatch):
    job = start(machine, "sleeps")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")

    with at_point(1, list) as reached, pytest.raises(CannotEnterError, match="this node is aarch64"):
        enter(job.pid)

    assert not reached


def test_the_proof_passes_here_and_fails_if_wide_registers_are_lost(monkeypatch):
    proof.prove_registers_survive.__wrapped__()
    monkeypatch.setattr(signal_frame, "_FIRST_MAGIC", 0)

    with pytest.raises(CannotEnterError, match="registers came back changed"):
        proof.prove_registers_survive.__wrapped__()


@pytest.mark.parametrize(
    ("code", "listing"),
    [
        (stub.CODE.hex(), "\n".join(line[stub.BYTES_COLUMNS :] for line in stub.LISTING.splitlines())),
        (proof.PAUSE_FOR_EVER, "again: mov eax, 34; syscall; jmp again"),
        (proof.FILL_A_TILE, "ldtilecfg [rdi]; xor eax, eax; tileloadd tmm0, [rdi+rax]"),
        (proof.RELEASE_TILES, "tilerelease"),
    ],
    ids=["stub", "pause", "fill", "release"],
)
def test_machine_code_is_what_its_listing_says(tmp_path, code, listing):
    source = f".intel_syntax noprefix\n{listing}\n"
    subprocess.run([needs.program("as"), "-o", tmp_path / "o"], input=source, text=True, check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", tmp_path / "o", tmp_path / "b"], check=True)

    assert Path(tmp_path / "b").read_bytes() == bytes.fromhex(code)


def test_no_call_is_made_inside_a_restartable_sequence(machine):
    job = start(machine, "sleeps")
    with contextlib.closing(Target(psutil.Process(job.pid))) as target:
        caller = calls.Caller(target, Symbols(target).gadgets())

        def inside_and_outside(thread):
            registers, area = thread.registers(), thread.rseq_area()
            target.write(sequence := registers.rsp - 1024, struct.pack("<8xQQ", registers.rip, 1))
            target.write(area + 8, struct.pack("<Q", sequence))
            inside = caller._is_in_restartable_sequence(thread, registers)
            target.write(area + 8, bytes(8))
            return inside, caller._is_in_restartable_sequence(thread, registers)

        assert ptrace.while_stopped(target, job.pid, inside_and_outside) == (True, False)
