"""Make the trace that users get from the one that a rank exported: valid, marked and compressed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from isal import igzip

from gpuprof_analysis.finishing.earlier_work import EarlierWork
from gpuprof_analysis.finishing.kineto_export import Batch, KinetoExport, join_events
from gpuprof_analysis.finishing.light_window import LightWindow
from gpuprof_analysis.finishing.rank_notes import as_ranges, take_notes
from gpuprof_analysis.finishing.step_marks import StepMarks
from gpuprof_analysis.readers.traces.header import EARLIER_WORK_KEY, base_time_ns
from gpuprof_analysis.readers.traces.stream import CHUNK_BYTES
from gpuprof_protos.formats import gc_notes, light_notes
from gpuprof_protos.formats.gc_notes import GcNotes


@dataclass(frozen=True)
class TraceFacts:
    """What was found in the file itself."""

    rank: int | None
    steps: list[int]
    kernel_count: int
    unnamed_collectives: int = 0


def finish_trace(raw: BinaryIO, destination: BinaryIO, chunk_bytes: int = CHUNK_BYTES) -> TraceFacts:
    """Writes the finished trace. It raises FormatError if the export is not a whole trace."""
    export = KinetoExport(raw, chunk_bytes)
    marks = StepMarks()
    light = LightWindow(export.header) if light_notes.KEY in export.header else None
    collections = GcNotes()
    if gc_notes.KEY in export.header:
        collections = take_notes(export.header, gc_notes.KEY, gc_notes.VERSION, GcNotes)
    kernel_count = 0
    with igzip.IGzipFile(filename="", mode="wb", fileobj=destination, compresslevel=2) as out:
        out.write(
            b"{"
            + b"".join(_encode_key(*item) + b"," for item in export.header.items())
            + b'\n"traceEvents": ['
        )
        separator = b""
        for batch in _batches_with_notes(export, light) if light else _window_batches(export):
            kernel_count += [event.cat for event, _ in batch].count("kernel")
            if texts := marks.take_from(batch):
                out.write(separator + join_events(texts))
                separator = b","
        spans = ((gc_notes.RANGE_NAME, *span) for span in collections.spans)
        ranges = as_ranges(
            "garbage collector", marks.process, spans, base_time_ns(export.header | export.trailer)
        )
        if texts := marks.take_from(ranges) + marks.events():
            out.write(separator + join_events(texts))
        out.write(b"\n]" + b"".join(b"," + _encode_key(*item) for item in export.trailer.items()) + b"\n}\n")
    distributed_info = (export.header | export.trailer).get("distributedInfo")
    rank = distributed_info.get("rank") if isinstance(distributed_info, dict) else None
    return TraceFacts(rank, marks.steps(), kernel_count, light.unnamed if light else 0)


def _window_batches(export: KinetoExport) -> Iterator[Batch]:
    earlier = EarlierWork()
    yield from map(earlier.take_from, export.batches())
    yield earlier.cleared()
    if end_ns := earlier.end_ns():
        export.trailer[EARLIER_WORK_KEY] = end_ns


def _batches_with_notes(export: KinetoExport, light: LightWindow) -> Iterator[Batch]:
    yield from map(light.take_from, _window_batches(export))
    yield light.rest(export.header | export.trailer)


def _encode_key(name: str, value: object) -> bytes:
    return f"\n{json.dumps(name)}: {json.dumps(value)}".encode()
