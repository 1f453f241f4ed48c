"""Serve /metrics. prometheus_client's formatter checks every label anew, at half a scrape's cost."""

import contextlib
import functools
import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry
from prometheus_client.utils import floatToGoString

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def render(registry: CollectorRegistry) -> bytes:
    lines = []
    for metric in registry.collect():
        name = metric.name + "_total" * (metric.type == "counter")
        lines += [f"# HELP {name} {metric.documentation}", f"# TYPE {name} {metric.type}"]
        lines += [
            f"{sample.name}{_labels(*sample.labels.items())} {floatToGoString(sample.value)}"
            for sample in metric.samples
        ]
    return "\n".join([*lines, ""]).encode(errors="replace")


@functools.lru_cache(maxsize=1 << 14)
def _labels(*pairs: tuple[str, str]) -> str:
    text = ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in sorted(pairs))
    return text and f"{{{text}}}"


def serve_metrics(host: str, port: int, registry: CollectorRegistry) -> int:
    """Returns the port. Raises OSError."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            page = render(registry)
            self.send_response(200)
            self.send_header("Content-Type", _CONTENT_TYPE)
            if "gzip" in self.headers.get("Accept-Encoding", ""):
                page = gzip.compress(page, 1)
                self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(page)))
            with contextlib.suppress(OSError):
                self.end_headers()
                self.wfile.write(page)

        def log_message(self, format: str, *args: object) -> None:
            """A line for each scrape would be noise."""

    class Server(ThreadingHTTPServer):
        address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]

    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
    return server.server_port
