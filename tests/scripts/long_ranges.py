"""A range opens under one profiler and closes under the next. Without a guard that corrupts the heap."""

import sys

import torch
import toy
from torch.profiler import profile, record_function

opened = []


def open_range():
    for _ in range(6000):  # So that the event lands in a block that is unmapped when it is freed.
        torch.empty(1)
    opened.append(record_function("epoch").__enter__())


def swap(recorded):
    if recorded == 1:
        while opened:
            opened.pop().__exit__(None, None, None)
        open_range()


if sys.argv[1:] == ["own-profiler-first"]:
    with profile() as own:
        open_range()
    del own
toy.train(after_step=swap)
