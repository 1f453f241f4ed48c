"""The ledger in a stats page: where each recent or slow step's time went, and in which function."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuprof_protos.formats.numbering import Milestones
from gpuprof_protos.formats.vitals import PHASES, Amount, Count, Records

VERSION = 1
# Ten seconds' worth of steps of 40 ms. Shorter steps are not all measured.
MOST_RECENT = 256
MOST_SLOW = 40
WARM_UP_STEPS = 10
"""A process's first steps fill caches, pick kernels and compile."""
SLOW_FACTOR = 2
"""A step that takes this many times the usual is slow. Jitter alone hardly ever doubles a step."""
COMPILE = len(PHASES)
"""The phase of a sighting inside torch.compile. The others are those of `PHASES`."""
SYNC, SYNC_IN_MODEL = COMPILE + 1, COMPILE + 2
"""Those of a sighting in a call that waits for the GPU, such as `item`."""
TRACE_KEY = "gpuprofNotes"
"""Under this key a captured trace holds its rank's notes, as JSON in base64."""
ESTIMATED = -1
"""Stands for an entry's `passes` where only its wall time was measured."""


class Pause(enum.IntEnum):
    """Work that a job means to do between steps."""

    NONE = 0
    EVALUATION = 1
    CHECKPOINT = 2


class Entry(NamedTuple):
    """One step of one rank."""

    step: Count
    work: Amount
    """The elements in its batches, or 0 if those were not seen."""
    passes: Amount
    """How many backward passes it held: its microbatches."""
    pause: Amount
    compile_seconds: Amount
    """These are also inside the phases."""
    phases: tuple[float, ...]


class Sighting(NamedTuple):
    """Time for which stack samples found the training thread at one line of the job's own code."""

    step: int
    """A slow step, or 0 for the latest other steps together."""
    location: int
    """An index into `Notes.locations`, or -1 if no frame was the job's own or the collector ran unasked."""
    phase: int
    seconds: float
    """In a slow step, 0 if the samples may have found the usual work before or after its delay."""


@dataclass
class Recompilation:
    count: int
    location: str
    """Of the function that was compiled again most recently."""
    guard: str


ENTRY_RECORDS = Records(Entry)


@dataclass
class Notes:
    """What goes with the entries."""

    layout: str = ENTRY_RECORDS.layout
    first_step: int = 1
    """The first that this process took."""
    locations: list[str] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    sampled_seconds: float = 0.0
    """The time that all samples of the latest steps stand for, listed or not."""
    samples: int = 0
    upstream: int | None = None
    """The rank from which this one receives before it sends anything in a step, as a pipeline's stages do."""
    receives_all_first: bool = False
    """It has an upstream, and receives nothing once its first backward pass of a step has begun."""
    is_routed: bool = False
    """Its work includes what all-to-alls bring it, as a router sends tokens to experts."""
    recompilation: Recompilation | None = None
    host_paced_seconds: float = 0.0
    """The length of a usual step's phases at whose end the GPU had run out of work."""
    milestones: Milestones = field(default_factory=dict)
    """The latest, and those on either side of slow steps."""
    work_levels: list[tuple[int, float]] = field(default_factory=list)
    """Each time that the mean work changed lately: the step by which it had, and the new mean."""
    earlier: list[Entry] = field(default_factory=list)
    """Only in a trace: the last steps that were measured before its window."""
    model: str = ""
    """Only in a trace: the `work` of the rank's vitals, which is the same on its peers."""
    version: int = VERSION
