"""The few fields of an event that the analysis decodes. The decoder skips the rest."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, field

ABSENT = Raw(b"null")
NO_CORRELATION = -1


class Arguments(msgspec.Struct, gc=False, frozen=True):
    correlation: int = NO_CORRELATION
    # Of collectives. They stay text until they are needed, which for most events is never.
    collective: Raw = field(default=ABSENT, name="Collective name")
    group: Raw = field(default=ABSENT, name="Process Group Name")
    group_ranks: Raw = field(default=ABSENT, name="Process Group Ranks")
    group_size: Raw = field(default=ABSENT, name="Group size")
    sequence: Raw = field(default=ABSENT, name="Seq")
    elements_in: Raw = field(default=ABSENT, name="In msg nelems")
    elements_out: Raw = field(default=ABSENT, name="Out msg nelems")
    dtype: Raw = ABSENT
    input_shapes: Raw = field(default=ABSENT, name="Input Dims")
    input_types: Raw = field(default=ABSENT, name="Input type")


class Allocation(msgspec.Struct, gc=False, frozen=True):
    device_type: int = field(default=0, name="Device Type")
    allocated: int = field(default=-1, name="Total Allocated")
    reserved: int = field(default=-1, name="Total Reserved")


class Slice(msgspec.Struct, gc=False, tag_field="ph", tag="X"):
    """Times are text, since a double cannot hold all of them."""

    cat: str | None = ""
    name: str | None = ""
    pid: int | str | None = 0
    tid: int | str | None = 0
    ts: Raw = ABSENT
    dur: Raw = Raw(b"0")
    args: Arguments = Arguments()


class Instant(msgspec.Struct, gc=False, tag_field="ph", tag="i"):
    ts: Raw = ABSENT
    args: Allocation = Allocation()


class _WholeSlice(Slice, tag="X"):
    ts: int = -(2**62)  # type: ignore[assignment]
    dur: int = 0  # type: ignore[assignment]


class _WholeInstant(Instant, tag="i"):
    ts: int = -(2**62)  # type: ignore[assignment]


_OTHER_PHASES = [
    msgspec.defstruct(f"Phase{ord(phase)}", [], tag_field="ph", tag=phase, gc=False)
    for phase in "MsftBEICbenSTpFPNODVvRc()"
]


def _decoder(*kinds: type) -> Callable[[bytes], list[Any]]:
    event = functools.reduce(operator.or_, [*kinds, *_OTHER_PHASES])
    return msgspec.json.Decoder(list[event]).decode  # type: ignore[valid-type]


_decode_whole, _decode_any = _decoder(_WholeSlice, _WholeInstant), _decoder(Slice, Instant)
_decode_fields = msgspec.json.Decoder(list[dict[str, Raw]]).decode


class EventDecoder:
    """Takes times as integers, which is faster, until it meets one that is not."""

    def __init__(self) -> None:
        self.kinds: tuple[type[Slice], type[Instant]] = (_WholeSlice, _WholeInstant)
        """The classes of the latest batch."""

    def decode(self, text: bytes) -> list[Any]:
        if self.kinds[0] is _WholeSlice:
            try:
                return _decode_whole(text)
            except msgspec.ValidationError:
                self.kinds = (Slice, Instant)
        return _decode_any(text)

    def decode_loosely(self, text: bytes) -> list[Any]:
        """One event of an unknown phase, or with arguments of unexpected types, which are then dropped."""
        (fields,) = _decode_fields(text)
        if bytes(fields.get("ph", ABSENT)) != b'"X"':
            return []
        fields.pop("args", None)
        return self.decode(msgspec.json.encode([fields]))
