"""The layout of a rank's stats page. docs/formats.md describes it."""

import json
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuprof_protos.errors import FormatError, check_version
from gpuprof_protos.formats.ledger import Entry, Notes, Pause, Sighting
from gpuprof_protos.formats.memory_log import DeviceRoom
from gpuprof_protos.formats.numbering import FROM_START, Milestones
from gpuprof_protos.formats.outcome import Outcome, Recovery
from gpuprof_protos.formats.vitals import Sample, Vitals

VERSION = 1
SIZE = 81920
# All that metrics and `list` need. The vitals follow.
CORE_SIZE = 16384
OPEN_ENDED = 2**62
MAGIC = b"GPUPROFS"
LIVE_NAME = "gpuprof-page"

# Each names a module in the agent's telemetry/signals, and in CamelCase its class. They fill a `Draft` in
# this order, so one may read what an earlier one has set.
SIGNALS = (
    "gpu_memory",
    "memory",
    "out_of_memory",
    "step_times",
    "collectives",
    "phases",
    "history",
    "functions",
    "compiles",
    "ledger",
    "milestones",
    "hangs",
)

_HEADER = struct.Struct("<8sIi16sI")
_SECTION_HEADER = struct.Struct("<II")
_JSON = json.JSONEncoder(default=vars, ensure_ascii=False, check_circular=False, separators=(",", ":"))

COUNTERS_OFFSET = 64
COUNTERS = struct.Struct("=5q")
BOUNDARIES, STEP_OFFSET, LAST_STEP_NS, HEARTBEAT_NS, WALL_OFFSET_NS = range(5)

# Upper bounds, in seconds, of the step-time histogram's buckets. The last bucket has none.
STEP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)


class Header(NamedTuple):
    live_descriptor: int
    token: str
    job_checksum: int


@dataclass(frozen=True)
class Identity:
    job_id: str
    launch_id: str
    """Tells apart two launches that were given the same job id."""
    attempt: int
    rank: int
    world_size: int
    has_process_group: bool
    host: str
    pid: int
    started_at: float
    data_dir: str
    torch_version: str
    agent_version: str
    profiler: str = ""
    """The CUDA profiler that is attached from outside, if any."""
    nsys_session: str = ""
    nsys_reports: str = ""
    """Under `run --nsys`, when reports are written: `sync`, after each window, or `deferred`, at exit."""
    local_size: int = 0
    """How many ranks the launcher starts on this node, or 0 if it does not say."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class GroupProgress:
    group: str
    """The backend, and the group's place among those that this rank has made."""
    queued: int
    finished: int


@dataclass(frozen=True)
class OutOfMemory:
    """The latest time that torch's allocator could not get memory on a GPU. The job may have gone on."""

    at: float
    step: int
    """The last that had ended."""
    count: int
    """How many such errors the rank has had, with this one."""
    device: int
    asked_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    snapshot: str = ""
    """The name of this error's snapshot in the `history` folder of the data directory, once it is saved."""


@dataclass
class Stats:
    """What metrics and `list` show. A field's default stands for "not known", as from an older agent."""

    step_seconds: float = 0.0
    """The median of recent steps, or 0 while unknown."""
    bucket_counts: list[int] = field(default_factory=list)
    seconds_sum: float = 0.0
    gpus: list[Gpu] = field(default_factory=list)
    off_reason: str = ""
    phase_seconds: list[float] = field(default_factory=list)
    groups: list[GroupProgress] = field(default_factory=list)
    queued_steps: int = 0
    """The most steps by which the host has lately been ahead of its GPU."""
    failed_signals: dict[str, str] = field(default_factory=dict)
    """Each one's error. Its fields have their defaults."""
    numbering: str = FROM_START
    milestones: Milestones = field(default_factory=dict)
    out_of_memory: OutOfMemory | None = None


@dataclass(frozen=True)
class WindowStatus:
    capture_id: str = ""
    phase: str = ""
    """Empty, `armed`, `recording` or `saving`."""
    started_at_boundary: int = 0
    outcome: Outcome | None = None
    recovery: Recovery | None = None


