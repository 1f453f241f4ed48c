"""A signal arrives during a garbage collection, and its handler ends the job."""

import gc
import signal
import sys

import toy

toy.Toy().step()
signal.signal(signal.SIGALRM, lambda *_: sys.exit(42))
gc.disable()
heap = [[] for _ in range(1_000_000)]
signal.setitimer(signal.ITIMER_REAL, 0.005)
gc.collect()
while signal.getitimer(signal.ITIMER_REAL)[0]:
    pass
