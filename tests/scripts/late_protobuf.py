"""Chooses protobuf's implementation after init_process_group, and even after a capture."""

import os

import torch.distributed as dist
import toy

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
toy.train()
os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
from google.protobuf.internal import api_implementation  # noqa: E402

print("implementation", api_implementation.Type())
