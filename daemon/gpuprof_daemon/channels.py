"""gRPC over unix sockets, and how our errors travel as status codes."""

from pathlib import Path
from urllib.parse import quote

import grpc

from gpuprof_protos.errors import BusyError, GpuprofError, NotFoundError, UsageError

STATUS_CODES = {
    UsageError: grpc.StatusCode.INVALID_ARGUMENT,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    BusyError: grpc.StatusCode.ABORTED,
    GpuprofError: grpc.StatusCode.FAILED_PRECONDITION,
}

_OPTIONS = (
    # grpcio would otherwise send the socket's path, which is not a valid authority.
    ("grpc.default_authority", "localhost"),
    # A shared subchannel would remember an earlier failure and back off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 256 << 20),
)


def unix_address(path: Path) -> str:
    return f"unix:{quote(bytes(path))}"


def unix_channel(path: Path) -> grpc.Channel:
    return grpc.insecure_channel(unix_address(path), options=_OPTIONS)
