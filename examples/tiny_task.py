"""The model and random data that the examples share."""

import os
from collections.abc import Iterator

import torch

FEATURES, CLASSES, STEPS = 64, 10, 100_000


class Classifier(torch.nn.Sequential):
    def __init__(self) -> None:
        super().__init__(torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES))


def init_distributed() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.distributed.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl")
    return device


def batches(device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for _ in range(STEPS):
        yield torch.randn(32, FEATURES, device=device), torch.randint(CLASSES, (32,), device=device)
