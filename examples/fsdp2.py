"""FSDP2 (`fully_shard`).

gpuprof-ctl run -- torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import torch
from tiny_task import Classifier, batches, init_distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = init_distributed()
mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
model = Classifier().to(device)
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for inputs, labels in batches(device):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
torch.distributed.destroy_process_group()
