"""Read what a rank noted in its export's header, and make ranges of it."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from gpuprof_analysis.finishing.kineto_export import Batch, Event, text_of
from gpuprof_analysis.readers.traces.header import Header
from gpuprof_protos.errors import FormatError

Notes = TypeVar("Notes")

# Above any id that Linux gives a thread, and beside the track of the steps.
_TRACKS = {"phases": 2**22 + 2, "garbage collector": 2**22 + 3}


def take_notes(header: Header, key: str, version: int, kind: type[Notes]) -> Notes:
    """Takes the notes out of the header, and leaves their version."""
    noted, header[key] = header[key], {"version": version}
    if not isinstance(noted, dict) or noted.get("version") != version:
        raise FormatError("a newer gpuprof recorded it; upgrade this one")
    try:
        return msgspec.convert(noted, kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"its notes are malformed: {error}") from error


def as_ranges(track: str, process: int | str, spans: Iterable[tuple[str, int, int]], base_ns: int) -> Batch:
    """Puts named spans on a track of their own, because they can cross the job's ranges."""
    place = {"pid": process, "tid": _TRACKS[track]}

    def events() -> Iterator[dict[str, Any]]:
        for index, (name, start_ns, end_ns) in enumerate(spans):
            start = (start_ns - base_ns) / 1000
            if index == 0:
                yield {"ph": "M", "name": "thread_name", **place, "ts": start, "args": {"name": track}}
            # Shortened, so that rounding cannot make neighbours overlap.
            span = {"ts": start, "dur": max(0, end_ns - start_ns - 10) / 1000}
            yield {"ph": "X", "cat": "user_annotation", "name": name, **place, **span, "args": {}}

    return [(msgspec.convert(each, Event), text_of(each)) for each in events()]
