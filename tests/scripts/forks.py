"""Forks children that train a little and leave through C's exit(), inside a window and after it."""

import ctypes
import os
import sys

import toy

job = toy.Toy()


def fork(label):
    pid = os.fork()
    if pid == 0:
        profiled = toy.being_profiled()
        for _ in range(3):
            job.step()
        ctypes.CDLL(None).printf(b"C output of the child;")
        sys.exit(8 if profiled else 7)
    print(f"child {label} gave {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])};")


was_profiled = False
for _ in toy.iterations():
    job.step()
    if toy.being_profiled() != was_profiled:
        was_profiled = not was_profiled
        fork("in the window" if was_profiled else "after the window")
print(f"ended after {job.steps} steps with {job.result()};")
