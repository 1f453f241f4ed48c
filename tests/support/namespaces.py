"""A private network, mount and PID namespace, in which servers can take their usual ports and paths."""

import os
import sys
from pathlib import Path

import psutil

from tests.support import needs
from tests.support.machine import wait_until

_SET_UP = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && mount -t tmpfs none /run &&
mount -t tmpfs none /dev/shm && mount -t tmpfs none /var/tmp || exit
echo ready
while :; do sleep 1000 & wait; done
"""


class Namespace:
    """Everything in it ends with the machine."""

    def __init__(self, machine):
        needs.root()
        needs.program("ip")
        self.machine = machine
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        holder = machine.spawn(*unshare, "sh", "-c", _SET_UP)
        holder.wait_for_output("ready")
        (first,) = psutil.Process(holder.pid).children()
        self.enter = [
            "nsenter",
            f"--target={first.pid}",
            "--net",
            "--mount",
            "--pid",
            f"--wdns={machine.home}",
        ]

    def make_readable(self, *paths):
        """For other users, in here only: a private directory above a path gets a public view."""
        real = {Path(os.path.realpath(path)) for path in (*paths, sys.base_prefix)}
        for parent in sorted({parent for path in real for parent in path.parents}):
            if not parent.stat().st_mode & 0o001:
                view = f"/run/view-{len(parent.parts)}-{parent.name}"
                wanted = {path.relative_to(parent).parts[0] for path in real if parent in path.parents}
                self.run("mkdir", "-m755", view, *(f"{view}/{name}" for name in wanted))
                for name in wanted:
                    self.run("mount", "--rbind", parent / name, f"{view}/{name}")
                self.run("mount", "--rbind", view, parent)

    def spawn(self, *command, **variables):
        return self.machine.spawn(*self.enter, *command, **variables)

    def run(self, *command, **variables):
        process = self.spawn(*command, **variables)
        assert process.code == 0, process.stderr
        return process

    def start_ctl(self, *arguments, **variables):
        return self.spawn(self.machine.bin / "gpuprof-ctl", *arguments, **variables)

    def ctl(self, *arguments, **variables):
        process = self.start_ctl(*arguments, **variables)
        assert process.code is not None
        return process

    def wait_for_ranks(self, count, *flags, job=None):
        def stepping():
            assert job is None or job.popen.poll() is None, job.stderr[-3000:]
            ranks = self.ctl("list", "--json", *flags).json.get("ranks", [])
            return len(ranks) == count and all(rank["step"] > 5 for rank in ranks) and ranks

        return wait_until(stepping, f"{count} ranks")
