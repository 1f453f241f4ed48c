"""Read a trace into columns of numbers: some 20 bytes for each event that matters."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuprof_analysis.traces.collective_calls import Call, CallReader
from gpuprof_analysis.traces.events import Instant, Slice, decode, decode_loosely
from gpuprof_analysis.traces.intervals import Flags, Intervals, Ints
from gpuprof_analysis.traces.roles import Layer, Role, classify
from gpuprof_analysis.traces.stream import TraceStream
from gpuprof_analysis.traces.times import INVALID, all_nanoseconds
from gpuprof_protos.errors import FormatError

MAX_EVENTS = 200_000_000
MAX_NAME_BYTES = 512 << 20

# 104 days. Durations are added up as doubles, which are exact below this.
_LONGEST_NS = 2**53
_BYTES_TO_KEEP_A_NAME = 300
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SITE, _START, _DURATION = attrgetter("cat", "name", "pid", "tid"), attrgetter("ts"), attrgetter("dur")
_CORRELATION = attrgetter("args.correlation")
_ALLOCATION = attrgetter("args.device_type", "args.allocated", "args.reserved")

Row = tuple[str, str]
"""A pid and a tid. Old traces write one thread both as a number and as a string."""


@dataclass(frozen=True)
class Table:
    """Events in the order of the file."""

    starts: Ints
    ends: Ints
    sites: NDArray[np.int32]
    correlations: Ints
    """Empty except for device events and calls."""

    def covered(self, chosen: Flags) -> Intervals:
        return Intervals.covering(self.starts[chosen], self.ends[chosen])


class _GrowingTable:
    """array grows in place, where joining numpy's pieces would need the memory twice."""

    def __init__(self) -> None:
        self.starts, self.ends, self.sites, self.correlations = array("q"), array("q"), array("i"), array("q")

    def finish(self) -> Table:
        starts, ends, correlations = (
            np.frombuffer(column, dtype=np.int64) for column in (self.starts, self.ends, self.correlations)
        )
        return Table(starts, ends, np.frombuffer(self.sites, dtype=np.int32), correlations)


