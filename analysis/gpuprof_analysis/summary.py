"""What a profile says about one process's use of the GPU, whichever tool recorded it."""

from collections import Counter
from dataclasses import dataclass, field

TOP_KERNELS = 10


@dataclass(frozen=True)
class Kernel:
    name: str
    count: int
    total_us: float


@dataclass(frozen=True)
class NamedRange:
    name: str
    count: int
    total_us: float
    self_us: float
    """Less the ranges inside it on the same thread."""


@dataclass(frozen=True)
class Step:
    step: int
    host_us: float
    outside_ranges_us: float
    gpu_us: float
    """Kernels, copies and memsets that were launched during the step, whenever they ran."""


@dataclass
class Summary:
    """A figure that the file cannot give is None."""

    file: str
    format: str
    rank: int | None = None
    profiler_steps: int = 0
    kernel_count: int = 0
    kernel_time_us: float = 0.0
    memcpy_time_us: float | None = 0.0
    memset_time_us: float | None = 0.0
    span_us: float | None = None
    busy_us: float | None = None
    idle_us: float | None = None
    compute_us: float | None = None
    comm_us: float | None = None
    exposed_comm_us: float | None = None
    overlap_pct: float | None = None
    top_kernels: list[Kernel] = field(default_factory=list)
    ranges: list[NamedRange] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    why_no_kernels: str | None = None


class Totals:
    """Adds device activity up in whole nanoseconds."""

    def __init__(self) -> None:
        self.memcpy_ns = self.memset_ns = 0
        self._kernel_ns: Counter[str] = Counter()
        self._kernel_counts: Counter[str] = Counter()

    def add_kernel(self, name: str, count: int, nanoseconds: int) -> None:
        self._kernel_ns[name] += nanoseconds
        self._kernel_counts[name] += count

    def fill(self, summary: Summary) -> None:
        summary.kernel_count = self._kernel_counts.total()
        summary.kernel_time_us = self._kernel_ns.total() / 1000
        summary.memcpy_time_us, summary.memset_time_us = self.memcpy_ns / 1000, self.memset_ns / 1000
        ranked = sorted(self._kernel_ns.items(), key=lambda item: (-item[1], item[0]))[:TOP_KERNELS]
        summary.top_kernels = [Kernel(name, self._kernel_counts[name], ns / 1000) for name, ns in ranked]


class Union:
    """The time that intervals cover. Add them in order of their starts."""

    def __init__(self) -> None:
        self.length = 0
        self.end = -(2**63)

    def add(self, start: int, end: int) -> None:
        if end > self.end:
            self.length += end - (start if start > self.end else self.end)
            self.end = end


class Timeline:
    """Busy, idle and overlapped time. Add device events in order of their starts."""

    def __init__(self) -> None:
        self._first_start: int | None = None
        self._busy, self._kernels, self._compute, self._comm = Union(), Union(), Union(), Union()

    def add(self, start: int, end: int, is_communication: bool | None) -> None:
        """`is_communication` is None for a copy or a memset."""
        if self._first_start is None:
            self._first_start = start
        self._busy.add(start, end)
        if is_communication is not None:
            self._kernels.add(start, end)
            (self._comm if is_communication else self._compute).add(start, end)

    def fill(self, summary: Summary) -> None:
        span = 0 if self._first_start is None else self._busy.end - self._first_start
        comm, exposed = self._comm.length, self._kernels.length - self._compute.length
        summary.span_us, summary.busy_us = span / 1000, self._busy.length / 1000
        summary.idle_us = (span - self._busy.length) / 1000
        summary.compute_us, summary.comm_us = self._compute.length / 1000, comm / 1000
        summary.exposed_comm_us = exposed / 1000
        summary.overlap_pct = round(100 * (comm - exposed) / comm, 4) if comm else None


def is_communication(kernel_name: str) -> bool:
    return "nccl" in kernel_name.lower() or "rccl" in kernel_name.lower()
