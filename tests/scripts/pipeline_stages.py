"""A pipeline of two stages under the named schedule of torch's. It forks its own ranks, and runs for ever."""

import os
import sys
import time

import torch
import torch._dynamo  # The optimizer would import it in each rank.
from torch import distributed, nn
from torch.distributed import pipelining

rank = next((rank for rank in range(2) if os.fork() == 0), None)
if rank is None:
    sys.exit(os.wait()[1] != 0)
os.environ.update(RANK=str(rank), WORLD_SIZE="2")
distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
model = nn.Linear(4, 4)
stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
schedule = getattr(pipelining, sys.argv[1])(stage, 4, loss_fn=nn.MSELoss())
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.ones(8, 4)
while True:
    schedule.step(target=batch) if rank else schedule.step(batch)
    optimizer.step()
    time.sleep(0.05)
