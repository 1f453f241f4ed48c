"""The agent's one thread: gRPC on a unix socket, and the heartbeat.

grpclib is pure Python. grpcio's C core would crash the DataLoader workers that the job forks.
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpclib.protocol import H2Protocol
from grpclib.server import Server

from gpuprof_agent import failure
from gpuprof_agent.rpc.event_loop import DescriptorsLostError, EventLoop, announces_our_loop
from gpuprof_agent.rpc.pulse import Pulse, Sampling
from gpuprof_agent.rpc.service import AgentService, Codec
from gpuprof_agent.runtime import hidden_thread
from gpuprof_protos.system.files import remove

_UPKEEP_SECONDS = 5.0
_MOST_CONNECTIONS = 32
_MOST_BYTES_A_CONNECTION = 1 << 20
_IDLE_SECONDS = 60.0
_LIBRARY_LOGGERS = ("grpclib.server", "grpclib.protocol", "hpack.hpack", "hpack.table")
# The libraries that `attach` brings have private names.
_PREFIX = Server.__module__.removesuffix("grpclib.server")


class AgentServer:
    def __init__(
        self,
        service: AgentService,
        path: Path,
        heartbeat: Callable[[], None],
        sampling: Sampling | None = None,
        upkeep: Callable[[], None] = lambda: None,
    ) -> None:
        """Only `upkeep` may call `listen` again: our descriptors are not checked before a heartbeat."""
        self._service = service
        self._path = path
        self._heartbeat, self._upkeep = failure.guarded(heartbeat), failure.guarded(upkeep)
        self.pulse = Pulse(self._beat, sampling)
        self._thread = hidden_thread.HiddenThread("gpuprof-agent", self._run)
        # A job that logs at DEBUG must not get our HTTP/2 traffic, nor any job a stranger's garbage.
        for name in ("asyncio", *(_PREFIX + each for each in _LIBRARY_LOGGERS)):
            logging.getLogger(name).addFilter(_is_the_jobs)
        self._stopping = False
        self._make_loop()

    def _make_loop(self) -> None:
        self._grpc: Server | None = None
        self._accepting: asyncio.Task[asyncio.Server] | None = None
        self._connections: set[_Connection] = set()
        self._loop = EventLoop(self.pulse)

    def start(self) -> None:
        self._thread.start()

    def listen(self) -> None:
        """Bind the socket, or bind it anew. Call it before `start`, or in the upkeep."""
        remove(self._path)
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(os.fspath(self._path))
            self._path.chmod(0o600)
            listener.listen(_MOST_CONNECTIONS)
        except OSError:
            listener.close()
            raise
        self._stop_accepting()
        self._loop.own(listener)
        self._accepting = self._loop.create_task(
            self._loop.create_server(self._accept, sock=listener, backlog=_MOST_CONNECTIONS)
        )

    def hurry_upkeep(self) -> None:
        """Have it run next. For the agent's thread."""
        self._loop.call_soon(self._keep_up)

    def is_reachable(self) -> bool:
        return self._accepting is not None and os.access(self._path, os.F_OK)

    def stop(self) -> None:
        self._stopping = True
        loop = self._loop
        if loop.has_lost_descriptors():
            self._never_free()
        else:
            with contextlib.suppress(RuntimeError):  # The loop is closed already.
                loop.call_soon_threadsafe(loop.stop)
            self._thread.join(1.0)
        remove(self._path)

    def abandon_in_child(self) -> None:
        """Let go of our sockets after a fork. A child that kept them would make a dead rank look alive."""
        self._never_free()
        descriptors = self._loop.intact_descriptors()
        with open(os.devnull) as nothing:
            for descriptor in descriptors:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)

    def _never_free(self) -> None:
        """Keep our sockets from being freed, which would close numbers that the job may have reused."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, self._loop, self._connections)))

    def _run(self) -> None:
        try:
            while not self._loop.is_closed():
                try:
                    self._serve()
                except DescriptorsLostError:
                    self._never_free()
                    self._loop.abandon()
                    if not self._stopping:
                        self._make_loop()  # The upkeep listens again.
        except Exception as error:
            failure.turn_off(error)

    def _serve(self) -> None:
        self._loop.call_soon(self._keep_up_regularly)
        self._loop.run_forever()
        self._stop_accepting()
        for connection in list(self._connections):
            connection.drop()
        self._loop.stop()
        self._loop.run_forever()  # One more round, in which the sockets close.
        self._loop.close()

    def _beat(self) -> None:
        if self._stopping:
            self._loop.call_soon(self._loop.stop)
        else:
            self._heartbeat()

    def _keep_up_regularly(self) -> None:
        self._loop.call_later(_UPKEEP_SECONDS, self._keep_up_regularly)
        self._keep_up()

    def _keep_up(self) -> None:
        for connection in list(self._connections):
            if time.monotonic() - connection.active_at > _IDLE_SECONDS:
                connection.drop()
        if not self._stopping:
            self._upkeep()

    def _accept(self) -> asyncio.Protocol:
        self._grpc = self._grpc or Server([self._service], codec=Codec())
        return _Connection(self._grpc._protocol_factory(), self._connections, self._loop)

    def _stop_accepting(self) -> None:
        if self._accepting and self._accepting.done() and not self._accepting.exception():
            self._accepting.result().close()


def _is_the_jobs(record: logging.LogRecord) -> bool:
    return not hidden_thread.is_current() and not announces_our_loop(record)


class _Connection(asyncio.Protocol):
    """Bounds what one peer can make the rank hold. grpclib itself would buffer a message of any size."""

    def __init__(self, protocol: H2Protocol, connections: set["_Connection"], loop: EventLoop) -> None:
        self._loop = loop
        self._protocol = protocol
        self._connections = connections
        self._transport: Any = None
        self._received = 0
        self.active_at = time.monotonic()

    def drop(self) -> None:
        self._connections.discard(self)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._loop.own(transport.get_extra_info("socket")._sock)
        if len(self._connections) >= _MOST_CONNECTIONS:
            min(self._connections, key=lambda connection: connection.active_at).drop()
        self._connections.add(self)
        self._protocol.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        if not self._protocol.processor.streams:
            self._received = 0
        self._received += len(data)
        if self._received > _MOST_BYTES_A_CONNECTION:
            self.drop()
        else:
            self._protocol.data_received(data)

    def pause_writing(self) -> None:
        """Drop the connection. Replies are tiny, so a full buffer means that the peer does not read them."""
        self.drop()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._protocol.connection_lost(error)
