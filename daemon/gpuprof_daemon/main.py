"""gpuprofd: the node service and /metrics."""

import contextlib
import logging
import os
import signal
import sys
import time
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from gpuprof_daemon import retention
from gpuprof_daemon.control_socket import ControlSocket
from gpuprof_daemon.error_log import ErrorLog
from gpuprof_daemon.metrics.collector import NodeCollector
from gpuprof_daemon.node import NodeService
from gpuprof_daemon.sd_notify import notify
from gpuprof_daemon.settings import Settings, parse_settings
from gpuprof_protos import places
from gpuprof_protos.errors import GpuprofError, describe
from gpuprof_protos.names import printable

log = logging.getLogger("gpuprofd")

_SOCKET_CHECK_SECONDS = 2.0
_TIDY_SECONDS = 30.0


class _Stop(BaseException):
    """Raised on the main thread by SIGTERM and SIGINT."""


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="gpuprofd: %(message)s")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    try:
        _serve(parse_settings())
    except _Stop:
        log.info("stopped")
    except GpuprofError as error:
        log.error("%s", printable(str(error)))
        sys.exit(error.exit_code)


def _stop(number: int, frame: object) -> None:
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, signal.SIG_IGN)
    notify("STOPPING=1")
    raise _Stop


def _serve(settings: Settings) -> None:
    if settings.all_users and os.geteuid() != 0:
        raise GpuprofError("--all-users reads other users' directories, so it needs root; leave it out")
    runtime_dirs, data_dir = places.runtime_dirs(), places.data_dir()
    errors = ErrorLog()
    node = NodeService(runtime_dirs, data_dir, settings.retention)
    with contextlib.closing(ControlSocket(node, runtime_dirs[0], errors)) as control:
        places.check_data_dir(data_dir, create=True)
        control.ensure_serving()
        url = _serve_metrics(settings, runtime_dirs, errors)
        log.info("serving %s and %s; captures are kept in %s", url, control.path, data_dir)
        notify("READY=1")
        remembered, next_tidy = False, 0.0
        while True:
            try:
                control.ensure_serving()
                if time.monotonic() >= next_tidy:
                    next_tidy = time.monotonic() + min(_TIDY_SECONDS, settings.retention.max_age_seconds)
                    node.tidy()
                    if not remembered:
                        retention.remember(settings.retention, data_dir)
                        remembered = True
            except (GpuprofError, OSError) as error:
                errors.note("upkeep", str(error))
            time.sleep(_SOCKET_CHECK_SECONDS)


def _serve_metrics(settings: Settings, runtime_dirs: list[Path], errors: ErrorLog) -> str:
    registry = CollectorRegistry()
    registry.register(NodeCollector(runtime_dirs, errors, all_users=settings.all_users))
    ProcessCollector(registry=registry)
    host, port = settings.web_address
    shown = f"[{host}]" if ":" in host else host
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        reason = describe(error) if isinstance(error, OSError) else "that is not a host name"
        raise GpuprofError(
            f"cannot listen on {shown}:{port}: {reason}; choose another --web.listen-address"
        ) from error
    return f"http://{shown}:{server.server_port}/metrics"
