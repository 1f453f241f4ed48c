"""Two real users, and a daemon and a rank that share nothing but two directories."""

import sys

import pytest

from tests.support.certificates import make_certificates, tls_flags
from tests.support.machine import SCRIPTS, Daemon, wait_until
from tests.support.namespaces import Namespace

OWNER, OTHER = "daemon", "nobody"


def test_users_cannot_reach_each_other_and_cannot_harm_the_system_daemon(machine):
    for name in ("GPUPROF_RUNTIME_DIR", "GPUPROF_DATA_DIR", "TMPDIR"):
        del machine.environment[name]
    space = Namespace(machine)
    space.make_readable(sys.executable, SCRIPTS)
    machine.home.chmod(0o755)
    certificates = make_certificates(machine.home / "certificates")

    def as_user(user, *command):
        return space.spawn("setpriv", f"--reuid={user}", "--regid=65534", "--clear-groups", *command)

    ctl = machine.bin / "gpuprof-ctl"
    job = as_user(OWNER, ctl, "run", "--job=j", "--", sys.executable, SCRIPTS / "toy.py")
    plant = """mkdir -m 700 /dev/shm/gpuprof-65534 && cd /dev/shm/gpuprof-65534 &&
        mkfifo aaaaaaaaaaaa.page && ln -s /etc/shadow bbbbbbbbbbbb.page && truncate -s 1T cccccccccccc.page &&
        ln -s /dev/zero capture-counts.json && ln -s /dev/shm/gpuprof-1 /dev/shm/gpuprof-7"""
    assert as_user(OTHER, "sh", "-c", plant).code == 0
    listen = ["--web.listen-address=127.0.0.1:9877", "--grpc.listen-address=127.0.0.1:9878"]
    Daemon(space.spawn(machine.bin / "gpuprofd", "--all-users", *listen, *tls_flags(certificates, "node")))
    administrator = ["--hosts=127.0.0.1", f"--user={OWNER}", *tls_flags(certificates, "client")]
    space.wait_for_ranks(1, *administrator, job=job)

    capture = space.ctl("capture", "--steps=2", "--json", *administrator).json

    stored = f"/var/tmp/gpuprof-1/{capture['capture_id']}"
    assert capture["state"] == "complete"
    assert set(space.run("sh", "-c", f"stat -c %U {stored}/*").stdout.split()) == {OWNER}
    assert as_user(OTHER, ctl, "capture", "--job=j", "--steps=2").code == 1
    for variable, command in (
        ("GPUPROF_RUNTIME_DIR=/dev/shm/gpuprof-1", ["capture", "--steps=2"]),
        ("GPUPROF_DATA_DIR=/var/tmp/gpuprof-1", ["fetch", "-o", "/var/tmp/loot"]),
    ):
        refused = as_user(OTHER, "env", variable, ctl, *command)
        assert (refused.code, "another user" in refused.stderr) == (1, True)
    assert as_user(OTHER, "cat", f"{stored}/rank-0.pt.trace.json.gz").code == 1
    scrape = "import urllib.request as r; print(r.build_opener(r.ProxyHandler({})).open(%r).read().decode())"
    page = space.run(sys.executable, "-c", scrape % "http://127.0.0.1:9877/metrics").stdout
    assert [line.split()[0] for line in page.splitlines() if line.startswith("gpuprof_steps_total")] == [
        f'gpuprof_steps_total{{job_id="j",rank="0",user="{OWNER}"}}'
    ]


@pytest.mark.slow
def test_a_sidecar_captures_a_rank_in_other_pid_and_mount_namespaces_through_kubectl(machine):
    """There is no cluster, so a script stands in for kubectl: it lists one pod, and enters the sidecar."""
    rank, sidecar = Namespace(machine), Namespace(machine)
    rank.start_ctl("run", "--", sys.executable, SCRIPTS / "toy.py")
    Daemon(sidecar.spawn(machine.bin / "gpuprofd"))
    kubectl = machine.home / "kubectl"
    kubectl.write_text(
        f"""#!/bin/sh
        case "$*" in
        "--namespace=n get pods --selector=app=train "*)
            echo '{{"items": [{{"metadata": {{"name": "p"}}}}]}}' ;;
        "--namespace=n exec --stdin --container=c pod/p -- "*) shift 6; exec {" ".join(sidecar.enter)} "$@" ;;
        *) exit 1 ;;
        esac"""
    )
    kubectl.chmod(0o755)
    machine.environment["PATH"] = f"{machine.home}:{machine.environment['PATH']}"
    flags = ["--kubectl=app=train", "--namespace=n", "--container=c", "--json"]
    machine.wait_for_ranks()

    assert machine.ctl("capture", "--steps=3", *flags).json["state"] == "complete"
    assert sidecar.ctl("capture", "--steps=3", "--json").json["state"] == "complete"
    assert machine.ctl("stacks", *flags).json["groups"][0]["source"] == "agent"
    machine.tell("stop")
    wait_until(lambda: not sidecar.ctl("list", "--json").json["ranks"], "the rank to leave")
