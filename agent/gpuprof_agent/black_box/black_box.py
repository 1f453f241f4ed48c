"""Keep the rank's history up to date. Whatever goes wrong here costs the history and nothing else."""

import itertools
import os
import threading
import time
from dataclasses import replace

from gpuprof_agent import failure
from gpuprof_agent.black_box.departure import DepartureNotes
from gpuprof_agent.black_box.history_file import HistoryFile
from gpuprof_agent.black_box.last_word import LastWords
from gpuprof_agent.runtime import out_of_memory
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry import latest_notes
from gpuprof_agent.telemetry.page_writer import PageWriter
from gpuprof_protos.formats import history, history_files, page
from gpuprof_protos.formats.fate import Leaving
from gpuprof_protos.formats.page import Draft
from gpuprof_protos.formats.vitals import PHASES
from gpuprof_protos.system import cgroups, places

_RETRY_SECONDS = 60.0
# Reading the counter gives up the GIL three times.
_BEATS_BETWEEN_OOM_COUNTS = 10


class BlackBox:
    def __init__(self, steps: Steps, writer: PageWriter, token: str) -> None:
        self._steps, self._page = steps, writer
        self._data_dir = places.data_dir()
        self._path = history_files.folder_in(self._data_dir) / f"{token}{history_files.SUFFIX}"
        self._oom_counter = cgroups.oom_kill_counter()
        self._words = LastWords(steps)
        self._departure: DepartureNotes | None = None
        self._file: HistoryFile | None = None
        self._beats = self._recorded = 0
        self._retry_at = 0.0
        self._has_written_word = False
        self._oom_kills: int | None = None

    def start(self) -> None:
        with failure.ignoring(Exception):
            self._words.watch_exit_calls()
            # It runs before Python waits for the job's other threads, which can take for ever.
            threading._register_atexit(self._write_word, only_failure=True)  # type: ignore[attr-defined]
        with failure.ignoring(Exception):
            self._departure = DepartureNotes(self._page.counters, self._oom_counter)

    def beat(self, draft: Draft) -> None:
        """Add what has happened since the last heartbeat. For the agent's thread."""
        try:
            if file := self._usable_file():
                self._record(file, draft)
        except Exception:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if self._file:
                self._file.discard()
            self._file = None

    def close(self, draft: Draft) -> None:
        """Write the last word. The file stays open and locked, for the C library to write to."""
        if self._departure:
            self._departure.forget_python()
        self._write_word()
        # The page is that of the latest heartbeat, and the one before may show more of a hang.
        if self._file:
            self._file.reuse_last_slot()
        self.beat(draft)
        self._write_word()  # For a job that has ended before its first heartbeat.

    def abandon_in_child(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _usable_file(self) -> HistoryFile | None:
        if self._file and not self._file.is_usable():
            self._file.discard()
            self._file = None
        if self._file is None and time.monotonic() >= self._retry_at:
            self._file = self._create()
        return self._file

    def _create(self) -> HistoryFile:
        places.check_data_dir(self._data_dir, create=True)
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        history_files.sweep(self._path.parent, own=self._path)
        counter, keep_in = self._oom_counter, os.environ.get(history.KEEP_VARIABLE, "")
        file = HistoryFile(
            self._path,
            history.About(str(counter or ""), cgroups.identify(counter) if counter else "", keep_in),
        )
        if self._departure:
            self._departure.write_to(file.descriptor)
        self._beats = 0
        return file

    def _record(self, file: HistoryFile, draft: Draft) -> None:
        now, monotonic, revision = time.time(), time.monotonic(), self._page.revision
        contents = self._page.contents(only_counters=file.holds_page(revision))
        if self._beats % _BEATS_BETWEEN_OOM_COUNTS == 0:
            self._oom_kills = self._count_oom_kills()
        self._beats += 1
        file.add(self._new_steps(now - monotonic), self._reading(draft, now), monotonic)
        glimpses = [(at + now - monotonic, step, frame) for at, step, frame in latest_notes.glimpses]
        heard = self._departure.listen() if self._departure else []
        checksum = history.page_checksum(contents)
        beat = history.Beat(now, page.SIZE, checksum, file.full_blocks, glimpses, heard, self._oom_kills)
        file.write_beat(beat, contents, revision)

    def _new_steps(self, wall_offset: float) -> bytes:
        steps = self._steps
        recorded, self._recorded = self._recorded, steps.timed
        durations = steps.durations(recorded, self._recorded)
        after = self._recorded - len(durations)
        ends = steps.ends_between(after, self._recorded, wall_offset)
        numbers = itertools.count(steps.number_of(after + 1))
        return b"".join(map(history.STEP.pack, ends, numbers, durations))

    def _reading(self, draft: Draft, now: float) -> bytes:
        stats, captured = draft.stats, draft.vitals.captured_steps
        return history.READING.pack(
            now,
            self._steps.number,
            sum(stats.bucket_counts),
            stats.seconds_sum,
            max(captured[-1][0], 1) if captured else 0,
            draft.host_bytes,
            sum(gpu.allocated_bytes for gpu in stats.gpus),
            sum(gpu.reserved_bytes for gpu in stats.gpus),
            *(stats.phase_seconds or [0.0] * len(PHASES)),
        )

    def _count_oom_kills(self) -> int | None:
        return cgroups.read_oom_kills(self._oom_counter) if self._oom_counter else None

    def _write_word(self, *, only_failure: bool = False) -> None:
        """The first word stands, because cleaning up after it can fail in other ways."""
        with failure.ignoring(Exception):
            if self._has_written_word or not (self._file and self._file.is_usable()):
                return
            word = self._words.so_far()
            word = replace(word, oom_kills=self._count_oom_kills(), out_of_memory=out_of_memory.latest())
            if word.leaving != Leaving.FINISHED or not only_failure:
                self._file.write_section(history.LAST_WORD, word)
                self._has_written_word = True
                if out_of_memory.latest():  # Only now, since a launcher may not leave time for a snapshot.
                    out_of_memory.save_pending()
                    word = replace(word, out_of_memory=out_of_memory.latest())
                    self._file.write_section(history.LAST_WORD, word)
