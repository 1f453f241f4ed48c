"""The units in systemd/, and what the system unit is for: every user's metrics, with few rights."""

import re
import shlex
import subprocess

import pytest

from tests.support import needs
from tests.support.machine import ROOT, SCRIPTS, Daemon, wait_until

UNITS = ROOT / "systemd"


def verify(machine, kind, edit=lambda text: text):
    text = (UNITS / kind / "gpuprofd.service").read_text()
    unit = machine.home / "gpuprofd.service"
    unit.write_text(edit(re.sub(r"(?<=ExecStart=)\S+", str(machine.bin / "gpuprofd"), text)))
    command = [needs.program("systemd-analyze"), f"--{kind}", "verify", "--recursive-errors=no", unit]
    environment = machine.environment | {"XDG_RUNTIME_DIR": str(machine.home)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("kind", ["system", "user"])
def test_systemd_accepts_the_unit_and_would_notice_a_misspelt_key(machine, kind):
    result = verify(machine, kind)

    assert result.returncode == 0, result.stderr
    assert verify(machine, kind, lambda text: text.replace("Restart=", "Restrat=")).returncode != 0


def test_the_tmpfiles_entry_makes_a_sticky_directory(machine):
    needs.root()
    command = [
        needs.program("systemd-tmpfiles"),
        "--create",
        f"--root={machine.home}",
        UNITS / "tmpfiles.d/gpuprof.conf",
    ]

    subprocess.run(command, check=True)

    assert (machine.home / "run/gpuprof").stat().st_mode & 0o7777 == 0o1777


@pytest.mark.slow
def test_the_system_daemon_exports_two_users_jobs_of_one_name(machine):
    """In a mount namespace of its own, so that the default directories can be used."""
    needs.root()
    unit = (UNITS / "system/gpuprofd.service").read_text()
    flags = re.search(r"ExecStart=\S+ (.*)", unit)[1]
    capabilities = (
        re.search(r"CapabilityBoundingSet=(.*)", unit)[1].lower().replace("cap_", ",+").replace(" ", "")
    )
    setpriv, python = needs.program("setpriv"), shlex.quote(str(machine.bin / "python"))
    # The capability lets these users read a checkout or an interpreter that is under /root.
    reader = "--clear-groups --inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
    script = f"""
        mount -t tmpfs none /run && mount -t tmpfs none /dev/shm && mount -t tmpfs none /var/tmp || exit
        unset GPUPROF_RUNTIME_DIR GPUPROF_DATA_DIR TMPDIR
        export GPUPROF_ENABLE=1 GPUPROF_JOB=same TORCHINDUCTOR_CACHE_DIR=/var/tmp USER=someone
        mkdir -m 1777 /run/gpuprof
        {setpriv} --reuid=60001 --regid=60001 {reader} {python} {shlex.quote(str(SCRIPTS / "toy.py"))} &
        GPUPROF_RUNTIME_DIR=/dev/shm/gpuprof-60002 \\
            {setpriv} --reuid=60002 --regid=60002 {reader} {python} {shlex.quote(str(SCRIPTS / "toy.py"))} &
        exec {setpriv} --bounding-set=-all{capabilities} \\
            {python} -m gpuprof_daemon {flags} --web.listen-address=127.0.0.1:0
    """

    daemon = Daemon(machine.spawn("unshare", "--mount", "--propagation=private", "sh", "-c", script))

    def stepping_users():
        return {
            sample.labels["user"]
            for sample in daemon.samples("gpuprof_steps_total", job_id="same")
            if sample.value > 5
        }

    wait_until(lambda: stepping_users() == {"60001", "60002"}, "both users' ranks")
    assert len(daemon.samples("gpuprof_rank_resident_memory_bytes")) == 2
    assert {sample.value for sample in daemon.samples("gpuprof_daemon_errors_total")} == {0}
