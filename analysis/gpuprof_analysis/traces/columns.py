"""Read a trace into columns of numbers: some 20 bytes for each event that matters."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuprof_analysis.traces.collective_calls import Call, CallReader
from gpuprof_analysis.traces.events import EventDecoder, Instant, Slice
from gpuprof_analysis.traces.intervals import Flags, Intervals, Ints
from gpuprof_analysis.traces.roles import Layer, Role, classify
from gpuprof_analysis.traces.stream import TraceStream
from gpuprof_analysis.traces.times import INVALID, all_nanoseconds, integers
from gpuprof_protos.errors import FormatError

MAX_EVENTS = 200_000_000
MAX_NAME_BYTES = 512 << 20

# 104 days. Durations are added up as doubles, which are exact below this.
_LONGEST_NS = 2**53
_BYTES_TO_KEEP_A_NAME = 300
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DESCRIBES_A_COLLECTIVE = int(Role.COLLECTIVE | Role.ENQUEUES)
_BATCHES_SORTED_AT_ONCE = 16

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
    reader, decoder, count = _Reader(), EventDecoder(), 0
    for batch in stream.batches(decoder.decode, decoder.decode_loosely):
        count += len(batch)
        if count > MAX_EVENTS:
            raise FormatError(f"it has more than the limit of {MAX_EVENTS:,} events; record fewer steps")
        reader.add(batch, *decoder.kinds)
    if stream.damage and not count:
        raise FormatError(f"{stream.damage}, and holds no whole event")
    trace = reader.finish(stream.header)
    if stream.damage:
        trace.problems.append(f"{stream.damage}; the {count:,} events before that were read")
    if unreadable := stream.unreadable + reader.without_times:
        trace.problems.append(f"{unreadable:,} of its events cannot be read, and were left out")
    return trace


def _lookup(column: "array[int]", sites: Ints) -> Ints:
    return np.frombuffer(column, dtype=np.int64)[sites]


def _are_times(starts: Ints, durations: Ints) -> Flags:
    return (starts != INVALID) & (durations > -_LONGEST_NS) & (durations < _LONGEST_NS)


class _Reader:
    """Batches are small, to stay in the processor's cache. numpy sorts many of them into tables at once."""

    def __init__(self) -> None:
        self.without_times = 0
        self._earliest: list[int] = []
        self._sites = Sites()
        self._unsorted: list[tuple[Ints, Ints, Ints, Ints]] = []
        self._tables: dict[tuple[Layer, int], _GrowingTable] = defaultdict(_GrowingTable)
        self._allocations = array("q")
        self._calls = CallReader()

    def add(self, batch: list[Any], slice_class: type[Slice], instant_class: type[Instant]) -> None:
        slices = [event for event in batch if type(event) is slice_class]
        if slices:
            self._add_slices(slices)
        if len(slices) < len(batch):
            instants = [
                event for event in batch if type(event) is instant_class and event.args.allocated >= 0
            ]
            if instants:
                self._add_allocations(instants)

    def _add_slices(self, slices: list[Slice]) -> None:
        known = self._sites
        sites = integers([known[each.cat, each.name, each.pid, each.tid] for each in slices])
        starts = all_nanoseconds([each.ts for each in slices])
        durations = all_nanoseconds([each.dur for each in slices])
        self._unsorted.append(
            (sites, starts, durations, integers([each.args.correlation for each in slices]))
        )
        if len(chosen := np.flatnonzero(_lookup(known.role_of, sites) & _DESCRIBES_A_COLLECTIVE)):
            chosen = chosen[_are_times(starts[chosen], durations[chosen])]
            for index, start, duration in np.column_stack(
                (chosen, starts[chosen], durations[chosen])
            ).tolist():
                self._calls.add(slices[index], start, start + duration)
        if len(self._unsorted) >= _BATCHES_SORTED_AT_ONCE:
            self._sort_into_tables()

    def _add_allocations(self, instants: list[Instant]) -> None:
        columns = (
            all_nanoseconds([each.ts for each in instants]),
            integers([each.args.device_type for each in instants]),
            integers([each.args.allocated for each in instants]),
            integers([each.args.reserved for each in instants]),
        )
        self._allocations.frombytes(np.column_stack(columns).tobytes())

    def _sort_into_tables(self) -> None:
        sites, starts, durations, correlations = map(np.concatenate, zip(*self._unsorted, strict=True))
        self._unsorted.clear()
        layers, timed = _lookup(self._sites.layer_of, sites), _are_times(starts, durations)
        self.without_times += int(np.count_nonzero(layers[~timed]))
        self._earliest += [int(starts[timed].min())] if timed.any() else []
        layers[~timed] = Layer.IGNORED
        by_thread = (layers == Layer.OPERATORS) | (layers == Layer.PYTHON)
        places = _lookup(self._sites.row_of, sites) * by_thread * len(Layer) + layers
        order = np.argsort(places, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
            row, layer = divmod(int(places[chosen[0]]), len(Layer))
            if layer != Layer.IGNORED:
                table = self._tables[Layer(layer), row]
                table.starts.frombytes(starts[chosen].tobytes())
                table.ends.frombytes((starts[chosen] + durations[chosen]).tobytes())
                table.sites.frombytes(sites[chosen].astype(np.int32).tobytes())
                if layer in (Layer.DEVICE, Layer.CALLS):
                    table.correlations.frombytes(correlations[chosen].tobytes())

    def finish(self, header: dict[str, Any]) -> Trace:
        if self._unsorted:
            self._sort_into_tables()
        device, calls, steps = (
            self._tables.pop((layer, 0), _GrowingTable()).finish()
            for layer in (Layer.DEVICE, Layer.CALLS, Layer.STEPS)
        )
        return Trace(
            header=header,
            problems=[],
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
