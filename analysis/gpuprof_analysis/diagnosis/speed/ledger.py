"""What the engine is given about each rank, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuprof_protos.formats.finding import Finding
from gpuprof_protos.formats.ledger import COMPILE, Notes
from gpuprof_protos.formats.vitals import Span

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

COLUMNS = COMPILE + 1


@dataclass
class Ledger:
    """Where one rank's time went, step by step. The arrays have a row for each of `steps`, which ascend."""

    rank: int
    steps: Ints
    times: Floats
    """The seconds of each phase, and then of compiling. A row adds up to its step's wall time."""
    work: Floats
    """In any unit that is the same for all ranks, or 0 if unknown."""
    passes: Floats
    pauses: Ints
    model: str = ""
    """The same on ranks that do the same work."""
    first_step: int = 1
    """The first that this process took."""
    has_phases: bool = True
    """Without them there is only its history."""
    on_gpu: bool = False
    hides_waits: bool = False
    marks_forward: bool = True
    """False if the forward phase also holds the code around the model."""
    cpu_delay: float = 0.0
    """The seconds of a recent step for which it could have run, but had no CPU."""
    doubt: float = 0.0
    """The seconds of a step that scheduling could account for, where that delay was not measured."""
    host_gc: float = 0.0
    """The seconds of a usual step's garbage collection, whether or not a GPU's queue hides them."""
    notes: Notes = field(default_factory=Notes)
    history: Callable[[], Sequence[Span]] = field(default=tuple)


def a_few(ledgers: Sequence[Ledger], most: int) -> Sequence[Ledger]:
    """No more than so many, spread evenly over the ranks."""
    return ledgers[:: 1 + len(ledgers) // most]


@dataclass
class SpeedFinding(Finding):
    """Its `advice` is a clause that says how to change the job, or is empty."""

    phase: str | None = None
    rotating: bool = False
    since_step: int | None = None
    healthy_peer: int | None = None
    slow_steps: list[int] = field(default_factory=list)


@dataclass
class Account:
    findings: list[SpeedFinding] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    """Why the ledgers do not cover the time. With any of these, the job cannot be called healthy."""
    newly_late: set[int] = field(default_factory=set)
    """The ranks that have been late for too few steps to be judged."""
    has_unpriced_work: bool = False
    """The ranks' batches are uneven, at a cost that is not yet known."""
    doubted: SpeedFinding | None = None
    """A finding that the noise leaves in doubt, and that a rise in step time would bear out."""
    suspected: SpeedFinding | None = None
    """In a recording without findings, a large loss that more steps would confirm or clear."""
    needs_capture: bool = False
    """A capture would show what is unseen, and waiting would not."""
    is_in_spell: bool = False
    """The latest steps are slow for a cause that comes and goes, and has its finding."""
    remarks: list[str] = field(default_factory=list)
    pause_shares: dict[str, float] = field(default_factory=dict)
    slow_seconds: dict[int, float] = field(default_factory=dict)
    """What each rare slow step or pause took beyond a usual step."""
    mean_step_seconds: float | None = None
