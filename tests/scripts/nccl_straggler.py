"""Ranks whose collectives, in the synthetic NCCL, take the times that a slow rank 1 would give them.

When told to hang, rank 1 stops calling and the others are left with a collective that never ends.
"""

import ctypes
import os
import threading
import time

import torch
import toy

caller = ctypes.CDLL(os.environ["CALLER_LIBRARY"])
torch.distributed.init_process_group("gloo")
caller.caller_run(b"load release=2.32")
caller.caller_run(f"init size=2 rank={toy.rank()}".encode())
job = toy.Toy()
hang = torch.zeros(1)
while not hang:
    job.step()
    time.sleep(0.045 if toy.rank() else 0.02)  # The hosts' times are alike, as they are with GPUs.
    caller.caller_run(f"op ns={100_000 if toy.rank() else 25_000_000} live=1".encode())
    hang.fill_(toy.told("hang"))
    torch.distributed.all_reduce(hang)
if not toy.rank():
    caller.caller_run(b"op fault=never_ends live=1")
threading.Event().wait()
