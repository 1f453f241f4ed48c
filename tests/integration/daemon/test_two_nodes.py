"""Daemons on loopback, each with directories of its own, reached over mutual TLS."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuprof_client import RankResult
from tests.support import nccl, traces
from tests.support.breaking_link import BreakingLink
from tests.support.certificates import make_certificates, tls_flags
from tests.support.machine import SCRIPTS, Daemon, wait_until
from tests.support.namespaces import Namespace
from tests.support.stored import store_capture

start_caller = nccl.start_caller


def free_port():
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as probe:
        return probe.getsockname()[1]


class Node:
    def __init__(self, machine, name, certificates):
        self._machine, self._certificates, self.port = machine, certificates, 0
        home = machine.home / name
        self.places = {"GPUPROF_RUNTIME_DIR": str(home / "run"), "GPUPROF_DATA_DIR": str(home / "data")}
        self.start()

    def start(self):
        listen = f"--grpc.listen-address=127.0.0.1:{self.port}"
        self.daemon = self._machine.daemon(
            listen, *tls_flags(self._certificates, "node"), **self.places
        ).process
        self.port = int(self.daemon.wait_for_output(r"commands on 127.0.0.1:(\d+)")[1])
        self.address = f"127.0.0.1:{self.port}"


@pytest.fixture
def certificates(machine):
    return make_certificates(machine.home / "certificates")


def start_two_nodes(machine, certificates):
    nodes, port = [Node(machine, name, certificates) for name in "ab"], free_port()
    for index, node in enumerate(nodes):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        machine.start_ctl("run", "--", *torchrun, SCRIPTS / "ddp.py", STEP_SECONDS="0.02", **node.places)
    flags = [f"--hosts={nodes[0].address},{nodes[1].address}", *tls_flags(certificates, "client")]

    def stepping():
        return [rank["step"] > 5 for rank in machine.ctl("list", "--json", *flags).json["ranks"]] == [
            True
        ] * 2

    wait_until(stepping, "both ranks", interval=1)
    return nodes, flags


@pytest.mark.slow
def test_every_command_works_across_a_two_node_job(machine, certificates, start_caller):
    nodes, flags = start_two_nodes(machine, certificates)

    capture = machine.ctl("capture", "--steps", "5", "--json", *flags).json

    results = [RankResult(**rank) for rank in capture["ranks"]]
    assert (capture["state"], results[0].first_step) == ("complete", results[1].first_step)
    for result in results:
        traces.assert_holds_exactly(result, 5)
        assert result.trace.startswith(f"{machine.home}/gpuprof-captures/")
        assert abs(result.clock_offset_seconds) < 1
    assert machine.ctl("diagnose", "--json", *flags).json["ranks_seen"] == 2
    groups = machine.ctl("stacks", "--json", *flags).json["groups"]
    assert sorted(rank for group in groups if group["threads"] for rank in group["ranks"]) == [0, 1]
    for rank, node in enumerate(nodes):
        caller = start_caller(GPUPROF_JOB="c", RANK=str(rank), **node.places)
        caller("init", size=2, rank=rank)
    wait_until(lambda: len(machine.ctl("nccl", "--json", *flags).json["ranks"]) == 2, "both plugins")
    twice = [f"{flags[0]},localhost:{nodes[0].port}", *flags[1:]]
    assert len(machine.ctl("top", "--json", *twice).json["jobs"][0]["ranks"]) == 2

    # A good start is resumed, a bad one is thrown away, and what a node's manifest names is not obeyed.
    copy = machine.home / "again" / capture["capture_id"]
    copy.mkdir(parents=True)
    (copy / ".rank-0.pt.trace.json.gz.part").write_bytes(Path(results[0].trace).read_bytes()[:100])
    (copy / ".rank-1.pt.trace.json.gz.part").write_bytes(b"not the start")
    stored = Path(nodes[1].places["GPUPROF_DATA_DIR"], capture["capture_id"], "manifest.json")
    stored.write_text(stored.read_text().replace('"rank-1.pt.trace.json.gz"', '"../../escaped"'))
    for rank in machine.ctl("fetch", "-o", "again", "--json", *flags).json["ranks"]:
        traces.assert_holds_exactly(RankResult(**rank), 5)
    assert not list(machine.home.rglob("escaped")) + list(copy.glob(".*"))
    stored.with_name("rank-1.pt.trace.json.gz").write_bytes(b"changed")
    damaged = machine.ctl("fetch", "-o", "third", "--json", *flags)
    assert (damaged.code, "has changed" in damaged.json["ranks"][1]["error"]) == (3, True)
    Path(nodes[1].places["GPUPROF_RUNTIME_DIR"]).chmod(0o777)
    listed = machine.ctl("list", "--json", *flags)
    assert (listed.code, len(listed.json["ranks"]), "writable by other" in listed.stderr) == (3, 1, True)


@pytest.mark.slow
def test_a_restarted_node_is_waited_for_and_a_slow_or_dead_one_is_named(machine, certificates):
    (_, second), flags = start_two_nodes(machine, certificates)

    with machine.holding("in the window"):
        capture = machine.start_ctl("capture", "--steps", "60", "--json", *flags)
        capture.wait_for_output("recording")
        second.daemon.popen.kill()
        second.daemon.popen.wait()
    second.start()
    assert capture.code == 0, capture.stdout

    second.daemon.signal(signal.SIGSTOP)
    slow = machine.ctl("capture", "--steps", "2", "--json", *flags)
    assert (slow.code, [rank["state"] for rank in slow.json["ranks"]]) == (3, ["complete", "failed"])
    assert f"{second.address} did not answer" in slow.json["ranks"][1]["error"]
    assert json.loads(Path(slow.json["directory"], "manifest.json").read_text())["state"] == "partial"

    second.daemon.kill_tree()
    diagnosis = machine.ctl("diagnose", "--json", *flags)
    assert (diagnosis.code, diagnosis.json["verdict"] == "healthy") == (3, False)
    assert second.address in diagnosis.json["unreachable"][0]
    only_there = machine.ctl("capture", "--ranks", "1", "--steps", "2", *flags)
    assert (only_there.code, second.address in only_there.stderr) == (1, True)


def test_a_transfer_goes_on_where_it_was_each_time_the_link_breaks(machine, certificates):
    node = Node(machine, "a", certificates)
    stored = store_capture(Path(node.places["GPUPROF_DATA_DIR"]), megabytes=30)

    with contextlib.closing(BreakingLink(node.port, bytes_a_connection=12 * 10**6)) as link:
        fetched = machine.ctl("fetch", "--json", "--hosts", link.address, *tls_flags(certificates, "client"))

    assert fetched.code == 0, fetched.stderr
    assert Path(fetched.json["ranks"][0]["trace"]).read_bytes() == stored.read_bytes()
    assert link.breaks >= 2


def test_each_address_of_a_name_is_a_node(machine, certificates):
    space = Namespace(machine)
    (machine.home / "hosts").write_text("".join(f"127.0.0.{last} workers\n" for last in (1, 2, 3)))
    space.run("mount", "--bind", machine.home / "hosts", "/etc/hosts")
    for last in (1, 2):
        places = {"GPUPROF_RUNTIME_DIR": f"/run/{last}", "GPUPROF_DATA_DIR": f"/var/tmp/{last}"}
        listen = ["--web.listen-address=127.0.0.1:0", f"--grpc.listen-address=127.0.0.{last}:9878"]
        Daemon(space.spawn(machine.bin / "gpuprofd", *listen, *tls_flags(certificates, "node"), **places))
        space.spawn(sys.executable, SCRIPTS / "rank_without_torch.py", **places)
    flags = ["--hosts=workers", *tls_flags(certificates, "client")]

    space.wait_for_ranks(2, *flags)

    listed = space.ctl("list", *flags)
    assert (listed.code, "workers (127.0.0.3) cannot be reached" in listed.stderr) == (3, True)


def test_clients_without_a_good_certificate_are_refused_and_told_why(machine, certificates):
    hosts = f"--hosts={Node(machine, 'a', certificates).address}"
    other = make_certificates(machine.home / "other")
    good = tls_flags(certificates, "client")
    reissue = "openssl req -new -key client.key -subj /CN=late"
    reissue += " | openssl x509 -req -CA ca.crt -CAkey ca.key -days 0 -out expired.crt"
    subprocess.run(reissue, shell=True, cwd=certificates, check=True, capture_output=True)

    expires_by = time.time() + 1
    wait_until(lambda: time.time() > expires_by, "the certificate to expire")

    assert machine.ctl("list", hosts, *good).code == 0
    for flags, cause in [
        ([], "needs mutual TLS"),
        (["--insecure"], "may require TLS"),
        ([*good, f"--tls-cert={certificates}/expired.crt"], "certificate has expired"),
        (tls_flags(other, "client", certificates), "signed by another CA"),
        (tls_flags(other, "client"), "not trusted"),
        ([*tls_flags(certificates, "node"), good[-1]], "purpose"),
        (good[:-1], "--tls-server-name"),
        ([*good, f"--tls-key={other}/client.key"], "do not belong together"),
    ]:
        refused = machine.ctl("list", hosts, *flags)
        assert refused.code in (1, 2)
        assert [cause in line for line in refused.stderr.splitlines()] == [True], refused.stderr


def test_the_daemon_takes_tcp_only_with_tls_or_when_told_to_be_insecure(machine):
    refused = machine.spawn(machine.bin / "gpuprofd", "--grpc.listen-address=127.0.0.1:0")
    assert (refused.code, "needs mutual TLS" in refused.stderr) == (2, True)

    daemon = machine.daemon("--grpc.listen-address=127.0.0.1:0", "--grpc.insecure").process

    address = daemon.wait_for_output(r"commands on (\S+), from ANYONE")[1]
    assert machine.ctl("list", "--hosts", address, "--insecure").code == 0
    assert "--all-users" in machine.ctl("list", "--hosts", address, "--insecure", "--user=nobody").stderr
