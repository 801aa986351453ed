"""Serves a run's or a queue's figures to Prometheus, over plain HTTP at the address named."""

import re
import socket
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log, plain
from fedstride.common.transport.address import Address
from fedstride.coordinator.run.metrics import Line
from fedstride.coordinator.standing.queue import JobState, Queue
from fedstride.coordinator.status import State, Status


class Figures:
    """A Prometheus collector. The run's thread feeds it, and the server's threads read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._status = Status(state="starting")
        self._last: Line | None = None
        self._seconds = 0.0
        self._bytes = Counter({("up",): 0, ("down",): 0})
        self._updates = Counter({("counted",): 0, ("rejected",): 0, ("missing",): 0})
        self._site_updates: Counter[tuple[str, str]] = Counter()

    def show(self, status: Status) -> None:
        self._status = status

    def add(self, line: Line) -> None:
        with self._lock:
            self._last, self._seconds = line, self._seconds + line.seconds
            self._bytes.update({("up",): line.bytes_up, ("down",): line.bytes_down})
            for outcome, names in line.outcomes().items():
                self._updates[outcome,] += len(names)
                self._site_updates.update((name, outcome) for name in names)

    def collect(self) -> list[Metric]:
        return [family.metric() for family in self.families()]

    def families(self) -> list[_Family]:
        with self._lock:
            return list(self._families(self._status, self._last))

    def _families(self, status: Status, last: Line | None) -> Iterator[_Family]:
        states = {(each,): each == status.state for each in get_args(State)}
        yield _Family("state state", "1 for the run's present state.", states)
        if status.state == "starting":  # totals that began at 0 would look like a burst of work
            return
        # Without its reason, since each new text would be a new series.
        workers = Counter((re.split(":| for ", each.state)[0],) for each in status.workers)
        by_site = self._site_updates.copy()
        yield _Family("round", "Rounds finished.", {(): status.round})
        yield _Family("rounds_planned", "Rounds in the job.", {(): status.rounds})
        yield _Family("round_seconds", "The last round's time.", {(): last.seconds} if last else {})
        yield _Family("score source name", "The latest scores.", last.scores() if last else {})
        yield _Family("workers state", "Workers in each state.", workers)
        yield _Family("seconds_total", "Time spent in rounds.", {(): self._seconds})
        yield _Family("bytes_total direction", "Tensor bytes sent.", self._bytes.copy())
        yield _Family("updates_total outcome", "What became of updates.", self._updates.copy())
        yield _Family("site_updates_total site outcome", "The same, by site.", by_site)


class QueueFigures:
    """The collector of a standing coordinator: its jobs' states, and each running job's figures."""

    def __init__(self, queue: Queue) -> None:
        self._lock, self._queue = threading.Lock(), queue
        self._running: dict[str, Figures] = {}

    @contextmanager
    def of_job(self, name: str) -> Iterator[Figures]:
        """The job has series only within the block, or they would pile up for good."""
        with self._lock:
            figures = self._running[name] = Figures()
        try:
            yield figures
        finally:
            with self._lock:
                del self._running[name]

    def collect(self) -> list[Metric]:
        with self._lock:
            self._queue.refresh()
            states, running = Counter(job.state for job in self._queue.jobs), dict(self._running)
        counts = {(each,): states[each] for each in get_args(JobState.__value__)}
        merged: defaultdict[tuple[str, str], dict[Any, float | None]] = defaultdict(dict)
        for job, figures in running.items():
            for signature, meaning, samples in figures.families():
                labelled = {(*texts, job): value for texts, value in samples.items()}
                merged[f"{signature} job", meaning].update(labelled)
        families = [_Family(*key, samples) for key, samples in merged.items()]
        jobs = _Family("jobs state", "Submitted jobs in each state.", counts)
        return [family.metric() for family in (jobs, *families)]


class _Family(NamedTuple):
    signature: str
    """The metric's name, and then its labels."""
    meaning: str
    samples: Mapping[Any, float | None]
    """Keyed by the labels' texts."""

    def metric(self) -> Metric:
        name, *labels = self.signature.split()
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"fedstride_{name}", self.meaning, labels=labels)
        for texts, value in self.samples.items():
            if value is not None:
                family.add_metric(list(map(plain, texts)), value)
        return family


@contextmanager
def serving(address: Address, figures: Figures | QueueFigures) -> Iterator[None]:
    (registry := CollectorRegistry()).register(figures)
    try:
        server = _Server(address, _Handler.factory(registry))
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


class _Server(ThreadingTCPServer):  # the library's own waits on a reverse DNS lookup
    allow_reuse_address = daemon_threads = True
    _has_warned = False

    def __init__(self, address: Address, handler: type) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, handler)

    def handle_error(self, request: object, client_address: object) -> None:
        error = sys.exc_info()[1]
        if not (self._has_warned or isinstance(error, ConnectionError)):  # a scraper may hang up
            log.warning("a Prometheus scrape failed, and the run goes on: %r", error)
            self._has_warned = True


class _Handler(MetricsHandler):
    timeout = 10  # seconds, so that a silent client does not keep its thread

    def do_GET(self) -> None:
        if self.path.partition("?")[0] == "/metrics":
            super().do_GET()
        else:
            self.send_error(404, "Try /metrics")