class Sites(dict[tuple[Any, ...], int]):
    """Numbers each distinct category, name and row, so that an event costs one look-up."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.rows: dict[Row, int] = {}
        self.row_of, self.role_of, self.layer_of = array("q"), array("q"), array("q")
        self._name_bytes = 0

    def __missing__(self, key: tuple[Any, ...]) -> int:
        category, name, pid, tid = key
        name = name or ""
        # Frames are named after the address of their object, so few of those names come again.
        if category == "python_function" and (general := _ADDRESS.sub("", name)) != name:
            return self[category, general, pid, tid]
        self._name_bytes += len(name) + _BYTES_TO_KEEP_A_NAME
        if self._name_bytes > MAX_NAME_BYTES:
            raise FormatError(f"its distinct names take more than the limit of {MAX_NAME_BYTES >> 20} MiB")
        layer, role = classify(category or "", name)
        self[key] = len(self.names)
        self.names.append(name)
        self.row_of.append(self.rows.setdefault((str(pid), str(tid)), len(self.rows)))
        self.role_of.append(role)
        self.layer_of.append(layer)
        return self[key]


@dataclass
class Trace:
    header: dict[str, Any]
    problems: list[str]
    earliest: int | None
    """The first start of any slice, even one that the analysis ignores."""
    names: list[str]
    """This and the next two are indexed by site."""
    roles: Ints
    row_of: Ints
    rows: list[Row]
    device: Table
    calls: Table
    steps: Table
    threads: dict[tuple[Layer, int], Table]
    """Operators and Python frames, by row."""
    allocations: Ints
    """A line for each: time, device type, bytes allocated and bytes reserved."""
    collective_calls: list[Call]

    def having(self, table: Table, role: Role) -> Flags:
        chosen: Flags = (self.roles & int(role) != 0)[table.sites]
        return chosen

    def totals_by_name(self, by_site: NDArray[Any], sites: Iterable[int]) -> dict[str, int]:
        totals: dict[str, int] = defaultdict(int)
        for site in sites:
            totals[self.names[site]] += int(by_site[site])
        return totals


def read_trace(stream: TraceStream) -> Trace:
    reader, count = _Reader(), 0
    for batch in stream.batches(decode, decode_loosely):
        count += len(batch)
        if count > MAX_EVENTS:
            raise FormatError(f"it has more than the limit of {MAX_EVENTS:,} events; record fewer steps")
        reader.add_slices([event for event in batch if type(event) is Slice])
        reader.add_allocations([event for event in batch if type(event) is Instant])
    if stream.damage and not count:
        raise FormatError(f"{stream.damage}, and holds no whole event")
    problems = [f"{stream.damage}; the {count:,} events before that were read"] if stream.damage else []
    if unreadable := stream.unreadable + reader.without_times:
        problems.append(f"{unreadable:,} of its events cannot be read, and were left out")
    return reader.finish(stream.header, problems)


def _lookup(column: "array[int]", sites: NDArray[np.int32]) -> Ints:
    return np.frombuffer(column, dtype=np.int64)[sites]


def _integers(values: list[Any]) -> Ints:
    try:
        return np.array(values, dtype=np.int64)
    except OverflowError:
        return np.array(values, dtype=object).clip(-1, 2**62).astype(np.int64)


class _Reader:
    def __init__(self) -> None:
        self.without_times = 0
        self._earliest: list[int] = []
        self._sites = Sites()
        self._tables: dict[tuple[Layer, int], _GrowingTable] = defaultdict(_GrowingTable)
        self._allocations = array("q")
        self._calls = CallReader()

    def add_slices(self, slices: list[Slice]) -> None:
        if not slices:
            return
        known = self._sites
        sites = np.fromiter(map(known.__getitem__, map(_SITE, slices)), np.int32, len(slices))
        starts, durations = all_nanoseconds(map(_START, slices)), all_nanoseconds(map(_DURATION, slices))
        layers = _lookup(known.layer_of, sites)
        timed = (starts != INVALID) & (durations > -_LONGEST_NS) & (durations < _LONGEST_NS)
        self.without_times += int(np.count_nonzero(layers[~timed]))
        layers[~timed] = Layer.IGNORED
        ends = starts + durations
        self._earliest += [int(starts[timed].min())] if timed.any() else []
        by_thread = (layers == Layer.OPERATORS) | (layers == Layer.PYTHON)
        places = _lookup(known.row_of, sites) * by_thread * len(Layer) + layers
        order = np.argsort(places, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
            row, layer = divmod(int(places[chosen[0]]), len(Layer))
            if layer == Layer.IGNORED:
                continue
            table = self._tables[Layer(layer), row]
            table.starts.frombytes(starts[chosen].tobytes())
            table.ends.frombytes(ends[chosen].tobytes())
            table.sites.frombytes(sites[chosen].tobytes())
            if layer in (Layer.DEVICE, Layer.CALLS):
                correlations = list(map(_CORRELATION, map(slices.__getitem__, chosen.tolist())))
                table.correlations.frombytes(_integers(correlations).tobytes())
        collective = timed & (_lookup(known.role_of, sites) & int(Role.COLLECTIVE | Role.ENQUEUES) != 0)
        for index in np.flatnonzero(collective).tolist():
            self._calls.add(slices[index], int(starts[index]), int(ends[index]))

    def add_allocations(self, instants: list[Instant]) -> None:
        if instants := [instant for instant in instants if instant.args.allocated >= 0]:
            times = all_nanoseconds(map(_START, instants))
            lines = np.column_stack((times, _integers(list(map(_ALLOCATION, instants)))))
            self._allocations.frombytes(lines.tobytes())

    def finish(self, header: dict[str, Any], problems: list[str]) -> Trace:
        device, calls, steps = (
            self._tables.pop((layer, 0), _GrowingTable()).finish()
            for layer in (Layer.DEVICE, Layer.CALLS, Layer.STEPS)
        )
        return Trace(
            header=header,
            problems=problems,
            earliest=min(self._earliest, default=None),
            names=self._sites.names,
            roles=np.array(self._sites.role_of, dtype=np.int64),
            row_of=np.array(self._sites.row_of, dtype=np.int64),
            rows=list(self._sites.rows),
            device=device,
            calls=calls,
            steps=steps,
            threads={place: table.finish() for place, table in self._tables.items()},
            allocations=np.frombuffer(self._allocations, dtype=np.int64).reshape(-1, 4),
            collective_calls=self._calls.calls,
        )
