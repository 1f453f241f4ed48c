"""A private network, mount and PID namespace, in which servers can take their usual ports and paths."""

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
        self._enter = [
            "nsenter",
            f"--target={first.pid}",
            "--net",
            "--mount",
            "--pid",
            f"--wdns={machine.home}",
        ]

    def spawn(self, *command, **variables):
        return self.machine.spawn(*self._enter, *command, **variables)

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
