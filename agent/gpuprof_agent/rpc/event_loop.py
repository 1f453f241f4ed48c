"""An asyncio loop that can share a process with any job, even one that closes all its descriptors."""

import asyncio
import contextlib
import logging
import math
import os
import select
import selectors
import socket
import time
from typing import Any, cast

from gpuprof_agent.rpc.pulse import Pulse
from gpuprof_agent.runtime import hidden_thread
from gpuprof_agent.runtime.descriptors import FileIdentity, identity_of


class DescriptorsLostError(Exception):
    """The job has closed a socket of ours, and its number may now be one of the job's files."""


class EventLoop(asyncio.SelectorEventLoop):
    def __init__(self, pulse: Pulse) -> None:
        self._files: dict[socket.socket, FileIdentity | None] = {}
        super().__init__(_CheckingSelector(self, pulse))
        self.set_debug(False)
        self.set_exception_handler(lambda loop, context: None)
        # Unnamed tasks would use up the numbers of the job's own.
        self.set_task_factory(lambda loop, work, **_: asyncio.Task(work, loop=loop, name="gpuprof"))
        wake_up: Any = self
        self.own(wake_up._ssock)
        self.own(wake_up._csock)

    def own(self, owned: socket.socket) -> None:
        """Remember which file the socket is, until it is closed."""
        # Replaced whole, because other threads read it.
        still_open = {each: file for each, file in self._files.items() if each.fileno() >= 0}
        self._files = still_open | {owned: _file_of(owned)}

    def has_callbacks(self) -> bool:
        return bool(cast("Any", self)._ready)

    def has_lost_descriptors(self) -> bool:
        return any(_file_of(each) != file and each.fileno() >= 0 for each, file in self._files.items())

    def intact_descriptors(self) -> list[int]:
        return [each.fileno() for each, file in self._files.items() if file and _file_of(each) == file]

    def abandon(self) -> None:
        """Close the loop without using any descriptor that is no longer ours."""
        intact = self.intact_descriptors()
        for each in self._files:
            if (descriptor := each.detach()) in intact:
                os.close(descriptor)
        for task in asyncio.all_tasks(self):
            with contextlib.suppress(Exception):  # One that never ran would warn when it is freed.
                cast("Any", task.get_coro()).close()
        asyncio.BaseEventLoop.close(self)


def announces_our_loop(record: logging.LogRecord) -> bool:
    """Whether the log record is asyncio's about the agent's event loop.

    asyncio logs each new loop's selector, on the thread that makes the loop.
    """
    return record.args == (_CheckingSelector.__name__,)


def _file_of(owned: socket.socket) -> FileIdentity | None:
    try:
        return identity_of(owned.fileno())
    except OSError:
        return None


class _CheckingSelector(selectors.PollSelector):
    """A selector that notices when the job has closed one of our sockets.

    Not epoll, whose set would be shared with forked children.
    """

    # gevent's would run greenlets on our thread, and crash when the job's stacks are read from one.
    _selector_cls = staticmethod(hidden_thread.unpatched(select, "poll").poll)

    def __init__(self, loop: EventLoop, pulse: Pulse) -> None:
        super().__init__()
        self._loop, self._pulse = loop, pulse

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """Wait until the loop has something to do, and keep the pulse going meanwhile.

        The loop's timers run only after several calls that give up the GIL, so a sample taken by one would
        never fall in the middle of the job's Python.
        """
        pulse, now = self._pulse, time.monotonic()
        deadline = math.inf if timeout is None else now + timeout
        while True:
            due = max(pulse.due, now)
            ready = super().select(min(due, deadline) - now)
            if (now := time.monotonic()) >= due:
                pulse.tick(now, now - due)
                now = time.monotonic()
            if ready or now >= deadline or self._loop.has_callbacks():
                break
        if self._loop.has_lost_descriptors():
            raise DescriptorsLostError
        return ready
