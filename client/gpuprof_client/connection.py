"""Reach this node: through gpuprofd if one serves the user's runtime directory, else in this process."""

import contextlib
from pathlib import Path

from gpuprof_daemon import discovery, retention
from gpuprof_daemon.node import Node, NodeService
from gpuprof_protos import places


def daemon_socket() -> Path | None:
    sockets = map(places.daemon_socket, discovery.own_runtime_dirs(places.runtime_dirs()))
    return next((socket for socket in sockets if socket.is_socket()), None)


def local_node(resources: contextlib.ExitStack) -> Node:
    socket = daemon_socket()
    if socket is None:
        return _in_process(None)
    from gpuprof_daemon.node_client import DaemonNode  # gRPC takes a while to import.

    return resources.enter_context(contextlib.closing(DaemonNode(socket, _in_process)))


def _in_process(data_dir: Path | None) -> Node:
    data_dir = data_dir or places.data_dir()
    return NodeService(places.runtime_dirs(), data_dir, retention.for_client(data_dir))
