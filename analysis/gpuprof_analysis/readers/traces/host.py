"""What the host did: operators' and ranges' times, and the phase that it was in at each moment."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from gpuprof_analysis.model.summary import NamedRange, Operator
from gpuprof_analysis.readers.traces.columns import Table, Trace
from gpuprof_analysis.readers.traces.device import Launches
from gpuprof_analysis.readers.traces.intervals import NEVER, Intervals, Ints
from gpuprof_analysis.readers.traces.nesting import Segments, innermost
from gpuprof_analysis.readers.traces.roles import Layer, Role

_MARKED = (
    Role.GC,
    Role.INPUT,
    Role.OPTIMIZER,
    Role.BACKWARD,
    Role.FORWARD,
    Role.COLLECTIVE,
    Role.OPERATOR,
    Role.COMPILE,
)


@dataclass(frozen=True)
class Host:
    operators: list[Operator]
    ranges: list[NamedRange]
    functions: list[NamedRange]
    compute: Intervals
    copies: Intervals
    gloo: Intervals
    sync: Intervals
    inside_ranges: Intervals
    compiling: Intervals
    phases: dict[str, Intervals]
    """They do not overlap. The rest of the time is `untraced`."""
    extent: tuple[int, int] | None


def analyse_host(trace: Trace, launches: Launches) -> Host:
    tally = _Tally(trace, launches)
    main_rows = _training_threads(trace)
    for (layer, row), table in trace.threads.items():
        tally.add_thread(table, row, is_python=layer is Layer.PYTHON, is_main=row in main_rows)
    awaited = tally.take_awaited()
    marked: dict[Role, Intervals] = defaultdict(lambda: NEVER)
    while tally.marked:
        role, parts = tally.marked.popitem()
        marked[role] = Intervals.union(parts)
        del parts
    # An autograd function that makes a collective waits for it in its own time.
    marked[Role.COMPUTES] -= marked[Role.CALLS_PEERS] & marked[Role.COLLECTIVE]
    sync = trace.calls.covered(trace.having(trace.calls, Role.SYNC))
    optimizer = marked[Role.OPTIMIZER]  # One that is given a closure runs the whole model first.
    by_priority = {
        "gc": marked[Role.GC],
        "input": marked[Role.INPUT],
        "sync": sync,
        "communication": awaited - marked[Role.COMPUTES] - marked[Role.COPY],
        "optimizer": _after(marked[Role.BACKWARD].ends, optimizer.starts, optimizer.ends),
        "backward": marked[Role.BACKWARD],
        "forward": marked[Role.FORWARD],
        "operators": marked[Role.OPERATOR],
    }
    phases, taken = {}, NEVER
    for phase, time in by_priority.items():
        phases[phase] = time - taken
        taken |= time
    operators = tally.named(Role.OPERATOR)
    return Host(
        operators=sorted(operators, key=lambda each: (-each.gpu_us, -each.self_us, each.name)),
        ranges=[_without_gpu(each) for each in sorted(tally.named(Role.RANGE), key=lambda r: -r.total_us)],
        functions=[_without_gpu(each) for each in sorted(tally.named(None), key=lambda r: -r.self_us)],
        compute=marked[Role.COMPUTES],
        copies=marked[Role.COPY],
        gloo=marked[Role.COLLECTIVE],
        sync=sync,
        inside_ranges=marked[Role.RANGE],
        compiling=marked[Role.COMPILE],
        phases=phases,
        extent=(min(tally.edges), max(tally.edges)) if tally.edges else None,
    )


def _after(moments: Ints, starts: Ints, ends: Ints) -> Intervals:
    """Returns the part of each interval that follows the last of these moments in it."""
    latest = np.append(-(2**62), moments)[np.searchsorted(moments, ends, side="right")]
    return Intervals.covering(np.maximum(starts, latest), ends)


def _clipped_lengths(starts: Ints, ends: Ints, first: int, last: int) -> Ints:
    lengths: Ints = np.minimum(ends, last)
    lengths -= np.maximum(starts, first)
    return np.maximum(lengths, 0, out=lengths)


def _without_gpu(operator: Operator) -> NamedRange:
    return NamedRange(operator.name, operator.count, operator.total_us, operator.self_us)


def _training_threads(trace: Trace) -> set[int]:
    """Finds the threads that run the training loop.

    A loader that runs on some other thread is prefetching, and nothing waits for it.
    """
    tables = {row: table for (layer, row), table in trace.threads.items() if layer is Layer.OPERATORS}
    training = Role.OPTIMIZER | Role.FORWARD
    rows = {row for row, table in tables.items() if trace.having(table, training).any()}
    rows |= set(trace.row_of[trace.steps.sites].tolist()) & tables.keys()
    return rows or {row for row in tables if trace.rows[row][0] == trace.rows[row][1]} or set(tables)


class _Tally:
    def __init__(self, trace: Trace, launches: Launches) -> None:
        self.marked: dict[Role, list[Intervals]] = defaultdict(list)
        self.edges: list[int] = []
        self._collectives: list[Intervals] = []
        self._exchanges: list[tuple[Ints, Ints]] = []
        self._computed_by_loop: list[Intervals] = []
        self._trace, self._launches = trace, launches
        self._counts, self._total, self._own, self._gpu = np.zeros((4, len(trace.names)))

    def add_thread(self, table: Table, row: int, *, is_python: bool, is_main: bool) -> None:
        trace = self._trace
        first, last = trace.stepped_time()
        roles = [role for role in _MARKED if role is not Role.INPUT or is_main]
        for block in table.blocks():
            in_steps = (block.starts < last) & ((block.ends > first) | (block.starts >= first))
            self._add(self._counts, block.sites[in_steps], None)
            self._add(self._total, block.sites, _clipped_lengths(block.starts, block.ends, first, last))
            present = int(np.bitwise_or.reduce(trace.roles[block.sites]))
            for role in (role for role in roles if present & role.value):
                self.marked[role].append(block.covered(trace.having(block, role)))
            if present & Role.COLLECTIVE.value and is_main:
                chosen = trace.having(block, Role.COLLECTIVE)
                self._exchanges.append((block.starts[chosen], block.ends[chosen]))
            elif present & Role.COLLECTIVE.value:
                self._collectives.append(self.marked[Role.COLLECTIVE][-1])
            if is_main and not is_python:
                self._mark_ranges(block)
        if not is_python:
            self.edges += [int(table.starts.min()), int(table.ends.max())]
        launched_at, launched_ns = self._launches.from_row(row)
        launched_ns[(launched_at < first) | (launched_at >= last)] = 0
        for segments in innermost(table.starts, table.ends):
            sites = table.sites[segments.owners]
            self._add(self._own, sites, _clipped_lengths(segments.starts, segments.ends, first, last))
            if not is_python:
                self._add_launches(segments, sites, launched_at, launched_ns)
                for role in (Role.COMPUTES, Role.COPY):
                    chosen = trace.roles[sites] & int(role) != 0
                    self.marked[role].append(
                        Intervals.covering(segments.starts[chosen], segments.ends[chosen])
                    )
                self._computed_by_loop += self.marked[Role.COMPUTES][-1:] * is_main
                after = 1 + np.flatnonzero(trace.roles[sites[:-1]] & Role.CALLS_PEERS.value)
                after = after[segments.starts[after] == segments.ends[after - 1]]
                self.marked[Role.CALLS_PEERS].append(
                    Intervals.covering(segments.starts[after], segments.ends[after])
                )

    def take_awaited(self) -> Intervals:
        """Returns when the loop can have waited for gloo.

        A send or receive is on the loop's own thread, from its start to the end of the wait for it. The loop
        can go on meanwhile, and so it waited only after its last operator.
        """
        parts, self._computed_by_loop = self._computed_by_loop, []
        computed = Intervals.union(parts * bool(self._exchanges)).ends
        return Intervals.union([*self._collectives, *(_after(computed, *each) for each in self._exchanges)])

    def named(self, role: Role | None) -> list[Operator]:
        """Returns the totals by name of the events with a role, or without one, of Python's functions."""
        trace = self._trace
        wanted = trace.roles & int(role or Role.OPERATOR | Role.RANGE) != 0
        sites = np.flatnonzero((wanted if role else ~wanted) & (self._counts > 0)).tolist()
        counts, total, own, gpu = (
            trace.totals_by_name(column, sites)
            for column in (self._counts, self._total, self._own, self._gpu)
        )
        return [
            Operator(name, count, total[name] / 1000, own[name] / 1000, gpu[name] / 1000)
            for name, count in sorted(counts.items())
        ]

    def _mark_ranges(self, table: Table) -> None:
        """Notes the time that named ranges cover.

        A range around whole steps, such as an epoch, explains nothing inside them.
        """
        chosen = self._trace.having(table, Role.RANGE)
        starts, ends, steps = table.starts[chosen], table.ends[chosen], self._trace.steps
        order = np.argsort(steps.starts)
        next_step_ends = np.append(steps.ends[order], 2**62)[np.searchsorted(steps.starts[order], starts)]
        inside = ends < next_step_ends
        self.marked[Role.RANGE].append(Intervals.covering(starts[inside], ends[inside]))

    def _add_launches(self, segments: Segments, sites: np.ndarray, times: Ints, device_ns: Ints) -> None:
        near = slice(*np.searchsorted(times, (segments.starts[0], segments.ends[-1])))
        found = np.searchsorted(segments.starts, times[near], side="right") - 1
        inside = times[near] < segments.ends[found]
        self._add(self._gpu, sites[found[inside]], device_ns[near][inside])

    @staticmethod
    def _add(totals: np.ndarray, sites: np.ndarray, amounts: Ints | None) -> None:
        sums = np.bincount(sites, amounts)
        totals[: len(sums)] += sums
