"""A worker with no optimizer: each return of `Worker.serve` ends a step.

gpuprof-ctl run --step-on inference_worker:Worker.serve -- python examples/inference_worker.py
"""

import time

import torch
from tiny_task import Classifier, batches


class Worker:
    def __init__(self) -> None:
        self.model = Classifier().eval()

    @torch.inference_mode()
    def serve(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(inputs).argmax(dim=1)


worker = Worker()
for inputs, _ in batches(torch.device("cpu")):
    worker.serve(inputs)
    time.sleep(0.005)
