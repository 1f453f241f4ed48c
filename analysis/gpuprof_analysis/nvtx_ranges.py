"""Host time from NVTX ranges: steps, each range's own time, and what no range covers."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gpuprof_analysis.summary import NamedRange, Step, Union

# Ours, or a bare number, as benchmark loops often name their steps.
_STEP_NAME = re.compile(r"(?:ProfilerStep#)?([0-9]{1,18})")
_THREAD_BITS = 24
_LONG_AGO = -(2**62)


def step_number(name: str) -> int | None:
    match = _STEP_NAME.fullmatch(name)
    return int(match[1]) if match else None


@dataclass
class _Step:
    number: int
    thread: int
    start: int
    end: int
    covered_ns: int = 0
    gpu_ns: int = 0
    gpu_end: int = _LONG_AGO


class StepIndex:
    def __init__(self, steps: Iterable[tuple[int, int, int, int]]) -> None:
        """From (number, thread, start, end)."""
        self._launched_earlier_end = _LONG_AGO
        self._by_process: dict[int, list[_Step]] = defaultdict(list)
        for step in sorted((_Step(*step) for step in steps), key=lambda step: step.start):
            self._by_process[step.thread >> _THREAD_BITS].append(step)
        self._starts = {
            process: [step.start for step in steps] for process, steps in self._by_process.items()
        }

    def __bool__(self) -> bool:
        return bool(self._starts)

    def add_launch(self, thread: int, launched_at: int, start: int, end: int) -> bool:
        """Whether it is a step's. By process, not thread: backward kernels are launched from another."""
        process = thread >> _THREAD_BITS
        if index := bisect.bisect(self._starts.get(process, ()), launched_at):
            step = self._by_process[process][index - 1]
            if launched_at < step.end:
                step.gpu_ns += end - start
                if end > step.gpu_end:
                    step.gpu_end = end
                return True
        elif process in self._starts:
            self._launched_earlier_end = max(self._launched_earlier_end, end)
        return False

    def gpu_edges(self) -> list[int]:
        """When the GPU began the first step and ended each. Nothing if processes share the export."""
        if len(self._by_process) != 1:
            return []
        (steps,) = self._by_process.values()
        ends = [self._launched_earlier_end, *(step.gpu_end for step in steps)]
        return list(itertools.accumulate(ends, max))

    def overlapping(self, thread: int, start: int, end: int) -> list[_Step]:
        starts = self._starts.get(thread >> _THREAD_BITS, [])
        near = slice(max(0, bisect.bisect(starts, start) - 1), bisect.bisect_left(starts, end))
        steps = self._by_process.get(thread >> _THREAD_BITS, [])[near]
        return [step for step in steps if step.thread == thread and step.end > start]

    def steps(self) -> list[Step]:
        return [
            Step(
                step.number,
                (step.end - step.start) / 1000,
                (step.end - step.start - step.covered_ns) / 1000,
                step.gpu_ns / 1000,
            )
            for steps in self._by_process.values()
            for step in steps
        ]


def account(ranges: Iterable[tuple[str, int, int, int]], index: StepIndex) -> list[NamedRange]:
    """From (name, thread, start, end), in order of thread and start, and without the steps themselves."""
    counts: Counter[str] = Counter()
    total_ns: Counter[str] = Counter()
    self_ns: Counter[str] = Counter()
    current_thread, covered = None, Union()
    enclosing: list[tuple[str, int, Union]] = []
    for name, thread, start, end in ranges:
        if thread != current_thread:
            current_thread, covered, enclosing = thread, Union(), []
        while enclosing and enclosing[-1][1] <= start:
            enclosing.pop()
        if enclosing:
            parent, parent_end, children = enclosing[-1]
            before = children.length
            children.add(start, min(end, parent_end))
            self_ns[parent] -= children.length - before
        enclosing.append((name, end, Union()))
        counts[name] += 1
        total_ns[name] += end - start
        self_ns[name] += end - start
        steps = index.overlapping(thread, start, end)
        # A range around whole steps, such as an epoch, explains nothing inside them.
        if not any(start <= step.start and step.end <= end for step in steps):
            for step in steps:
                step.covered_ns += max(0, min(end, step.end) - max(start, covered.end, step.start))
            covered.add(start, end)
    return [
        NamedRange(name, counts[name], ns / 1000, self_ns[name] / 1000) for name, ns in total_ns.most_common()
    ]
