"""Real NCCL traffic between two ranks, which share one GPU if there is no second."""

import os

import torch
import toy

import gpuprof_agent

COUNT = 1 << 20

rank = toy.rank()
# As two hosts, the ranks pass NCCL's check for a shared GPU, and talk over sockets on loopback.
os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_MAX_CTAS="2")
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl", device_id=device)
values, gathered = torch.zeros(COUNT, device=device), torch.empty(2 * COUNT, device=device)


def step():
    values.fill_(rank + 1)
    torch.distributed.all_reduce(values)
    torch.distributed.all_gather_into_tensor(gathered, values)
    (torch.distributed.recv if rank else torch.distributed.send)(values, 1 - rank)
    assert gathered.eq(3).all().item()
    gpuprof_agent.step()


for _ in range(10):
    step()
print(f"rank {rank} paused", flush=True)
toy.wait_until_told("go on")
while True:
    step()
