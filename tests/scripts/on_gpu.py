"""DDP over NCCL on real GPUs. With the argument `graph`, it also replays a CUDA graph."""

import os
import sys

import torch
import toy
from torch.profiler import record_function

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
graph = None
if sys.argv[1:] == ["graph"]:
    graph, static = torch.cuda.CUDAGraph(), torch.zeros(8, device=device)
    with torch.cuda.graph(graph):
        doubled = static * 2
torch.distributed.init_process_group(
    "nccl", os.environ.get("INIT_METHOD"), rank=toy.rank(), world_size=int(os.environ["WORLD_SIZE"])
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).to(device))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.arange(2), num_workers=1)
for step, _ in enumerate(toy.iterations(), start=1):
    with record_function(f"work {step}"):
        optimizer.zero_grad()
        model(torch.randn(64, 512, device=device)).sum().backward()
    if graph:
        graph.replay()
    if step % 10 == 0:
        assert len(list(loader)) == 2
    optimizer.step()
torch.distributed.destroy_process_group()
