"""Root starts a node service as another user."""

import pwd
import subprocess
import sys

from gpuprof_daemon.rpc.as_user import command_as
from tests.support import needs

NOBODY = pwd.getpwnam("nobody")
ABORTS_IF_IT_FORKS = """
import contextlib, ctypes, pwd
from gpuprof_daemon.rpc.tunnel import node_of_user
from gpuprof_protos.errors import UnreachableError
from gpuprof_protos.v1 import node_pb2
libc = ctypes.CDLL(None)
libc.__register_atfork(libc.abort, None, None, None)
# That user may have no right to read this checkout.
with contextlib.closing(node_of_user(pwd.getpwnam("nobody"))) as node, contextlib.suppress(UnreachableError):
    node.list_ranks(node_pb2.ListRanksRequest())
"""


def as_nobody(*command, **variables):
    needs.root()
    return subprocess.run(command_as(NOBODY, command, variables), env={}, capture_output=True, text=True)


def test_the_command_keeps_nothing_of_roots():
    status = as_nobody("/bin/cat", "/proc/self/status").stdout

    fields = {name: values for name, *values in map(str.split, status.splitlines())}
    assert fields["Uid:"] == [str(NOBODY.pw_uid)] * 4
    assert fields["Gid:"] == [str(NOBODY.pw_gid)] * 4
    assert fields["Groups:"] == [str(NOBODY.pw_gid)]
    assert int(fields["CapPrm:"][0], 16) == 0
    assert as_nobody("/usr/bin/env", GPUPROF_DATA_DIR="a 'b'").stdout == "GPUPROF_DATA_DIR=a 'b'\n"


def test_a_program_that_the_user_cannot_run_is_named():
    assert as_nobody("/etc/passwd").stderr == "cannot run /etc/passwd: Permission denied\n"


def test_the_service_is_started_without_a_fork_for_grpc_to_abort():
    needs.root()

    assert subprocess.run([sys.executable, "-c", ABORTS_IF_IT_FORKS]).returncode == 0
