"""Serve the node service over gRPC on a unix socket, with health checks and reflection."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gpuprof_daemon.channels import STATUS_CODES, unix_address
from gpuprof_daemon.error_log import ErrorLog
from gpuprof_daemon.node import Node
from gpuprof_protos.errors import GpuprofError
from gpuprof_protos.v1 import node_pb2

_SERVICE = node_pb2.DESCRIPTOR.services_by_name["Node"]


def serve(node: Node, socket: Path, errors: ErrorLog) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(max_workers=16))
    handlers = {method.name: _handler(node, method, errors) for method in _SERVICE.methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])
    health_service = health.HealthServicer()
    health_service.set(_SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection(
        [_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    server.add_insecure_port(unix_address(socket))
    socket.chmod(0o600)
    server.start()
    return server


def _handler(node: Node, method: Any, errors: ErrorLog) -> "grpc.RpcMethodHandler[Any, Any]":
    implementation = getattr(node, re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower())

    @contextlib.contextmanager
    def errors_as_status(context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
        except GpuprofError as error:
            context.abort(STATUS_CODES.get(type(error), STATUS_CODES[GpuprofError]), str(error))
        except Exception as error:
            errors.note("rpc", f"{method.name} failed: {traceback.format_exc()}")
            context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")

    def unary(request: Any, context: grpc.ServicerContext) -> Any:
        with errors_as_status(context):
            return implementation(request)

    def streaming(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        with errors_as_status(context):
            yield from implementation(request)

    decode = getattr(node_pb2, method.input_type.name).FromString
    encode = getattr(node_pb2, method.output_type.name).SerializeToString
    if method.output_type.name == "Chunk":
        return grpc.unary_stream_rpc_method_handler(streaming, decode, encode)
    return grpc.unary_unary_rpc_method_handler(unary, decode, encode)
