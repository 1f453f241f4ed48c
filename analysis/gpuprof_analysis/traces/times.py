"""Microseconds in decimal text to whole nanoseconds, exactly. A double cannot hold them since the epoch."""

import re
import struct
from decimal import Decimal
from typing import Any

import numpy as np

from gpuprof_analysis.traces.intervals import Ints

INVALID = -(2**63)
# The year 2096. Sums and differences of two times then fit 64 bits.
_LARGEST_NS = 4 * 10**18
_NUMBER = re.compile(rb'"?(-?[0-9]{1,40}(?:\.[0-9]{1,400})?(?:[eE][+-]?[0-9]{1,3})?)"?')
_SCALES = np.array([1000, 100, 10, 1], dtype=np.int64)


def nanoseconds(text: bytes) -> int:
    """INVALID for what is not a time."""
    if not (number := _NUMBER.fullmatch(text)):
        return INVALID
    value = round(Decimal(number[1].decode()) * 1000)
    return value if abs(value) < _LARGEST_NS else INVALID


def integers(values: list[Any]) -> Ints:
    """Those too large for 64 bits are clipped. struct's format n is four times faster than numpy's own."""
    try:
        packed = struct.Struct(f"{len(values)}n").pack(*values)
    except struct.error:
        return np.array([min(max(value, -(2**62)), 2**62) for value in values], dtype=np.int64)
    return np.frombuffer(packed, dtype=np.intp).astype(np.int64, copy=False)


def all_nanoseconds(items: list[Any]) -> Ints:
    """From integers, or from JSON values as buffers."""
    if items and isinstance(items[0], int):
        whole = integers(items)
        if whole.min() >= 0 and whole.max() < _LARGEST_NS // 1000:
            return whole * 1000
        return np.where((whole < _LARGEST_NS // 1000) & (whole > -_LARGEST_NS // 1000), whole * 1000, INVALID)
    joined = b",".join(items) + b","
    if items and not joined.translate(None, b"0123456789.,"):
        digits = np.fromstring(joined[:-1].replace(b".", b""), dtype=np.int64, sep=",")
        decimals = np.zeros(len(items), dtype=np.int64)
        if b"." in joined:
            characters = np.frombuffer(joined, dtype=np.uint8)
            points, commas = np.flatnonzero(characters == ord(".")), np.flatnonzero(characters == ord(","))
            owners = np.searchsorted(commas, points)
            decimals[owners] = commas[owners] - points - 1
        if decimals.max() < len(_SCALES) and (digits < _LARGEST_NS // _SCALES[decimals]).all():
            exact: Ints = digits * _SCALES[decimals]
            return exact
    return np.array([nanoseconds(bytes(item)) for item in items], dtype=np.int64)
