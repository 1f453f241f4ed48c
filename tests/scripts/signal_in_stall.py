"""A signal's handler raises just as the profiler has stopped. The job must get that exception."""

import functools
import signal
import sys

import torch
import toy


def on_signal(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError if sys.argv[1] == "caught" else SystemExit(42)


def signal_first(function, *args):
    torch.autograd.profiler._set_is_profiler_enabled = function
    signal.raise_signal(signal.SIGUSR1)


signal.signal(signal.SIGUSR1, on_signal)
job = toy.Toy()
armed = False
try:
    for _ in toy.iterations():
        if toy.being_profiled() and not armed:
            armed = True
            original = torch.autograd.profiler._set_is_profiler_enabled
            torch.autograd.profiler._set_is_profiler_enabled = functools.partial(signal_first, original)
        try:
            job.step()
        except TimeoutError:
            print("the job caught its own exception")
finally:
    print(f"ended after {job.steps} steps with {job.result()};")
