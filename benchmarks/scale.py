"""One coordinator and 10,000 connected workers: `python -m benchmarks.scale`.

The workers enrol, connect and idle. Then come the rounds, a kill of the coordinator, its restart
and more rounds.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from sys import executable

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.contenders import fedstride
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.processes import Process, Run, free_port
from benchmarks.programs.crowd import Counts
from benchmarks.work import Work
from fedstride.common.storage import files
from fedstride.worker.rpc.channel import DEFAULT_LEASE
from fedstride.worker.rpc.link import beat_seconds

ROUNDS = 6  # before the kill


def show(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


class Trial:
    def __init__(self, run: Run, sites: int, chosen: int, megabytes: float) -> None:
        self.run, self.sites, self.chosen = run, sites, chosen
        self.port, self.health = free_port(), f"127.0.0.1:{free_port()}"
        self.stalls, self.silent, self._status_version = [0.0], 0, object()
        fedstride.write_job(run, Work(megabytes, sites, rounds=10_000))
        self.invite()
        self.coordinator = self.start_coordinator()
        self.crowd: Process | None = None

    def invite(self) -> None:
        names = "".join(f"site-{index}\n" for index in range(self.sites))
        (self.run.folder / "names").write_text(names)
        where = "--state", "state", "--advertise", f"127.0.0.1:{self.port}"
        began, listed = time.monotonic(), ("--names", "names", "--out-dir", "invitations")
        self.run.start("invite", fedstride.FEDSTRIDE, "invite", *listed, *where).wait()
        show(f"Invite {self.sites:,} sites in one command", f"{time.monotonic() - began:.1f} s")

    def start_coordinator(self) -> Process:
        more = "--health", self.health, "--set", f"workers.per_round={self.chosen}"
        return fedstride.start_coordinator(self.run, self.port, *more)

    def counts(self) -> Counts:
        path = self.run.folder / "counts.json"
        return files.read_record(path, Counts) if path.exists() else Counts()

    def rounds(self) -> int:
        path = self.run.folder / "state/metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def read_status(self) -> None:
        """Note the most workers that the coordinator has taken for silent at once."""
        path = self.run.folder / "state/status.json"
        if path.exists() and (version := files.version(path)) != self._status_version:
            self.silent = max(self.silent, path.read_bytes().count(b'"state":"silent'))
            self._status_version = version

    def wait(
        self, condition: Callable[[], bool], *, probes: bool = True
    ) -> tuple[float, float, float]:
        """The seconds until it holds, and the CPU seconds of the coordinator and of the crowd."""

        def clocks() -> tuple[float, float, float]:
            crowds = self.crowd.cpu_seconds() if self.crowd else 0
            return time.monotonic(), self.coordinator.cpu_seconds(), crowds

        def probe() -> bool:
            # The health check is answered by the event loop that reads the heartbeats.
            began = time.monotonic()
            with suppress(grpc.RpcError):  # before the coordinator serves
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                self.stalls.append(time.monotonic() - began)
            self.read_status()
            return condition()

        with grpc.insecure_channel(self.health, [("grpc.enable_http_proxy", 0)]) as channel:
            before = clocks()
            self.run.wait_until(probe if probes else condition)
            seconds, own, crowds = (now - then for now, then in zip(clocks(), before, strict=True))
        return seconds, own, crowds

    def connect(self) -> None:
        program = executable, "-m", "benchmarks.programs.crowd"
        self.crowd = self.run.start("crowd", *program, "invitations", "counts.json")
        seconds, cpu, _ = self.wait(lambda: self.counts().connected == self.sites)
        show("Enrol and connect them all", f"{seconds:.0f} s ({cpu:.0f} CPU s)")

    def idle(self, who: str) -> None:
        self.wait((self.run.folder / "state/status.json").exists)
        until = time.monotonic() + beat_seconds(DEFAULT_LEASE, self.sites)
        seconds, cpu, _ = self.wait(lambda: time.monotonic() > until, probes=False)
        show(f"Coordinator's CPU, idle with {who}", f"{cpu / seconds:.1%} of a core")

    def train(self) -> None:
        (self.run.folder / "ready").touch()
        self.wait(lambda: self.rounds() >= 1)
        first = self.rounds()
        _, cpu, crowds = self.wait(lambda: self.rounds() >= first + ROUNDS - 1)
        lines = fedstride.lines(self.run)
        seconds = median(line["seconds"] for line in lines[first:])
        each = 1e3 / self.chosen / (len(lines) - first)
        show(f"A round of {self.chosen:,}", f"{seconds:.2f} s")
        show("Time for a chosen worker", f"{seconds / self.chosen * 1e3:.2f} ms")
        show("Coordinator's CPU for a chosen worker, heartbeats included", f"{cpu * each:.2f} ms")
        show("The clients' own CPU for a chosen worker", f"{crowds * each:.2f} ms")
        counts = self.counts()
        show("Missed heartbeats", f"{counts.missed}; the longest gap is {counts.longest_gap:.1f} s")
        broken = counts.connections - self.sites
        show("Leases that ran out; streams that broke", f"{self.silent}; {broken}")
        show("Longest stall of the coordinator's event loop", f"{max(self.stalls):.2f} s")
        show("Coordinator's peak memory", f"{self.coordinator.peak_mb:,.0f} MB")

    def restart(self) -> None:
        earlier, killed = self.counts().connections, time.monotonic()
        self.coordinator.kill()
        finished, self.coordinator = self.rounds(), self.start_coordinator()

        def are_back() -> bool:
            counts = self.counts()
            return counts.connected == self.sites <= counts.connections - earlier

        _, cpu, _ = self.wait(are_back)
        show(
            "From a kill until all are back", f"{time.monotonic() - killed:.0f} s ({cpu:.0f} CPU s)"
        )
        self.wait(lambda: self.rounds() > finished)
        show("From the kill until a round has finished", f"{time.monotonic() - killed:.0f} s")
        show("Peak memory after the restart", f"{self.coordinator.peak_mb:,.0f} MB")
        lacking = sum(self.chosen - len(line["workers"]) for line in fedstride.lines(self.run))
        show("Chosen workers that a round went without", f"{lacking}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=10_000)
    parser.add_argument("--chosen", type=int, default=1000, help="for each round")
    parser.add_argument("--megabytes", type=float, default=0.8, help="of the model")
    print("| Measure | Result |\n| --- | --- |")
    with Run(DEFAULT_FOLDER) as run:
        trial = Trial(run, **vars(parser.parse_args()))
        trial.idle("all invited")
        trial.connect()
        trial.idle("all connected")
        trial.train()
        trial.restart()


if __name__ == "__main__":
    main()
