"""A script that gives up root, and then becomes a command with that user's variables.

`Popen(user=...)` would do the same after a real fork. gRPC restarts its threads in a forked child, and
they abort it if it closes their descriptors before it has reached `exec`.
"""

import json
import os
import pwd
import sys
from collections.abc import Sequence


def command_as(account: pwd.struct_passwd, command: Sequence[str], variables: dict[str, str]) -> list[str]:
    """Start it with no environment: the user's variables must not reach a process that is still root."""
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    identity = json.dumps([account.pw_uid, account.pw_gid, groups, variables])
    return [sys.executable, "-I", "-S", __file__, identity, *command]


def _become(identity: str, *command: str) -> None:
    uid, gid, groups, variables = json.loads(identity)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
    try:
        os.execve(command[0], command, variables)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _become(*sys.argv[1:])
