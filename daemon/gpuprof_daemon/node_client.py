"""Reach a node service through gpuprofd, and go on without it if it dies."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from gpuprof_daemon.channels import STATUS_CODES, unix_channel
from gpuprof_daemon.node import Node
from gpuprof_protos.errors import GpuprofError
from gpuprof_protos.v1 import node_pb2 as pb

Response = TypeVar("Response", bound=Message)

_SERVICE = pb.DESCRIPTOR.services_by_name["Node"].full_name
_ERRORS = {code: error for error, code in STATUS_CODES.items()}
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
_READ_SECONDS, _CONTROL_SECONDS, _TRANSFER_SECONDS = 5.0, 60.0, 3600.0


class DaemonNode:
    """`stand_in` makes a node service in this process, given the daemon's data directory if known."""

    def __init__(self, socket: Path, stand_in: Callable[[Path | None], Node]) -> None:
        self._channel = unix_channel(socket)
        self._stand_in = stand_in
        self._local: Node | None = None
        self._data_dir: Path | None = None

    def close(self) -> None:
        self._channel.close()

    def list_ranks(self, request: pb.ListRanksRequest) -> pb.ListRanksResponse:
        reply = self._call("ListRanks", request, pb.ListRanksResponse, _READ_SECONDS)
        return self._fallback().list_ranks(request) if reply is None else reply

    def reserve(self, request: pb.ReserveRequest) -> pb.ProgressResponse:
        reply = self._call("Reserve", request, pb.ProgressResponse, _CONTROL_SECONDS)
        return self._fallback().reserve(request) if reply is None else reply

    def arm(self, request: pb.ArmRequest) -> pb.ProgressResponse:
        reply = self._call("Arm", request, pb.ProgressResponse, _CONTROL_SECONDS)
        return self._fallback().arm(request) if reply is None else reply

    def get_capture(self, request: pb.CaptureRequest) -> pb.Capture:
        reply = self._call("GetCapture", request, pb.Capture, _READ_SECONDS)
        if reply is None:
            return self._fallback().get_capture(request)
        self._data_dir = Path(reply.directory).parent
        return reply

    def cancel(self, request: pb.CaptureRequest) -> pb.Capture:
        reply = self._call("Cancel", request, pb.Capture, _CONTROL_SECONDS)
        return self._fallback().cancel(request) if reply is None else reply

    def list_captures(self, request: pb.ListCapturesRequest) -> pb.ListCapturesResponse:
        reply = self._call("ListCaptures", request, pb.ListCapturesResponse, _CONTROL_SECONDS)
        return self._fallback().list_captures(request) if reply is None else reply

    def read_trace(self, request: pb.ReadTraceRequest) -> Iterator[pb.Chunk]:
        received = 0
        if not self._local:
            stub: Any = self._channel.unary_stream(
                f"/{_SERVICE}/ReadTrace", pb.ReadTraceRequest.SerializeToString, pb.Chunk.FromString
            )
            try:
                for chunk in stub(request, timeout=_TRANSFER_SECONDS):
                    received += len(chunk.data)
                    yield chunk
                return
            except grpc.RpcError as error:
                _raise_unless_gone(error)
        for chunk in self._fallback().read_trace(request):
            yield pb.Chunk(data=chunk.data[received:])
            received = max(0, received - len(chunk.data))

    def _call(self, method: str, request: Message, kind: type[Response], timeout: float) -> Response | None:
        """None if the daemon is gone. Every call can safely be repeated."""
        if self._local:
            return None
        stub: Any = self._channel.unary_unary(
            f"/{_SERVICE}/{method}", type(request).SerializeToString, kind.FromString
        )
        try:
            reply: Response = stub(request, timeout=timeout)
        except grpc.RpcError as error:
            _raise_unless_gone(error)
            return None
        return reply

    def _fallback(self) -> Node:
        self._local = self._local or self._stand_in(self._data_dir)
        return self._local


def _raise_unless_gone(error: Any) -> None:
    if error.code() in _ERRORS:
        raise _ERRORS[error.code()](error.details()) from None
    if error.code() not in _GONE:
        raise GpuprofError(f"gpuprofd failed ({error.details()}); see its log") from None
