"""The time that garbage collection has taken, measured without running any Python code.

A signal that arrives during a collection is handled in the first Python code to run after it. In an
ordinary callback, what the handler raised (the job's own sys.exit, say) would be printed and dropped.
"""

import functools
import gc
import itertools
import operator
import time
from collections import deque

total_ns = [0, 0]
"""So far, and before the latest collection. The step hook reads it, and a list is the quickest to read."""
spans_ns: deque[tuple[int, int]] = deque(maxlen=1024)
"""The length and the monotonic start of the latest collections that were not too short to matter."""

# Shorter ones come by the hundred, and hardly add up to a finding.
_SHORTEST_NS = 100_000


def install() -> None:
    began = deque([time.monotonic_ns()], maxlen=1)
    clock = iter(time.monotonic_ns, None)
    starts = map(began.__getitem__, itertools.repeat(0))
    lengths = map(operator.sub, clock, starts)
    totals = itertools.accumulate(lengths)
    with_earlier = zip(totals, map(total_ns.__getitem__, itertools.repeat(0)), strict=False)
    store = map(total_ns.__setitem__, itertools.repeat(slice(2)), with_earlier)
    as_lists_of_one = zip(zip(lengths, starts, strict=False), strict=False)
    keep = map(spans_ns.extend, map(filter, itertools.repeat((_SHORTEST_NS,).__le__), as_lists_of_one))
    actions = {"start": map(began.append, clock), "stop": zip(store, keep, strict=False)}
    properties = {phase: property(functools.partial(next, action)) for phase, action in actions.items()}
    # The collector calls it with (phase, info), which reads the property of that name.
    gc.callbacks.append(functools.partial(getattr, type("Timer", (), properties)()))
