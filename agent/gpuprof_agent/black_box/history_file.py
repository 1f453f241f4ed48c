"""The rank's history file. It is never mapped, because a full disk or a truncation would then be fatal."""

import contextlib
import fcntl
import math
import os
from pathlib import Path

from gpuprof_agent.runtime.descriptors import identity_of, status_if_same
from gpuprof_protos.formats import history
from gpuprof_protos.formats.history import Ring
from gpuprof_protos.formats.page import Section
from gpuprof_protos.system.files import private_opener, remove


class HistoryFile:
    """Any method can raise OSError, after which the file should be discarded."""

    def __init__(self, path: Path, about: history.About) -> None:
        self._path = path
        self._temporary: Path | None = path.with_suffix(".tmp")
        self.descriptor = private_opener(self._temporary, os.O_RDWR | os.O_CREAT)
        self._identity = identity_of(self.descriptor)
        self.full_blocks = [0] * len(history.RINGS)
        self._open_blocks = [b""] * len(history.RINGS)
        self._encoded_blocks = [_filled(ring.open_block, b"") for ring in history.RINGS]
        self._added_at = [-math.inf] * len(history.RINGS)
        self._beats = 0
        self._page_revisions: list[int | None] = [None] * len(history.SLOT_OFFSETS)
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Written now, so that there is room for the last word when the disk has filled up.
            self._write(
                history.HEADER.pack(history.MAGIC, history.VERSION).ljust(history.RINGS_OFFSET, b"\0"), 0
            )
            os.ftruncate(self.descriptor, history.SIZE)
            self.write_section(history.ABOUT, about)
        except OSError:
            self.discard()
            raise

    def is_usable(self) -> bool:
        """False if it has been deleted, or if the job has closed our descriptor and may have reused it."""
        return bool((info := self._status()) and info.st_nlink)

    def add(self, steps: bytes, reading: bytes, now: float) -> None:
        for index, ring in enumerate(history.RINGS):
            if now - self._added_at[index] >= ring.spacing_seconds:
                self._added_at[index] = now
                self._append(index, ring, steps if ring is history.STEP_RING else reading)

    def holds_page(self, revision: int) -> bool:
        """Whether the next beat needs only the start of the page, with its counters."""
        return self._page_revisions[self._beats % 2] == revision

    def write_beat(self, beat: history.Beat, page: bytes, revision: int | None = None) -> None:
        slot = [_filled(history.BEAT, beat), *self._encoded_blocks, page]
        self._write(b"".join(slot), history.SLOT_OFFSETS[self._beats % 2])
        self._page_revisions[self._beats % 2] = revision
        self._beats += 1
        if self._temporary:  # Named only now, or it would pass for a damaged one.
            self._temporary.replace(self._path)
            self._temporary = None

    def reuse_last_slot(self) -> None:
        """Have the next beat replace the latest, and spare the one before."""
        self._beats += 1

    def write_section(self, section: Section, value: object) -> None:
        self._write(section.encode(value), section.offset)

    def close(self) -> None:
        if self._status():
            os.close(self.descriptor)
        self.descriptor = -1

    def discard(self) -> None:
        """Remove it. A history that has stopped short would make a live rank look killed."""
        self.close()
        remove(self._temporary or self._path)

    def _append(self, index: int, ring: Ring, records: bytes) -> None:
        records = self._open_blocks[index] + records
        size = history.BLOCK_PAYLOAD - history.BLOCK_PAYLOAD % ring.record.size
        while len(records) >= size:
            with contextlib.suppress(OSError):  # On a full disk. The reader counts the missing blocks.
                self.write_section(ring.block(self.full_blocks[index]), records[:size])
            self.full_blocks[index] += 1
            records = records[size:]
        self._open_blocks[index], self._encoded_blocks[index] = records, _filled(ring.open_block, records)

    def _write(self, data: bytes, offset: int) -> None:
        if os.pwrite(self.descriptor, data, offset) < len(data):
            raise OSError("the write was cut short")

    def _status(self) -> os.stat_result | None:
        return status_if_same(self.descriptor, self._identity)


def _filled(section: Section, value: object) -> bytes:
    return section.encode(value).ljust(section.size, b"\0")
