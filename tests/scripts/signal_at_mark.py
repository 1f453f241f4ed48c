"""A signal's handler raises just before or just after the agent marks one of a window's boundaries."""

import itertools
import signal
import sys

import toy

from gpuprof_agent.backends.torch_recorder import TorchRecorder

handler, moment, chosen = sys.argv[1], sys.argv[2], int(sys.argv[3])
marks, mark = itertools.count(), TorchRecorder.mark


def on_signal(*_):
    raise TimeoutError if handler == "caught" else SystemExit(42)


def mark_and_signal(recorder, step):
    is_chosen = next(marks) == chosen
    if is_chosen and moment == "before":
        signal.raise_signal(signal.SIGUSR1)
    mark(recorder, step)
    if is_chosen:
        signal.raise_signal(signal.SIGUSR1)


signal.signal(signal.SIGUSR1, on_signal)
TorchRecorder.mark = mark_and_signal
job = toy.Toy()
try:
    for _ in toy.iterations():
        try:
            job.step()
        except TimeoutError:
            print("the job caught its own exception")
finally:
    print(f"ended after {job.steps} steps with {job.result()};")
