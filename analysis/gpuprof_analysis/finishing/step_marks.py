"""Turn the boundary marks that a rank recorded into ProfilerStep ranges that viewers accept."""

import bisect
import itertools
import re
from array import array
from collections import defaultdict
from typing import Any

from gpuprof_analysis.finishing.kineto_export import Batch, Event, text_of
from gpuprof_protos.formats.outcome import BOUNDARY_MARK

_STEP = "ProfilerStep#"
_SCRIPT_STEP = "ScriptStep#"
_BOUNDARY = re.compile(re.escape(BOUNDARY_MARK) + "[0-9]{1,19}")
# Above any id that Linux gives a thread.
_STEP_TRACK = 2**22 + 1


class StepMarks:
    def __init__(self) -> None:
        self._boundaries: list[Event] = []
        self._spans_by_thread: dict[int | str, array[float]] = defaultdict(lambda: array("d"))

    def take_from(self, batch: Batch) -> list[bytes]:
        """Returns the batch's events without our marks, and with the script's own step marks renamed."""
        kept = []
        spans_by_thread = self._spans_by_thread
        for event, text in batch:
            if event.ph == "X":
                if event.name.startswith((BOUNDARY_MARK, _STEP)):
                    if _BOUNDARY.fullmatch(event.name):
                        self._boundaries += [event] if event.cat == "user_annotation" else []
                        continue
                    text = text.replace(_STEP.encode(), _SCRIPT_STEP.encode(), 1)
                spans_by_thread[event.tid].extend((event.ts, event.ts + event.dur))
            kept.append(text)
        return kept

    @property
    def process(self) -> int | str:
        return self._boundaries[0].pid if self._boundaries else 0

    def steps(self) -> list[int]:
        return [int(mark.name.removeprefix(BOUNDARY_MARK)) for mark in self._in_order()[1:]]

    def events(self) -> list[bytes]:
        """Returns the steps as ranges, on the training thread if they nest there, or else on their own track.

        Perfetto drops a slice that overlaps another on its track without nesting.
        """
        marks = self._in_order()
        if len(marks) < 2:
            return []
        # The middle of a mark is clear of its neighbours, however the timestamps were rounded.
        times = [round(mark.ts + mark.dur / 2, 3) for mark in marks]
        place: dict[str, Any] = {"pid": marks[0].pid, "tid": marks[0].tid}
        events: list[dict[str, Any]] = []
        if self._any_slice_spans(times, marks[0].tid):
            place["tid"] = _STEP_TRACK
            for name, args in (("thread_name", {"name": "steps"}), ("thread_sort_index", {"sort_index": -1})):
                events.append({"ph": "M", "name": name, **place, "ts": times[0], "args": args})
        for step, (start, end) in zip(self.steps(), itertools.pairwise(times), strict=True):
            # Readers parse timestamps as doubles, which at this size are good to about a nanosecond.
            span = {"ts": start, "dur": round(end - start - 0.01, 3)}
            events.append(
                {"ph": "X", "cat": "user_annotation", "name": f"{_STEP}{step}", **place, **span, "args": {}}
            )
        return list(map(text_of, events))

    def _in_order(self) -> list[Event]:
        return sorted(self._boundaries, key=lambda mark: mark.ts)

    def _any_slice_spans(self, times: list[float], thread: int | str) -> bool:
        spans = iter(self._spans_by_thread[thread])
        return any(
            bisect.bisect(times, start) != bisect.bisect(times, end)
            for start, end in zip(spans, spans, strict=True)
        )
