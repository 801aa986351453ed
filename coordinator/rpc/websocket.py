"""The tunnel's server, which joins each WebSocket to the coordinator's own gRPC port."""

import asyncio
import resource
import socket
from contextlib import suppress
from functools import partial
from typing import Any

from websockets.asyncio.server import ServerConnection, serve

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.transport.address import Address
from fedstride.common.transport.tunnel import (
    WEBSOCKET_OPTIONS,
    SocketStream,
    WebSocketStream,
    splice,
)

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class WebSocketServer:
    """Binds at once, and starts and stops as a gRPC server does. No request can change `target`."""

    def __init__(self, address: Address, target: Address) -> None:
        host = _LOOPBACK.get(target.host, target.host)
        self._target = socket.getaddrinfo(host, target.port, type=socket.SOCK_STREAM)[0]
        self._connections: set[ServerConnection] = set()
        is_ipv6 = ":" in address.host
        try:
            self._listener = socket.create_server(
                address,
                family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
                dualstack_ipv6=is_ipv6 and address.is_wildcard,
            )
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise FedstrideError(f"Cannot listen on {address}: {cause}.") from None
        self.address = address._replace(port=self._listener.getsockname()[1])

    async def start(self) -> None:
        # Each takes two descriptors beside gRPC's own, and gRPC may use two thirds of them all.
        most = min(limits.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        limited: Any = partial(_LimitedConnection, self._connections, most)
        self._server = await serve(
            self._forward,
            sock=self._listener,
            create_connection=limited,
            server_header=None,
            **WEBSOCKET_OPTIONS,
        )
        log.info("accepting WebSockets on %s", self.address)

    async def stop(self, grace: float) -> None:
        """Stop it after the gRPC server, whose last messages then have `grace` seconds to pass."""
        self._server.close(close_connections=False)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.wait_closed(), grace)
        for connection in list(self._connections):
            connection.transport.abort()

    async def _forward(self, connection: ServerConnection) -> None:
        family, *_, target = self._target
        with suppress(OSError), socket.socket(family) as inner:
            stream = SocketStream(inner)
            await asyncio.get_running_loop().sock_connect(inner, target)
            await splice(WebSocketStream(connection), stream)


class _LimitedConnection(ServerConnection):
    """Counts a connection from its first byte, and bounds what is queued for it."""

    def __init__(self, held: set[ServerConnection], most: int, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self._held, self._most = held, most

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if len(self._held) < self._most:
            self._held.add(self)
        else:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._held.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # The library answers every ping, even to a peer that reads nothing.
        if self.transport.get_write_buffer_size() > 4 * limits.TUNNEL_MESSAGE_BYTES:
            self.transport.abort()
