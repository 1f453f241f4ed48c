"""What was last noted of the job's functions and recompilations, for a trace or the history to take along."""

import base64
import json
from collections import deque
from dataclasses import replace

from gpuprof_protos.formats.ledger import ENTRY_RECORDS, WARM_UP_STEPS, Entry, Notes

# Enough to fit time to work, and little of a summary's room.
_MOST_EARLIER = 48

notes = Notes()
entries = b""
glimpses: deque[tuple[float, int, str]] = deque(maxlen=5)
"""The latest stack samples: each one's monotonic time, step and frame."""


def as_trace_metadata() -> str:
    """In base64, because Kineto rewrites the backslashes of its metadata."""
    text = json.dumps(replace(notes, earlier=_earlier()), default=vars)
    return json.dumps(base64.b64encode(text.encode()).decode())


def _earlier() -> list[Entry]:
    return [
        each._replace(phases=tuple(round(seconds, 5) for seconds in each.phases))
        for each in ENTRY_RECORDS.unpack(entries, _MOST_EARLIER, ENTRY_RECORDS.layout)
        if each.work and not each.compile_seconds and each.step >= notes.first_step + WARM_UP_STEPS
    ]
