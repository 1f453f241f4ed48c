"""The few fields of an event that the analysis decodes. The decoder skips the rest."""

import functools
import operator
from typing import Any

import msgspec
from msgspec import Raw, field

_ABSENT = Raw(b"null")
NO_CORRELATION = -1


class Arguments(msgspec.Struct, gc=False, frozen=True):
    correlation: int = NO_CORRELATION
    # Of collectives. They stay text until they are needed, which for most events is never.
    collective: Raw = field(default=_ABSENT, name="Collective name")
    group: Raw = field(default=_ABSENT, name="Process Group Name")
    group_ranks: Raw = field(default=_ABSENT, name="Process Group Ranks")
    group_size: Raw = field(default=_ABSENT, name="Group size")
    sequence: Raw = field(default=_ABSENT, name="Seq")
    elements_in: Raw = field(default=_ABSENT, name="In msg nelems")
    elements_out: Raw = field(default=_ABSENT, name="Out msg nelems")
    dtype: Raw = _ABSENT
    input_shapes: Raw = field(default=_ABSENT, name="Input Dims")
    input_types: Raw = field(default=_ABSENT, name="Input type")


class Slice(msgspec.Struct, gc=False, tag_field="ph", tag="X"):
    cat: str | None = ""
    name: str | None = ""
    pid: int | str | None = 0
    tid: int | str | None = 0
    ts: Raw = _ABSENT
    dur: Raw = Raw(b"0")
    args: Arguments = Arguments()


class Allocation(msgspec.Struct, gc=False, frozen=True):
    device_type: int = field(default=0, name="Device Type")
    allocated: int = field(default=-1, name="Total Allocated")
    reserved: int = field(default=-1, name="Total Reserved")


class Instant(msgspec.Struct, gc=False, tag_field="ph", tag="i"):
    ts: Raw = _ABSENT
    args: Allocation = Allocation()


_OTHER_PHASES = [
    msgspec.defstruct(f"Phase{ord(phase)}", [], tag_field="ph", tag=phase, gc=False)
    for phase in "MsftBEICbenSTpFPNODVvRc()"
]
_ANY_EVENT = functools.reduce(operator.or_, _OTHER_PHASES, Slice | Instant)

decode = msgspec.json.Decoder(list[_ANY_EVENT]).decode  # type: ignore[valid-type]
_decode_fields = msgspec.json.Decoder(list[dict[str, Raw]]).decode


def decode_loosely(text: bytes) -> list[Any]:
    """One event of an unknown phase, or with arguments of unexpected types, which are then dropped."""
    (fields,) = _decode_fields(text)
    if bytes(fields.get("ph", _ABSENT)) != b'"X"':
        return []
    fields.pop("args", None)
    events: list[Any] = decode(msgspec.json.encode([fields]))
    return events
