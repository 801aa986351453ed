"""A loopback port from which gRPC's connections are carried along a route that it cannot take.

gRPC speaks no WebSocket, and its own proxy support cannot say why a proxy refused.
"""

import asyncio
import os
import socket
import threading
from contextlib import suppress

from fedstride.common.transport.address import Address
from fedstride.common.transport.tunnel import SocketStream, splice
from fedstride.worker.rpc.proxy import Unreachable
from fedstride.worker.rpc.route import Route


class Relay:
    """Runs on a thread of its own until the process ends, and leads only to its route's end."""

    def __init__(self, route: Route) -> None:
        self._route, self._loop = route, asyncio.new_event_loop()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self._carrying: set[asyncio.Task[None]] = set()
        self.address = Address(*self._listener.getsockname())
        threading.Thread(
            target=self._loop.run_until_complete, args=[self._accept()], name="relay", daemon=True
        ).start()

    def probe(self) -> None:
        """Try the route, and raise `Unreachable` if it fails."""

        async def open_and_close() -> None:
            await (await self._route.open()).close()

        asyncio.run_coroutine_threadsafe(open_and_close(), self._loop).result()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(0.1)
                continue
            self._carrying.add(task := asyncio.create_task(self._carry(connection)))
            task.add_done_callback(self._carrying.discard)

    async def _carry(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            local = SocketStream(connection)
            try:
                remote = await self._route.open()
            except Unreachable:  # gRPC sees a closed connection, and the diagnosis finds the cause
                await local.close()
            else:
                await splice(local, remote)


_relays: dict[tuple[int, Route], Relay] = {}


def relay_for(route: Route) -> Relay:
    """This process's relay for the route, started on first use. A fork inherits no thread."""
    key = os.getpid(), route
    return _relays.get(key) or _relays.setdefault(key, Relay(route))
