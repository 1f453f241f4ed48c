"""A gloo operation is in flight at every step boundary, and rank 1 is slow to join it."""

import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import toy

dist.init_process_group("gloo")
job = toy.Toy()
pending, value = None, torch.zeros(1)
for _ in toy.iterations():
    job.work()
    if pending is not None:
        pending.wait()
    if toy.being_profiled():
        for _ in range(6000):  # So that the event lands in a block that is unmapped when it is freed.
            torch.empty(1)
    if toy.rank() == 1:
        time.sleep(0.3)
    if sys.argv[1] == "all_reduce":
        pending = dist.all_reduce(value, async_op=True)
    elif sys.argv[1] == "functional":
        pending = functional.all_reduce(value, "sum", dist.group.WORLD)
    else:
        pending = dist.isend(value, 0) if toy.rank() else dist.irecv(value, 1)
    job.optimizer.step()
