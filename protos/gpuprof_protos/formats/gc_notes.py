"""The garbage collections of a window, which torch's profiler does not record.

They travel in the header of the rank's export, and the finisher turns them into ranges.
"""

from dataclasses import dataclass, field

VERSION = 1
KEY = "gpuprofCollections"
RANGE_NAME = "garbage collection"


@dataclass
class GcNotes:
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Each one's start and end, in nanoseconds since the epoch."""
    version: int = VERSION
