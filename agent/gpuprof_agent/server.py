"""The agent's one thread: gRPC on a unix socket, and the heartbeat.

grpclib is pure Python. grpcio's C core would crash the DataLoader workers that the job forks.
"""

import asyncio
import contextlib
import logging
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpclib.protocol import H2Protocol
from grpclib.server import Server

from gpuprof_agent import failure
from gpuprof_agent.service import AgentService, Codec
from gpuprof_protos.files import remove

HEARTBEAT_SECONDS = 1.0
_MOST_CONNECTIONS = 32
_MOST_BYTES_A_CONNECTION = 1 << 20
_IDLE_SECONDS = 60.0
_LIBRARY_LOGGERS = ("asyncio", "grpclib.server", "grpclib.protocol", "hpack.hpack", "hpack.table")


class AgentServer:
    def __init__(self, service: AgentService, path: Path, heartbeat: Callable[[], None]) -> None:
        self._service = service
        self._path = path
        self._heartbeat = heartbeat
        self._thread = threading.Thread(target=self._run, name="gpuprof-agent", daemon=True)
        # A job that logs at DEBUG must not get our HTTP/2 traffic, nor any job a stranger's garbage.
        for name in _LIBRARY_LOGGERS:
            logging.getLogger(name).addFilter(lambda record: record.thread != self._thread.ident)
        # An epoll set would be shared with forked children.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._loop.set_exception_handler(lambda loop, context: None)
        self._grpc: Server | None = None
        self._listener: socket.socket | None = None
        self._accepting: asyncio.Task[asyncio.Server] | None = None
        self._connections: set[_Connection] = set()

    def start(self) -> None:
        # The thread inherits this mask, so that signals keep going to the job's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def listen(self) -> None:
        """Bind the socket, or bind it anew. Call it before `start` or on the agent's thread."""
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
        self._listener = listener
        self._accepting = self._loop.create_task(
            self._loop.create_server(self._accept, sock=listener, backlog=_MOST_CONNECTIONS)
        )

    def is_reachable(self) -> bool:
        return os.access(self._path, os.F_OK)

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed already.
            self._loop.call_soon_threadsafe(self._loop.stop)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1.0)
        remove(self._path)

    def abandon_in_child(self) -> None:
        """A child that kept our sockets open would make a dead rank look alive."""
        sockets: list[Any] = [self._listener, *(connection.socket for connection in self._connections)]
        with open(os.devnull) as nothing:
            for descriptor in (item.fileno() for item in sockets if item):
                if descriptor >= 0:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)

    def _run(self) -> None:
        try:
            self._loop.call_soon(self._beat)
            self._loop.run_forever()
            self._stop_accepting()
            for connection in list(self._connections):
                connection.drop()
            self._loop.run_until_complete(asyncio.sleep(0))
            self._loop.close()
        except Exception as error:
            failure.turn_off(error)

    def _beat(self) -> None:
        self._loop.call_later(HEARTBEAT_SECONDS, self._beat)
        for connection in list(self._connections):
            if time.monotonic() - connection.active_at > _IDLE_SECONDS:
                connection.drop()
        failure.guarded(self._heartbeat)()

    def _accept(self) -> asyncio.Protocol:
        self._grpc = self._grpc or Server([self._service], codec=Codec())
        return _Connection(self._grpc._protocol_factory(), self._connections)

    def _stop_accepting(self) -> None:
        if self._accepting and self._accepting.done() and not self._accepting.exception():
            self._accepting.result().close()


class _Connection(asyncio.Protocol):
    """Bounds what one peer can make the rank hold. grpclib itself would buffer a message of any size."""

    def __init__(self, protocol: H2Protocol, connections: set["_Connection"]) -> None:
        self._protocol = protocol
        self._connections = connections
        self._transport: Any = None
        self._received = 0
        self.socket: Any = None
        self.active_at = time.monotonic()

    def drop(self) -> None:
        self._connections.discard(self)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self.socket = transport.get_extra_info("socket")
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
        """Replies are tiny, so a full buffer means that the peer does not read them."""
        self.drop()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._protocol.connection_lost(error)
