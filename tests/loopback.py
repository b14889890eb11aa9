"""Servers on this machine, for the length of a test."""

import socket
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def serving(handler, tls=None):
    """Yields the port. `tls` is an `ssl.SSLContext`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
