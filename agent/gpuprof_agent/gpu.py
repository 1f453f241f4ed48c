"""What can be learned about the job's GPUs without initialising CUDA or creating a context."""

import torch

from gpuprof_agent import torch_private
from gpuprof_protos.page import Gpu

_MOST_REPORTED = 16


def devices_with_context() -> list[int]:
    if not torch.cuda.is_initialized():
        return []
    return [device for device in range(torch.cuda.device_count()) if torch_private.has_cuda_context(device)]


def memory_by_device() -> list[Gpu]:
    """The devices on which torch's allocator holds memory."""
    gpus = []
    for device in devices_with_context():
        try:
            stats = torch.cuda.memory_stats_as_nested_dict(device)
            allocated, reserved = (
                stats[kind]["all"]["current"] for kind in ("allocated_bytes", "reserved_bytes")
            )
        except (RuntimeError, KeyError):  # A pluggable allocator keeps no statistics.
            continue
        if reserved:
            gpus.append(Gpu(_uuid(device), allocated, reserved))
    return gpus[:_MOST_REPORTED]


def _uuid(device: int) -> str:
    """Spelled as NVML and dcgm-exporter spell it."""
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    return f"GPU-{uuid}" if uuid else f"cuda:{device}"


def synchronize() -> None:
    for device in devices_with_context():
        torch.cuda.synchronize(device)


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
