"""Read a trace into columns of numbers: some 20 bytes for each event that matters."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuprof_analysis.traces.collective_calls import Call, CallReader
from gpuprof_analysis.traces.events import EventDecoder, Instant, Slice
from gpuprof_analysis.traces.intervals import Flags, Intervals, Ints
from gpuprof_analysis.traces.numbers import INVALID, IntegerColumn, TimeColumn
from gpuprof_analysis.traces.roles import Layer, Role
from gpuprof_analysis.traces.sites import DESCRIBES_A_COLLECTIVE, Row, Sites
from gpuprof_analysis.traces.stream import TraceStream
from gpuprof_protos.errors import FormatError

MAX_EVENTS = 200_000_000

# 104 days. Durations are added up as doubles, which are exact below this.
_LONGEST_NS = 2**53
_SLICES_SORTED_AT_ONCE = 1 << 14
_BLOCK_EVENTS = 1 << 16


@dataclass(frozen=True)
class Table:
    """Events in the order of the file."""

    starts: Ints
    ends: Ints
    sites: NDArray[np.int32]
    correlations: Ints
    """Empty except for device events and calls."""

    def blocks(self) -> Iterator["Table"]:
        """Working on these keeps numpy's temporary arrays small."""
        for first in range(0, len(self.starts), _BLOCK_EVENTS):
            part = slice(first, first + _BLOCK_EVENTS)
            yield Table(self.starts[part], self.ends[part], self.sites[part], self.correlations[part])

    def covered(self, chosen: Flags) -> Intervals:
        return Intervals.covering(self.starts[chosen], self.ends[chosen])


class Allocations(NamedTuple):
    times: Ints
    device_types: Ints
    allocated_bytes: Ints
    reserved_bytes: Ints


class _GrowingTable:
    """array grows in place, where joining numpy's pieces would need the memory twice."""

    def __init__(self) -> None:
        self.starts, self.ends, self.sites, self.correlations = array("q"), array("q"), array("i"), array("q")

    def finish(self) -> Table:
        starts, ends, correlations = (
            np.frombuffer(column, dtype=np.int64) for column in (self.starts, self.ends, self.correlations)
        )
        return Table(starts, ends, np.frombuffer(self.sites, dtype=np.int32), correlations)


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
    allocations: Allocations
    collective_calls: list[Call]

    def having(self, table: Table, role: Role) -> Flags:
        chosen: Flags = (self.roles & int(role) != 0)[table.sites]
        return chosen

    def stepped_time(self) -> tuple[int, int]:
        """From the first step's start to the last one's end. Without steps, all of time."""
        if not len(self.steps.starts):
            return -(2**62), 2**62
        return int(self.steps.starts.min()), int(self.steps.ends.max())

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
        batch.clear()  # The next batch then reuses memory that is still in the cache.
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
    valid: Flags = (starts != INVALID) & (durations > -_LONGEST_NS) & (durations < _LONGEST_NS)
    return valid


class _Reader:
    """Batches are small, to stay in the processor's cache. numpy sorts many of them into tables at once."""

    def __init__(self) -> None:
        self.without_times = 0
        self._earliest: list[int] = []
        self._sites = Sites()
        self._tables: dict[tuple[Layer, int], _GrowingTable] = defaultdict(_GrowingTable)
        self._calls = CallReader()
        self._unsorted = (IntegerColumn(), TimeColumn(), TimeColumn(), IntegerColumn())
        self._allocations = (TimeColumn(), IntegerColumn(), IntegerColumn(), IntegerColumn())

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
        sites, starts, durations, correlations = self._unsorted
        numbers, collectives = self._sites.numbers(slices), self._sites.of_collectives
        sites.extend(numbers)
        starts.extend([each.ts for each in slices])
        durations.extend([each.dur for each in slices])
        correlations.extend([each.args.correlation for each in slices])
        if not collectives.isdisjoint(numbers):
            self._calls.add(itertools.compress(slices, map(collectives.__contains__, numbers)))
        if len(sites) >= _SLICES_SORTED_AT_ONCE:
            self._sort_into_tables()

    def _add_allocations(self, instants: list[Instant]) -> None:
        times, device_types, allocated, reserved = self._allocations
        times.extend([each.ts for each in instants])
        device_types.extend([each.args.device_type for each in instants])
        allocated.extend([each.args.allocated for each in instants])
        reserved.extend([each.args.reserved for each in instants])

    def _sort_into_tables(self) -> None:
        sites, starts, durations, correlations = (column.take() for column in self._unsorted)
        layers, timed = _lookup(self._sites.layer_of, sites), _are_times(starts, durations)
        self.without_times += int(np.count_nonzero(layers[~timed]))
        self._earliest += [int(starts[timed].min())] if timed.any() else []
        layers[~timed] = Layer.IGNORED
        calls = np.flatnonzero(_lookup(self._sites.role_of, sites) & DESCRIBES_A_COLLECTIVE)
        self._calls.set_times(timed[calls].tolist(), starts[calls].tolist(), durations[calls].tolist())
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
        if len(self._unsorted[0]):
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
            allocations=Allocations(*(column.take() for column in self._allocations)),
            collective_calls=self._calls.calls,
        )
