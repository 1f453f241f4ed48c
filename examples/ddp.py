"""Plain DistributedDataParallel.

gpuprof-ctl run -- torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import torch
from tiny_task import Classifier, batches, init_distributed

device = init_distributed()
model = torch.nn.parallel.DistributedDataParallel(Classifier().to(device))
optimizer = torch.optim.AdamW(model.parameters())
for inputs, labels in batches(device):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
torch.distributed.destroy_process_group()
