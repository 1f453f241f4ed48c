"""Profile data-parallel training with each fault in turn: `slow_rank.py DIRECTORY FAULT...`.

Rank 1 of 3 has the fault. The traces are torch.profiler's own, in DIRECTORY/FAULT/.
"""

import gc
import os
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # The optimizer imports it, which is slow: once, before the fork.
from torch import distributed, nn, profiler
from torch.utils.data import DataLoader, Dataset

RANKS, SLOW_RANK = 3, 1
STEPS, WARM_UP = 9, 2
DELAY_SECONDS = 0.08
BATCH = 32


class Samples(Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return (WARM_UP + STEPS) * BATCH

    def __getitem__(self, index):
        if self.fault == "loader" and index % BATCH == 0:
            time.sleep(DELAY_SECONDS)
        return torch.full((256,), index / 1000)


class Detour(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, values):
        if self.fault == "forward":
            time.sleep(DELAY_SECONDS)
        elif self.fault == "matmul":
            until = time.monotonic() + DELAY_SECONDS
            while time.monotonic() < until:
                torch.ones(512, 512) @ torch.ones(512, 512)
        elif self.fault == "backward":
            values.register_hook(lambda _: time.sleep(DELAY_SECONDS))
        return values


def train(rank, directory, words):
    fault = words[0] if rank == SLOW_RANK or words[0] == "rotating" else "none"
    norm = nn.BatchNorm1d(256) if "buffers" in words else nn.Identity()
    layers = nn.Sequential(nn.Linear(256, 256), norm, Detour(fault), nn.Linear(256, 8))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    directory.mkdir(parents=True, exist_ok=True)
    with profiler.profile(
        schedule=profiler.schedule(wait=0, warmup=WARM_UP, active=STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(directory / f"{rank}.json")),
        record_shapes=True,
        profile_memory="memory" in words,
        with_stack="stacks" in words,
    ) as recording:
        for step, batch in enumerate(DataLoader(Samples(fault), batch_size=BATCH)):
            if fault == "gc":
                gc.collect()
            elif fault == "rotating" and step % RANKS == rank:
                time.sleep(DELAY_SECONDS)
            with profiler.record_function('say "when"' if "quotes" in words else "clear"):
                optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            recording.step()


def run_rank(rank, directory, faults):
    distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=RANKS)
    for fault in faults:
        train(rank, directory / fault, fault.split("+"))
        distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    arguments = (Path(os.path.abspath(sys.argv[1])), sys.argv[2:])
    arguments[0].mkdir(parents=True, exist_ok=True)
    torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="fork")
