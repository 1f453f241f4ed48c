"""Ends, in the way that the argument names, when three steps of a window have been recorded."""

import os
import signal
import sys
import threading

import toy

how = sys.argv[1]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
reached = threading.Event()


def end(recorded):
    if recorded != 3 or how == "never":
        return False
    if how == "exception":
        raise ValueError("the job's own error")
    if how in ("SIGTERM", "SIGKILL"):
        os.kill(os.getpid(), getattr(signal, how))
    if how == "daemon-thread":
        reached.set()
        threading.Event().wait()
    return True


if how in ("thread", "daemon-thread"):
    threading.Thread(target=toy.train, args=(None, end), daemon=how == "daemon-thread").start()
    if how == "daemon-thread":
        reached.wait()
else:
    toy.train(after_step=end)
