"""A DDP loop over a DataLoader, in which phases are by turns absent, between samples, and sampling."""

import gc
import json
import random
import statistics
import sys
import time

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from gpuprof_agent import lifecycle
from gpuprof_agent.phases import sampler
from gpuprof_agent.phases.schedule import STEADY_LEVEL
from gpuprof_agent.steps import NEVER

layers, rounds, swept_megabytes = map(int, sys.argv[1:])
ballast = torch.zeros(swept_megabytes << 20, dtype=torch.uint8)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(layers))))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
batches = iter(DataLoader([torch.randn(8, 64)] * 10**6, batch_size=None))
steps = lifecycle.agent.steps
wrapper = DistributedDataParallel._pre_forward
pre_hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
our_hooks, our_callbacks = dict(pre_hooks), list(gc.callbacks)
choose = sampler.next_sampled_step


def step() -> float:
    ballast.add_(1)
    began = time.thread_time_ns()
    optimizer.zero_grad()
    model(next(batches)).sum().backward()
    optimizer.step()
    return (time.thread_time_ns() - began) / 1e3


def time_block(mode: str) -> float:
    DistributedDataParallel._pre_forward = wrapper.__wrapped__ if mode == "absent" else wrapper
    pre_hooks.clear()
    pre_hooks.update({} if mode == "absent" else our_hooks)
    gc.callbacks[:] = [] if mode == "absent" else our_callbacks
    # The real choice is still made, since it is part of the cost.
    sampler.next_sampled_step = lambda after, _: (
        choose(after, STEADY_LEVEL) and (after + 1 if mode == "sampling" else NEVER // 2)
    )
    steps.due = 0
    return statistics.fmean([step() for _ in range(7)][3:])


for _ in range(200):
    step()
modes = ["absent", "waiting", "sampling"]
blocks = [{mode: time_block(mode) for mode in random.sample(modes, len(modes))} for _ in range(rounds)]
added = {mode: statistics.median(block[mode] - block["absent"] for block in blocks) for mode in modes[1:]}
print(json.dumps(added | {"step": statistics.median(block["absent"] for block in blocks)}))
