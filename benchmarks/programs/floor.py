"""Both ends of the floor. Arguments: a name, the work, a port, and 1 for durable writes or 0."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import grpc

from benchmarks.processes import wait_for_port
from benchmarks.work import Work

CHUNK_BYTES = 2**20


def chunk_sizes(work: Work) -> list[int]:
    total = work.model_bytes
    return [min(CHUNK_BYTES, total - start) for start in range(0, total, CHUNK_BYTES)]


def save(chunks: list[bytes], name: str) -> None:
    with Path(f"{name}.new").open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
    Path(f"{name}.new").replace(f"{name}.global")


class Coordinator:
    def __init__(self, work: Work, durable: bool) -> None:
        self.work = work
        self.durable = durable
        self.sizes = chunk_sizes(work)
        # Each chunk has its own byte, so that the check notices one out of place.
        self.chunks = [bytes([n % 256]) * size for n, size in enumerate(self.sizes)]
        self.barrier = asyncio.Barrier(work.workers)
        self.round_ends: list[float] = []
        self.joined = 0
        self.done = asyncio.Event()

    async def exchange(self, _requests: object, stream: Any) -> None:
        self.joined += 1
        leads = self.joined == 1  # the first worker's update becomes the next global
        try:
            for _ in range(self.work.rounds):
                for chunk in self.chunks:
                    await stream.write(chunk)
                update = []
                for size in self.sizes:
                    chunk = await stream.read()
                    if chunk is grpc.aio.EOF or len(chunk) != size:
                        raise ValueError("an update was cut short")
                    if leads:
                        update.append(chunk)
                await self.barrier.wait()
                if leads:
                    self.chunks = update
                    if self.durable:
                        save(update, "coordinator")
                    self.round_ends.append(time.time())
                await self.barrier.wait()
        finally:
            self.done.set()

    def check(self) -> None:
        for n, (chunk, size) in enumerate(zip(self.chunks, self.sizes, strict=True)):
            if chunk != bytes([n % 256]) * size:
                raise ValueError(f"chunk {n} of the final model differs from the first model's")


async def run_coordinator(work: Work, port: int, durable: bool) -> None:
    coordinator = Coordinator(work, durable)
    methods = {"Exchange": grpc.stream_stream_rpc_method_handler(coordinator.exchange)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Floor", methods)],
        options=[("grpc.so_reuseport", 0)],
    )
    credentials = grpc.ssl_server_credentials(
        [(Path("coordinator.key").read_bytes(), Path("coordinator.crt").read_bytes())],
        root_certificates=Path("worker.crt").read_bytes(),
        require_client_auth=True,
    )
    server.add_secure_port(f"127.0.0.1:{port}", credentials)
    await server.start()
    await coordinator.done.wait()
    await server.stop(grace=5)
    coordinator.check()
    Path("round_ends.json").write_text(json.dumps(coordinator.round_ends))


async def run_worker(name: str, work: Work, port: int, durable: bool) -> None:
    files = "coordinator.crt", "worker.key", "worker.crt"
    credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() for file in files))
    options = [("grpc.ssl_target_name_override", "coordinator"), ("grpc.enable_http_proxy", 0)]
    sizes = chunk_sizes(work)
    wait_for_port(port)
    async with grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
        stream = channel.stream_stream("/Floor/Exchange")()
        for _ in range(work.rounds):
            chunks = [await stream.read() for _ in sizes]
            if durable:
                save(chunks, name)
            while chunks:
                await stream.write(chunks.pop(0))
        await stream.code()


def main(name: str, work: Work, port: int, durable: bool) -> None:
    if name == "coordinator":
        asyncio.run(run_coordinator(work, port, durable))
    else:
        asyncio.run(run_worker(name, work, port, durable))


if __name__ == "__main__":
    main(sys.argv[1], Work.from_argument(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1")
