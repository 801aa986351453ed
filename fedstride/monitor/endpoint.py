"""Serves /metrics over plain HTTP, at the one address that the operator names."""

import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.transport.address import Address


@contextmanager
def serving(address: Address, text: Callable[[], str]) -> Iterator[None]:
    try:
        server = _Server(address, text)
    except OSError as error:
        raise FedstrideError(
            f"Cannot listen on {address}: {error.strerror}. Give --prometheus another address."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        bound = address._replace(port=server.socket.getsockname()[1])
        log.info("Prometheus metrics are at http://%s/metrics", bound)
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):  # not HTTPServer, which waits on a reverse DNS lookup
    allow_reuse_address = daemon_threads = True
    _has_warned = False

    def __init__(self, address: Address, text: Callable[[], str]) -> None:
        self.text = text
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        if not self._has_warned:
            log.warning("a Prometheus scrape failed, and the run goes on: %r", sys.exc_info()[1])
        self._has_warned = True


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10  # seconds, so that a silent client does not keep its thread

    def handle(self) -> None:
        with suppress(ConnectionError):  # a scraper that hangs up is no concern of the run's
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(404, "Try /metrics")
            return
        body = self.server.text().encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """A line for each scrape would bury the run's own."""
