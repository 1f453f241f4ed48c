"""Note when garbage was collected during a window."""

import json
import time

from gpuprof_agent.runtime import gc_clock
from gpuprof_protos.formats.gc_notes import GcNotes

_MOST_KEPT = 20_000


class GcLog:
    def __init__(self) -> None:
        self._notes = GcNotes()
        self._has_begun = False

    def at_boundary(self) -> None:
        offset_ns, spans = time.time_ns() - time.monotonic_ns(), self._notes.spans
        for _ in range(len(gc_clock.spans_ns)):
            length, start = gc_clock.spans_ns.popleft()
            if self._has_begun and len(spans) < _MOST_KEPT:
                spans.append((start + offset_ns, start + offset_ns + length))
        self._has_begun = True

    def as_json(self) -> str:
        """The collections of the steps that have ended."""
        return json.dumps(vars(self._notes))
