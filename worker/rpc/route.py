"""The way to the coordinator: directly or through a proxy, and in a WebSocket or not."""

import asyncio
import socket
import ssl
from functools import cache
from pathlib import Path
from typing import NamedTuple

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from fedstride.common.transport import tunnel
from fedstride.common.transport.address import (
    Address,
    Endpoint,
    WebSocketAddress,
    parse_endpoint,
    server_of,
)
from fedstride.worker.rpc.proxy import Proxy, Unreachable, proxy_for

OPEN_SECONDS = 10.0
# Where Debian, Red Hat, SUSE and Alpine keep the authorities that they trust.
_CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


class Route(NamedTuple):
    endpoint: Endpoint
    proxy: Proxy | None

    @classmethod
    def to(cls, address: str) -> Route:
        endpoint = parse_endpoint(address)
        return cls(endpoint, proxy_for(server_of(endpoint)))

    def __str__(self) -> str:
        way = f"through the proxy {self.proxy.address}" if self.proxy else "with no proxy"
        return f"{self.endpoint}, {way}"

    @property
    def is_direct(self) -> bool:
        return self.proxy is None and isinstance(self.endpoint, Address)

    def connect(self, timeout: float) -> socket.socket:
        """A connection to the endpoint's host and port. Raises `Unreachable`."""
        server = server_of(self.endpoint)
        if self.proxy:
            return self.proxy.connect(server, timeout)
        try:
            return socket.create_connection(server, timeout)
        except socket.gaierror, UnicodeError:
            cause = (
                f"the name {server.host} does not resolve; check it, or pass --coordinator, or "
                "ask IT whether this host needs https_proxy"
            )
        except ConnectionRefusedError:
            cause = f"nothing listens on port {server.port}; is the coordinator up?"
        except OSError as error:
            cause = (
                f"no answer from port {server.port} ({error.strerror or 'timed out'}); ask IT to "
                f"allow outbound TCP to {server}, or for a proxy to set in https_proxy"
            )
        raise Unreachable(cause)

    async def open(self) -> tunnel.Stream:
        """A stream whose other end is the coordinator's gRPC port. Raises `Unreachable`."""
        connection = await asyncio.to_thread(self.connect, OPEN_SECONDS)
        if not isinstance(self.endpoint, WebSocketAddress):
            return tunnel.SocketStream(connection)
        try:
            opened = await connect(
                str(self.endpoint),
                sock=connection,
                ssl=_outer_tls() if self.endpoint.is_secure else None,
                open_timeout=OPEN_SECONDS,
                user_agent_header="fedstride",
                **tunnel.WEBSOCKET_OPTIONS,
            )
        except (OSError, ValueError, WebSocketException) as error:  # a redirect is a ValueError
            connection.close()
            raise Unreachable(_explain(error, self.endpoint)) from None
        return tunnel.WebSocketStream(opened)


@cache
def _outer_tls() -> ssl.SSLContext:
    """Trusts the system's authorities, and those of SSL_CERT_FILE."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which many proxies' authorities fail
    # The worker binary's OpenSSL looks only where the system that built it keeps them.
    if ssl.get_default_verify_paths().cafile is None:
        for bundle in filter(Path.is_file, map(Path, _CA_BUNDLES)):
            context.load_verify_locations(bundle)
    return context


def _explain(error: Exception, address: WebSocketAddress) -> str:
    server = address.server
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the HTTPS certificate of {server} is not trusted "
            f"({error.verify_message.rstrip('.')}); if a proxy inspects TLS here, ask IT for its "
            "CA certificate as a PEM file, and set SSL_CERT_FILE to that file"
        )
    if response := getattr(error.__cause__ or error, "response", None):
        status = response.status_code
        if status >= 500:
            return (
                f"the web server at {server} cannot reach the coordinator ({status}); is the "
                "coordinator up, with --websocket?"
            )
        return (
            f"{address} answered {status} and opened no WebSocket; check the path, ask IT to allow "
            "WebSockets to that address, and have its ingress pass on the Upgrade header"
        )
    return (
        f"no WebSocket opens at {address} ({type(error).__name__}); check the port and whether it "
        "takes ws:// or wss://, and ask IT to allow WebSockets to that address"
    )
