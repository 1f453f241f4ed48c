"""Drive gpuprof from Python. Use it from a process of its own, not inside a rank: it loads grpcio.

from gpuprof_client import Client

with Client() as client:
    capture = client.capture(ranks=[0, 3], steps=20)
print(capture.state, [rank.trace for rank in capture.ranks])
"""

from gpuprof_client.client import Client
from gpuprof_client.cluster import Cluster
from gpuprof_client.results import Capture, RankInfo
from gpuprof_protos.errors import BusyError, GpuprofError, NotFoundError, UsageError
from gpuprof_protos.manifest import CaptureOptions, RankResult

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
