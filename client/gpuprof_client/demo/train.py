"""The demo's job: an ordinary DDP training loop that knows nothing about gpuprof. One rank is slow."""

import os
import time
from collections.abc import Iterator

import torch

_LONGEST_RUN_SECONDS = 600
_SLOW_RANK, _SLOW_READ_SECONDS = "3", 0.06


class Batches(torch.utils.data.IterableDataset[tuple[torch.Tensor, torch.Tensor]]):
    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        deadline = time.monotonic() + _LONGEST_RUN_SECONDS
        while time.monotonic() < deadline:
            if os.environ["RANK"] == _SLOW_RANK:
                time.sleep(_SLOW_READ_SECONDS)
            yield torch.randn(64, 256), torch.randint(10, (64,))


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs, labels in torch.utils.data.DataLoader(Batches(), batch_size=None):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
