"""One coordinator and 1,000 connected workers: `python -m benchmarks.scale`."""

import sys
import time
from contextlib import suppress
from statistics import median

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.contenders import fedstride
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.processes import Run, free_port, wait_for_port
from benchmarks.report import table
from benchmarks.work import Work

WORK = Work(megabytes=0.8, workers=1000, rounds=5)


def measure(per_round: int) -> list[object]:
    with Run(DEFAULT_FOLDER) as run:
        fedstride.write_job(run, WORK)
        port, health = free_port(), f"127.0.0.1:{free_port()}"
        coordinator = fedstride.start_coordinator(
            run, port, "--health", health, "--set", f"workers.per_round={per_round}"
        )
        wait_for_port(port)
        program = sys.executable, "-m", "benchmarks.programs.crowd"
        run.start("crowd", *program, "state", f"127.0.0.1:{port}", WORK.workers)
        # The health check is answered by the event loop that reads the heartbeats.
        stub, delays = health_pb2_grpc.HealthStub(grpc.insecure_channel(health)), []

        def probe() -> bool:
            began = time.monotonic()
            with suppress(grpc.RpcError):  # before the coordinator serves, and after
                stub.Check(health_pb2.HealthCheckRequest())
                delays.append(time.monotonic() - began)
            return coordinator.has_finished()

        run.wait_until(probe)
        lines = fedstride.lines(run)
        if any(len(line["workers"]) != per_round for line in lines):
            raise ValueError("a round went on without one of the workers")
        seconds = median(line["seconds"] for line in lines[1:])
        return [per_round, seconds, seconds / per_round * 1e3, max(delays[1:]), coordinator.peak_mb]


def main() -> None:
    titles = "Chosen", "Seconds a round", "ms a worker", "Longest stall, s", "Coordinator MB"
    print(table(titles, [measure(per_round) for per_round in (100, 300, 1000)]))


if __name__ == "__main__":
    main()
