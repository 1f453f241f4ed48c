"""The node service over a command's stdin and stdout: srun, ssh, kubectl exec, or a child of the daemon."""

import contextlib
import os
import pwd
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from gpuprof_daemon.rpc.as_user import command_as
from gpuprof_daemon.rpc.channels import unix_channel
from gpuprof_daemon.rpc.node_client import GrpcNode
from gpuprof_protos.errors import UnreachableError, describe
from gpuprof_protos.text.units import format_seconds

# What comes before it, such as the greetings of a login shell, is skipped.
GREETING = b"gpuprofd speaks gRPC from here on\0"
_START_SECONDS = 30.0
_BUFFER_BYTES = 1 << 18


class TunnelNode(GrpcNode):
    """A node at the far end of a command.

    The command is started by the first call, and only once: it may be asking for a password.
    """

    def __init__(self, name: str, command: Sequence[str], **popen_options: Any) -> None:
        self._resources = contextlib.ExitStack()
        # Under /tmp whatever TMPDIR says, because a socket's path must be short.
        scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="gpuprof-", dir="/tmp"))
        self._socket, self._log = Path(scratch) / "socket", Path(scratch) / "stderr"
        super().__init__(name, unix_channel(self._socket))
        self._command, self._popen_options = command, popen_options
        self._starting = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: str | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self._failure) or (self._process is not None and self._process.poll() is not None)

    def close(self) -> None:
        super().close()
        if process := self._process:
            try:
                process.wait(0 if self._failure else 2)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._resources.close()

    def explain(self, details: str) -> str:
        lines = self._log.read_bytes()[-2000:].decode(errors="replace").strip().splitlines()
        return f"{Path(self._command[0]).name} ended" + (f" ({lines[-1].strip()[:300]})" if lines else "")

    def _may_resume(self, error: Any, waited: float) -> bool:
        return not self.has_ended and super()._may_resume(error, waited)

    def _ready_channel(self) -> grpc.Channel:
        with self._starting:
            if self._failure is None:
                self._failure = self._start()
        if self._failure:
            raise UnreachableError(f"{self.name} cannot be reached: {self._failure}")
        return self._channel

    def _start(self) -> str:
        ours, theirs = socket.socketpair()
        self._resources.enter_context(ours)
        try:
            with theirs, self._log.open("wb") as log:
                # In a session of its own, so that Ctrl-C leaves it there to carry the cancellation.
                self._process = subprocess.Popen(
                    self._command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=log,
                    start_new_session=True,
                    **self._popen_options,
                )
        except OSError as error:
            return f"cannot run {self._command[0]}: {describe(error)}"
        if problem := self._await_greeting(ours):
            return problem
        listener = socket.create_server(os.fspath(self._socket), family=socket.AF_UNIX)
        threading.Thread(target=_serve_one, args=(listener, ours), daemon=True).start()
        return ""

    def _await_greeting(self, stream: socket.socket) -> str:
        deadline, seen = time.monotonic() + _START_SECONDS, b""
        waiting = select.poll()
        waiting.register(stream, select.POLLIN)
        while not seen.endswith(GREETING):
            if (left := deadline - time.monotonic()) < 0 or not waiting.poll(1000 * left):
                return f"it gave no answer for {format_seconds(_START_SECONDS)}"
            if not (byte := stream.recv(1)):
                return self.explain("")
            seen = seen[-len(GREETING) :] + byte
        return ""


def _serve_one(listener: socket.socket, far: socket.socket) -> None:
    with listener:
        near, _ = listener.accept()
    with near, contextlib.suppress(OSError), far.dup() as far:
        back = threading.Thread(target=_copy_then_hang_up, args=(far, near), daemon=True)
        back.start()
        _copy_then_hang_up(near, far)
        back.join()


def _copy_then_hang_up(source: socket.socket, destination: socket.socket) -> None:
    copy_stream(source.fileno(), destination.fileno())
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_WR)


def copy_stream(source: int, destination: int) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(source, _BUFFER_BYTES):
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(destination, rest) :]


def node_of_user(account: pwd.struct_passwd, variables: dict[str, str] | None = None) -> TunnelNode:
    """This node as another user sees it, through a child of that user. Only root can start one."""
    own = {"PATH": os.environ.get("PATH", os.defpath), "HOME": account.pw_dir, "GPUPROF_ENABLE": "0"}
    service = [sys.executable, "-m", "gpuprof_daemon", "--stdio"]
    command = command_as(account, service, own | (variables or {}))
    return TunnelNode(f"the service of user {account.pw_name}", command, env={}, cwd="/")
