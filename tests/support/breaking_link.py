"""A TCP relay on loopback that drops each connection once it has carried so much from the server."""

import contextlib
import select
import socket
import socketserver
import threading


class BreakingLink(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, server_port, bytes_a_connection):
        super().__init__(("127.0.0.1", 0), None)
        self._server_port, self._limit = server_port, bytes_a_connection
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.carried_bytes = self.breaks = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        until = self.carried_bytes + self._limit
        with (
            socket.create_connection(("127.0.0.1", self._server_port)) as server,
            contextlib.suppress(OSError),
        ):
            while self.carried_bytes < until:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (client if source is server else server).sendall(data)
                self.carried_bytes += len(data) * (source is server)
            self.breaks += 1

    def close(self):
        self.shutdown()
        self.server_close()
