"""What was last noted of the job's functions and recompilations, for a trace or the history to take along."""

import base64
import json
from collections import deque

from gpuprof_protos.formats.ledger import Notes

notes = Notes()
glimpses: deque[tuple[float, int, str]] = deque(maxlen=5)
"""The latest stack samples: each one's monotonic time, step and frame."""


def as_trace_metadata() -> str:
    """In base64, because Kineto rewrites the backslashes of its metadata."""
    return json.dumps(base64.b64encode(json.dumps(notes, default=vars).encode()).decode())
