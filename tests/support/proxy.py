"""A TCP proxy on loopback that cuts, stalls, delays and throttles, and counts what passes."""

import asyncio
import threading
import time
from contextlib import suppress


class Proxy:
    """Directions are "up" (to the coordinator) and "down"."""

    def __init__(self, target_port):
        self.delay = 0.0
        self.bytes_per_second = None
        """For each direction, shared by all connections."""
        self.cut_after = {}
        """Bytes that a connection may carry in a direction."""
        self.idle_limit = None
        """Seconds of quiet after which, like a NAT, it forgets a connection."""
        self.carried = {"up": 0, "down": 0}
        self.connections = self.cuts = self.writes = 0
        self._target_port, self._writers = target_port, set()
        self._busy_until = {"up": 0.0, "down": 0.0}
        self._loop = asyncio.new_event_loop()
        self._flowing = asyncio.Event()
        self._flowing.set()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._call(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *_):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [w.transport.abort() for w in self._writers])

    def stall(self):
        self._loop.call_soon_threadsafe(self._flowing.clear)

    def resume(self):
        self._loop.call_soon_threadsafe(self._flowing.set)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _close(self):
        self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, from_worker, to_worker):
        writers, pumps = {to_worker}, []
        try:
            with suppress(OSError, asyncio.CancelledError):
                from_hub, to_hub = await asyncio.open_connection("127.0.0.1", self._target_port)
                writers.add(to_hub)
                self._writers |= writers
                self.connections += 1
                active = [time.monotonic()]
                ends = ("up", from_worker, to_hub), ("down", from_hub, to_worker)
                for direction, reader, writer in ends:
                    line = asyncio.Queue(8)
                    pumps.append(asyncio.create_task(self._read(direction, reader, line)))
                    pumps.append(asyncio.create_task(self._write(direction, line, writer, active)))
                await asyncio.wait(pumps[1::2], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._writers -= writers
            for pump in pumps:
                pump.cancel()
            for writer in writers:
                writer.close()

    async def _read(self, direction, reader, line):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                sent = max(self._busy_until[direction], time.monotonic())
                sent += len(data) / self.bytes_per_second if self.bytes_per_second else 0
                self._busy_until[direction] = sent
                await line.put((sent + self.delay, data))
        await line.put((0, b""))

    async def _write(self, direction, line, writer, active):
        passed = 0
        with suppress(OSError):
            while (item := await line.get())[1]:
                arrived, data = item
                await asyncio.sleep(arrived - time.monotonic())
                await self._flowing.wait()
                passed += len(data)
                is_forgotten = self.idle_limit and arrived - active[0] > self.idle_limit
                if is_forgotten or passed > self.cut_after.get(direction, passed):
                    self.cuts += 1
                    return
                active[0] = arrived
                self.carried[direction] += len(data)
                self.writes += 1
                writer.write(data)
                await writer.drain()
