"""The rank's stats page: live in sealed memory, and copied to a file by the agent's thread.

The rank never maps the file, because anyone who truncated it would kill the job with SIGBUS.
"""

import ctypes
import fcntl
import mmap
import os
import time
from pathlib import Path

from gpuprof_agent.runtime.descriptors import identity_of, status_if_same
from gpuprof_protos.formats import page
from gpuprof_protos.formats.page_files import page_path
from gpuprof_protos.system.files import private_opener, remove

_CLOCK_STEP_NS = 10_000_000
# From linux/memfd.h and linux/fcntl.h. conda's Python is built without these names, and without memfd_create.
_CLOEXEC_AND_ALLOW_SEALING, _ADD_SEALS, _SEAL_AGAINST_SHRINKING = 3, 1033, 2


class PageWriter:
    def __init__(self, runtime_dir: Path, token: str) -> None:
        self._path = page_path(runtime_dir, token)
        self._token = token
        self._live_descriptor = _sealed_memory()
        self._memory = mmap.mmap(self._live_descriptor, page.SIZE)
        self._file: int | None = None
        self._file_id = (0, 0)
        self.revision = self._copied_revision = 0
        """Grows whenever anything but the counters has changed."""
        counters_end = page.COUNTERS_OFFSET + page.COUNTERS.size
        self.counters = memoryview(self._memory)[page.COUNTERS_OFFSET : counters_end].cast("q")
        self.write(page.Draft())
        self.write_window(page.WindowStatus())

    def write_identity(self, identity: page.Identity) -> None:
        self._write(0, page.encode_header(self._live_descriptor, self._token, identity.job_id))
        self._write(page.IDENTITY.offset, page.IDENTITY.encode(identity))

    def write(self, draft: page.Draft) -> None:
        for offset, data in draft.encode().items():
            self._write(offset, data)
        self.write_heartbeat()

    def write_heartbeat(self) -> None:
        now = self.counters[page.HEARTBEAT_NS] = time.monotonic_ns()
        # Moved only when the wall clock is set, so that a past step's timestamp stays the same.
        offset = time.time_ns() - now
        if abs(offset - self.counters[page.WALL_OFFSET_NS]) > _CLOCK_STEP_NS:
            self.counters[page.WALL_OFFSET_NS] = offset

    def write_window(self, status: page.WindowStatus) -> None:
        self._write(page.WINDOW.offset, page.WINDOW.encode(status))

    def _write(self, offset: int, data: bytes) -> None:
        self._memory[offset : offset + len(data)] = data
        self.revision += 1

    def contents(self, *, only_counters: bool = False) -> bytes:
        return self._memory[: page.IDENTITY.offset if only_counters else page.SIZE]

    def has_file(self) -> bool:
        return bool((info := self._file_info()) and info.st_nlink)

    def copy_to_file(self) -> None:
        """Bring the file up to date. Raises FileNotFoundError if there is none yet or it has been deleted."""
        info = self._file_info()
        if self._file is None or info is None or not info.st_nlink:
            raise FileNotFoundError(self._path)
        revision = self.revision
        is_current = revision == self._copied_revision and info.st_size == page.SIZE
        os.pwrite(self._file, self.contents(only_counters=is_current), 0)
        self._copied_revision = revision

    def create_file(self) -> None:
        """Make the file. It is locked and filled before it is named, or it would pass for a dead rank's."""
        temporary = self._path.with_suffix(".tmp")
        descriptor = private_opener(temporary, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(descriptor, self._memory[:], 0)
            temporary.replace(self._path)
        except OSError:
            os.close(descriptor)
            remove(temporary)
            raise
        self.close_file()
        self._file, self._file_id = descriptor, identity_of(descriptor)

    def close_file(self) -> None:
        if self._file is not None and self._file_info():
            os.close(self._file)
        self._file = None

    def _file_info(self) -> os.stat_result | None:
        return None if self._file is None else status_if_same(self._file, self._file_id)


def _sealed_memory() -> int:
    """Make memory that nobody can shrink. Without memfd it gives -1, and readers see only the file's copy."""
    try:
        descriptor: int = ctypes.CDLL(None).memfd_create(page.LIVE_NAME.encode(), _CLOEXEC_AND_ALLOW_SEALING)
        os.ftruncate(descriptor, page.SIZE)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_AGAINST_SHRINKING)
    except (AttributeError, OSError):
        return -1
    return descriptor
