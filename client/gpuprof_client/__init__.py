"""Drive gpuprof from Python. Use it from a process of its own, not inside a rank: it loads grpcio.

from gpuprof_client import Client

with Client() as client:
    capture = client.capture(ranks=[0, 3], steps=20)
print(capture.state, [rank.trace for rank in capture.ranks])
"""

import importlib
from typing import TYPE_CHECKING

from gpuprof_client.cluster import Cluster
from gpuprof_protos.errors import BusyError, GpuprofError, NotFoundError, UsageError
from gpuprof_protos.manifest import CaptureOptions, RankResult

if TYPE_CHECKING:
    from gpuprof_client.client import Client
    from gpuprof_client.results import Capture, RankInfo
else:

    def __getattr__(name: str) -> object:
        """Late, because `run` and `report` start a tenth of a second sooner without them."""
        if name not in ("Client", "Capture", "RankInfo"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("gpuprof_client.client"), name)


__all__ = [
    "BusyError",
    "Capture",
    "CaptureOptions",
    "Client",
    "Cluster",
    "GpuprofError",
    "NotFoundError",
    "RankInfo",
    "RankResult",
    "UsageError",
]
