"""Copies a connection's bytes between sockets and WebSockets, with bounded buffers.

The bytes are gRPC's own mutual TLS, which nothing here can read or change.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed

from fedstride.common import limits

_SILENT = logging.Logger("websockets", logging.CRITICAL + 1)  # we report failures in our own words

WEBSOCKET_OPTIONS: dict[str, Any] = {
    "compression": None,  # ciphertext does not compress
    "ping_interval": None,  # gRPC's pings keep the link busy, and notice when it is dead
    "max_size": limits.TUNNEL_MESSAGE_BYTES,
    "max_queue": 2,
    "write_limit": limits.TUNNEL_MESSAGE_BYTES,
    "close_timeout": 2,
    "logger": _SILENT,
}


class SocketStream:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._loop = connection, asyncio.get_running_loop()

    async def read(self) -> AsyncIterator[bytes]:
        while data := await self._loop.sock_recv(self._socket, limits.TUNNEL_MESSAGE_BYTES):
            yield data

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a DataLoader's process may hold a copy


class WebSocketStream:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def read(self) -> AsyncIterator[bytes]:
        while True:
            # Frame by frame, since a message may have any number of them.
            async for data in self._connection.recv_streaming(decode=False):
                yield data

    async def write(self, data: bytes) -> None:
        await self._connection.send(data)

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):  # the library's own timeout omits a full write buffer
                await asyncio.wait_for(self._connection.close(), WEBSOCKET_OPTIONS["close_timeout"])
        finally:
            self._connection.transport.abort()


type Stream = SocketStream | WebSocketStream


async def splice(one: Stream, other: Stream) -> None:
    """Copy both ways until either stream ends, and then close both."""
    copies = [asyncio.create_task(_copy(one, other)), asyncio.create_task(_copy(other, one))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for copy in copies:
            copy.cancel()
        await asyncio.wait(copies)
        await asyncio.gather(one.close(), other.close())


async def _copy(source: Stream, sink: Stream) -> None:
    with suppress(OSError, ConnectionClosed):
        async for data in source.read():
            # While a write waits, the end of the source goes unseen.
            async with asyncio.timeout(limits.CHUNK_SECONDS):
                await sink.write(data)
