"""What was last noted of the job's steps and functions, for a trace or the history to take along."""

import base64
import json
from collections import deque
from dataclasses import replace

from gpuprof_protos.formats.ledger import ENTRY_RECORDS, WARM_UP_STEPS, Entry
from gpuprof_protos.formats.page import Draft

# Enough to fit time to work, and little of a summary's room.
_MOST_EARLIER = 48

draft = Draft()
glimpses: deque[tuple[float, int, str]] = deque(maxlen=5)
"""The latest stack samples: each one's monotonic time, step and frame."""


def as_trace_metadata() -> str:
    """In base64, because Kineto rewrites the backslashes of its metadata."""
    latest = draft
    text = json.dumps(replace(latest.notes, earlier=_earlier(latest), model=latest.vitals.work), default=vars)
    return json.dumps(base64.b64encode(text.encode()).decode())


def _earlier(latest: Draft) -> list[Entry]:
    return [
        each._replace(phases=tuple(round(seconds, 5) for seconds in each.phases))
        for each in ENTRY_RECORDS.unpack(latest.entries, _MOST_EARLIER, ENTRY_RECORDS.layout)
        if not each.compile_seconds and each.step >= latest.notes.first_step + WARM_UP_STEPS
    ]
