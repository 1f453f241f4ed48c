"""FSDP1 with the original parameters, of which each rank's optimizer holds different slices."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

torch.distributed.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Linear(32, 1))
model = FullyShardedDataParallel(layers, device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
while True:
    optimizer.zero_grad()
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
