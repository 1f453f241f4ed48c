"""Two ranks with an expert each, whose router sends three quarters of all tokens to rank 0."""

import time

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single

dist.init_process_group("gloo")
trunk = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(trunk.parameters(), lr=0)
sent = [48, 16]
received = [sent[dist.get_rank()]] * 2

while True:
    tokens = all_to_all_single(torch.empty(sum(received), 8), trunk(torch.ones(64, 8)), received, sent)
    time.sleep(0.002 * len(tokens))
    all_to_all_single(torch.empty(64, 8), tokens, sent, received).sum().backward()
    optimizer.step()