class Section(NamedTuple):
    """A checksummed payload, so that a reader notices a torn or damaged one."""

    offset: int
    size: int

    def encode(self, value: object) -> bytes:
        payload = value if isinstance(value, bytes) else _as_json(value)
        if _SECTION_HEADER.size + len(payload) > self.size:
            raise FormatError(f"{type(value).__name__} does not fit in the stats page")
        return _SECTION_HEADER.pack(len(payload), zlib.crc32(payload)) + payload

    def payload(self, page: bytes) -> bytes:
        length, checksum = _SECTION_HEADER.unpack_from(page, self.offset)
        start = self.offset + _SECTION_HEADER.size
        payload = page[start : start + length]
        if zlib.crc32(payload) != checksum:
            raise FormatError("it is damaged")
        return payload


IDENTITY = Section(128, 8064)
STATS = Section(8192, 4096)
WINDOW = Section(12288, 4096)
VITALS = Section(16384, 11264)
SAMPLES = Section(27648, 3072)
SPANS = Section(30720, 14336)
ENTRIES = Section(45056, 16384)
NOTES = Section(61440, 12288)
MEMORY = Section(73728, 8192)
FOR_DIAGNOSIS = (VITALS, SAMPLES, SPANS, ENTRIES, NOTES, MEMORY)
"""An older agent's page ends after one of these."""
# The rest of the notes' section is for their other fields.
_MOST_BYTES_OF_LINES = 8000
_NO_DEVICE = DeviceRoom()

Lines = list[tuple[tuple[str, int], float]]
"""Lines of the job's own code, each with its phase and the seconds for which it was seen."""


@dataclass
class Draft:
    """What one heartbeat publishes, as the signals fill it in."""

    stats: Stats = field(default_factory=Stats)
    vitals: Vitals = field(default_factory=Vitals)
    samples: bytes = b""
    spans: bytes = b""
    entries: bytes = b""
    notes: Notes = field(default_factory=Notes)
    memory: bytes = b""
    # The rest is not published. It is what signals hand to later ones.
    typical_seconds: float = 0.0
    host_bytes: int = 0
    device_bytes: int = 0
    retries: int = 0
    device_room: DeviceRoom = _NO_DEVICE
    new_samples: list[Sample] = field(default_factory=list)
    measured: list[Entry] = field(default_factory=list)
    pauses: dict[int, Pause] = field(default_factory=dict)
    compile_seconds: dict[int, float] = field(default_factory=dict)
    slow_steps: list[int] = field(default_factory=list)
    lines_of: Callable[[int, float], Lines] = field(default=lambda step, step_seconds: [])
    _bytes_of_lines: int = 0

    def add_sightings(self, step: int, lines: Lines) -> None:
        locations = self.notes.locations
        for (location, phase), seconds in lines:
            is_new = bool(location) and location not in locations
            self._bytes_of_lines += 32 + (len(_as_json(location)) if is_new else 0)
            if self._bytes_of_lines < _MOST_BYTES_OF_LINES:
                locations += [location] * is_new
                index = locations.index(location) if location else -1
                self.notes.sightings.append(Sighting(step, index, phase, round(seconds, 3)))

    def encode(self) -> dict[int, bytes]:
        """Each section's offset and bytes. Raises FormatError if one does not fit."""
        vitals = self.vitals
        try:
            described = VITALS.encode(vitals)
        except FormatError:  # A stack of very long names can overfill it.
            described = VITALS.encode(replace(vitals, stall=vitals.stall and replace(vitals.stall, stack=[])))
        others = (
            (STATS, self.stats),
            (SAMPLES, self.samples),
            (SPANS, self.spans),
            (ENTRIES, self.entries),
            (NOTES, self.notes),
            (MEMORY, self.memory),
        )
        return {VITALS.offset: described} | {
            section.offset: section.encode(value) for section, value in others
        }


def _as_json(value: object) -> bytes:
    return _JSON.encode(value).encode(errors="replace")


def encode_header(live_descriptor: int, token: str, job_id: str) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, live_descriptor, token.encode(), zlib.crc32(job_id.encode()))


def decode_header(page: bytes) -> Header:
    if len(page) < _HEADER.size or not page.startswith(MAGIC):
        raise FormatError("it is not a stats page")
    _, version, live_descriptor, token, job_checksum = _HEADER.unpack_from(page)
    check_version(version, VERSION)
    if len(page) < CORE_SIZE:
        raise FormatError("it is cut short")
    return Header(live_descriptor, token.rstrip(b"\0").decode(errors="replace"), job_checksum)
