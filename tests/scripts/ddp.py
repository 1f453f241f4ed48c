"""Data-parallel training. With the argument `zero`, under ZeroRedundancyOptimizer."""

import os
import sys

import torch
import toy
from torch.distributed import init_process_group
from torch.distributed.optim import ZeroRedundancyOptimizer

init_process_group(
    "gloo", os.environ.get("INIT_METHOD"), rank=toy.rank(), world_size=int(os.environ["WORLD_SIZE"])
)
job = toy.Toy()
job.model = torch.nn.parallel.DistributedDataParallel(job.model)
if sys.argv[1:] == ["zero"]:
    job.optimizer = ZeroRedundancyOptimizer(job.model.parameters(), torch.optim.SGD, lr=0.01)
for _ in toy.iterations():
    job.step()
