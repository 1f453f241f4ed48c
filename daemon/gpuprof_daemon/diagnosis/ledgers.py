"""Make the engine's ledgers from what ranks have published."""

import functools
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Flags, Floats, Ints, Ledger
from gpuprof_analysis.diagnosis.speed.window import WINDOW_SECONDS
from gpuprof_daemon.diagnosis.state import Captured, RankState, latest
from gpuprof_daemon.json_data import decode_json
from gpuprof_protos.formats import ledger as page_ledger
from gpuprof_protos.formats.ledger import COMPILE, WARM_UP_STEPS, Notes
from gpuprof_protos.formats.manifest import MAX_STEP_NUMBER
from gpuprof_protos.formats.vitals import (
    BACKWARD,
    FORWARD,
    GC,
    OPTIMIZER,
    OTHER,
    PHASES,
    WAIT,
    Span,
    fields_of,
)

_RECENT_SPANS = 10


def ledger_of(rank: RankState, captured: Captured) -> Ledger:
    """The first release's agent has no ledger, so its samples stand for the entries."""
    if notes := notes_of(rank):
        entries = _rows(
            rank.report.ledger_entries, notes.layout, page_ledger.MOST_RECENT + page_ledger.MOST_SLOW
        )
    else:
        entries = _rows(rank.report.samples, rank.vitals.sample_layout, page_ledger.MOST_RECENT)

    def column(name: str) -> Floats:
        if name not in (entries.dtype.names or ()):
            return np.zeros(len(entries))
        return np.where(np.isfinite(entries[name]), entries[name], 0)

    steps = np.clip(column("step"), 0, MAX_STEP_NUMBER).astype(np.int64)
    first_step = notes.first_step if notes else rank.spans[0].first_step if rank.spans else 1
    first_step = min(max(first_step, 0), MAX_STEP_NUMBER)
    times = np.zeros((len(entries), COLUMNS), np.float32)
    times[:, : len(PHASES)] = np.clip(column("phases"), 0, 1e7)
    _set_compiling_apart(times, column("compile_seconds"))
    # A slow step can be entered twice, first from its wall time and then as it was measured.
    _, from_end, places = np.unique(steps[::-1], return_index=True, return_inverse=True)
    rows, pauses = len(steps) - 1 - from_end, np.zeros(len(from_end), np.int8)
    np.maximum.at(pauses, places, np.clip(column("pause")[::-1], 0, max(page_ledger.Pause)).astype(np.int8))
    kept = (steps[rows] >= first_step + WARM_UP_STEPS) & ~_touched(steps[rows], captured) & times[rows].any(1)
    rows, recent = rows[kept], latest(captured.leave_out(rank.recent_spans), WINDOW_SECONDS)
    return Ledger(
        rank.rank,
        steps[rows],
        times[rows],
        np.clip(column("work")[rows], 0, 1e15),
        column("passes")[rows],
        pauses[kept],
        model=rank.vitals.work,
        first_step=first_step,
        has_phases=rank.vitals.phases_on and not rank.vitals.steps_are_graphs,
        on_gpu=rank.on_gpu,
        hides_waits=rank.vitals.hides_waits and rank.about.has_process_group,
        marks_forward=not rank.vitals.work.endswith("/"),
        cpu_delay=statistics.median([span.cpu_delay_seconds / span.steps for span in recent] or [0.0]),
        host_gc=rank.vitals.gc_seconds,
        notes=notes or Notes(),
        history=functools.partial(_history, rank, captured, first_step + WARM_UP_STEPS),
    )


def notes_of(rank: RankState) -> Notes | None:
    notes = decode_json(rank.report.ledger_notes_json, Notes)
    return notes if notes and notes.version == page_ledger.VERSION else None


def ledgers_from_nccl(ranks: Sequence[RankState], captured: Captured) -> list[Ledger] | None:
    """Ledgers with a row for each span, whose waits are the time in NCCL's kernels.

    A collective's kernel runs until the last rank arrives. It takes the plugin's timing on every rank.
    """
    ledgers = []
    for rank in ranks:
        spans = captured.leave_out(rank.recent_spans)[-_RECENT_SPANS:]
        if len(spans) < _RECENT_SPANS or not all(span.nccl_seconds for span in spans):
            return None
        times, nothing = np.zeros((len(spans), COLUMNS)), np.zeros(len(spans))
        times[:, WAIT] = [min(span.nccl_seconds, span.seconds) / span.steps for span in spans]
        times[:, FORWARD] = [span.seconds / span.steps for span in spans] - times[:, WAIT]
        steps = np.arange(len(spans))
        ledgers.append(
            Ledger(rank.rank, steps, times, nothing, nothing, nothing.astype(int), rank.vitals.work)
        )
    return ledgers


def _rows(data: bytes, layout: str, most: int) -> NDArray[np.void]:
    kind = _record_type(layout)
    return np.frombuffer(data, kind, len(data) // kind.itemsize)[-most:]


@functools.lru_cache(maxsize=8)
def _record_type(layout: str) -> "np.dtype[np.void]":
    named = [(name, f"<{code}") for name, code in fields_of(layout).items() if name != "phases"]
    return np.dtype([*named, ("phases", "<f", len(PHASES))])


def _set_compiling_apart(times: Floats, seconds: Floats) -> None:
    """Move compiling out of the phases that it ran in. The collections of such a step are the compiler's."""
    if not seconds.any():
        return
    left = np.clip(seconds, 0, 1e7).astype(np.float32)
    times[:, COMPILE] = times[:, GC] * (left > 0)
    times[:, GC] -= times[:, COMPILE]
    left = np.maximum(left - times[:, COMPILE], 0)
    for phase in (FORWARD, BACKWARD, OTHER, OPTIMIZER):
        taken = np.minimum(left, times[:, phase])
        times[:, phase] -= taken
        times[:, COMPILE] += taken
        left -= taken


def _touched(steps: Ints, captured: Captured) -> Flags:
    touched = np.zeros(len(steps), np.bool_)
    for first, last in captured.ranges:
        touched |= (steps >= first) & (steps <= last)
    return touched


def _history(rank: RankState, captured: Captured, first_step: int) -> list[Span]:
    spans = captured.leave_out(rank.spans)
    return [span for span in spans if span.first_step + span.steps > first_step]
