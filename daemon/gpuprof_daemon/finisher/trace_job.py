"""Check and compress one trace in a child process, at low priority and with capped memory."""

import contextlib
import hashlib
import multiprocessing
import os
import resource
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from gpuprof_analysis.finishing import TraceFacts, finish_trace
from gpuprof_protos.errors import FormatError, describe
from gpuprof_protos.files import private_opener, remove

_MEMORY_CAP_BYTES = 2 << 30
_NICENESS = 10


@dataclass(frozen=True)
class FinishedTrace:
    path: Path
    facts: TraceFacts
    size: int
    sha256: str


class TraceJob:
    def __init__(self, raw: Path, destination: Path) -> None:
        # The finisher has no threads, so forking is safe, and saves starting an interpreter.
        context = multiprocessing.get_context("fork")
        self.answer, answering = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(raw, destination, answering), daemon=True)
        self._process.start()
        answering.close()

    def result(self) -> FinishedTrace | str:
        """The trace, or why there is none. Blocks until `answer` is ready."""
        try:
            result: FinishedTrace | str = self.answer.recv()
        except EOFError:
            result = "the process that checks the trace died"
        self.stop()
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.answer.close()


def _work(raw: Path, destination: Path, answering: "Connection[FinishedTrace | str, None]") -> None:
    os.nice(_NICENESS)
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP_BYTES, _MEMORY_CAP_BYTES))
    temporary = destination.with_name(f".{destination.name}.tmp")
    answer: FinishedTrace | str
    try:
        answer = _finish(raw, temporary, destination)
    except FormatError as error:
        answer = f"torch wrote a trace that cannot be read: {error}"
    except OSError as error:
        answer = f"the trace could not be checked and stored: {describe(error)}"
    except MemoryError:
        answer = f"checking the trace took more than {_MEMORY_CAP_BYTES >> 30} GiB of memory"
    remove(temporary)
    answering.send(answer)


def _finish(raw: Path, temporary: Path, destination: Path) -> FinishedTrace:
    digest = hashlib.sha256()
    with raw.open("rb") as source, open(temporary, "w+b", opener=private_opener) as out:
        facts = finish_trace(source, out)
        size = out.tell()
        out.seek(0)
        while chunk := out.read(1 << 20):
            digest.update(chunk)
    temporary.replace(destination)
    return FinishedTrace(destination, facts, size, digest.hexdigest())
