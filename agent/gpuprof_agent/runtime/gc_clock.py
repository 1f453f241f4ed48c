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

total_ns = deque([0, 0], maxlen=2)
"""So far, and before the latest collection."""


def install() -> None:
    began = deque([time.monotonic_ns()], maxlen=1)
    clock = iter(time.monotonic_ns, None)
    lengths = map(operator.sub, clock, map(began.__getitem__, itertools.repeat(0)))
    totals = itertools.accumulate(lengths)
    actions = {"start": map(began.append, clock), "stop": map(total_ns.appendleft, totals)}
    properties = {phase: property(functools.partial(next, action)) for phase, action in actions.items()}
    # The collector calls it with (phase, info), which reads the property of that name.
    gc.callbacks.append(functools.partial(getattr, type("Timer", (), properties)()))
