"""An asyncio loop that can share a process with any job, even one that closes all its descriptors."""

import asyncio
import contextlib
import logging
import os
import select
import selectors
import socket
import time
from typing import Any, Protocol, cast

from gpuprof_agent.runtime import hidden_thread

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class DescriptorsLostError(Exception):
    """The job has closed a socket of ours, and its number may now be one of the job's files."""


class Sampling(Protocol):
    @property
    def sample_seconds(self) -> float:
        """The mean gap that it wants between samples. It also gets one before each timer."""

    def sample(self, late_seconds: float) -> None: ...


class EventLoop(asyncio.SelectorEventLoop):
    def __init__(self, sampling: Sampling | None) -> None:
        self._files: dict[socket.socket, tuple[int, int] | None] = {}
        super().__init__(_CheckingSelector(self, sampling))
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


def _file_of(owned: socket.socket) -> tuple[int, int] | None:
    try:
        info = os.fstat(owned.fileno())
    except OSError:
        return None
    return info.st_dev, info.st_ino


class _CheckingSelector(selectors.PollSelector):
    """A selector that notices when the job has closed one of our sockets.

    Not epoll, whose set would be shared with forked children.
    """

    # gevent's would run greenlets on our thread, and crash when the job's stacks are read from one.
    _selector_cls = staticmethod(hidden_thread.unpatched(select, "poll").poll)

    def __init__(self, loop: EventLoop, sampling: Sampling | None) -> None:
        super().__init__()
        self._loop, self._sampling = loop, sampling
        self._samples, self._sampled_at = 0, time.monotonic()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """Wait, and take the samples that fall due meanwhile.

        A timer would run them only after several calls that give up the GIL, and so never in the middle of
        the job's Python.
        """
        if self._sampling and timeout:
            ready = self._sample_until(time.monotonic() + timeout, self._sampling)
        else:
            ready = super().select(timeout)
        if self._loop.has_lost_descriptors():
            raise DescriptorsLostError
        return ready

    def _sample_until(self, deadline: float, sampling: Sampling) -> list[tuple[selectors.SelectorKey, int]]:
        while True:
            # Uneven gaps, so that samples cannot fall in step with the job.
            gap = sampling.sample_seconds * (0.5 + self._samples * _GOLDEN_RATIO % 1)
            now = time.monotonic()
            due = min(deadline, max(self._sampled_at + gap, now))
            ready = super().select(due - now)
            if (now := time.monotonic()) >= due:
                sampling.sample(now - due)
                self._samples, self._sampled_at = self._samples + 1, now
            if ready or now >= deadline:
                return ready
