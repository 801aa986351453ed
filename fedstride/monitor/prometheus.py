"""Serves a run's figures to Prometheus, over plain HTTP at the one address that is named."""

import re
import socket
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from socketserver import ThreadingTCPServer
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log, plain
from fedstride.common.transport.address import Address
from fedstride.coordinator.run.metrics import Line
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
        with self._lock:
            return list(self._families(self._status, self._last))

    def _families(self, status: Status, last: Line | None) -> Iterator[Metric]:
        states = {(each,): each == status.state for each in get_args(State)}
        yield _family("state state", "1 for the run's present state.", states)
        if status.state == "starting":  # totals that began at 0 would look like a burst of work
            return
        # Without its reason, since each new text would be a new series.
        workers = Counter((re.split(":| for ", each.state)[0],) for each in status.workers)
        yield _family("round", "Rounds finished.", {(): status.round})
        yield _family("rounds_planned", "Rounds in the job.", {(): status.rounds})
        yield _family("round_seconds", "The last round's time.", {(): last.seconds} if last else {})
        yield _family("score source name", "The latest scores.", last.scores() if last else {})
        yield _family("workers state", "Workers in each state.", workers)
        yield _family("seconds_total", "Time spent in rounds.", {(): self._seconds})
        yield _family("bytes_total direction", "Tensor bytes sent.", self._bytes)
        yield _family("updates_total outcome", "What became of updates.", self._updates)
        yield _family("site_updates_total site outcome", "The same, by site.", self._site_updates)


def _family(signature: str, meaning: str, samples: Mapping[Any, float | None]) -> Metric:
    """`signature` is the metric's name and its labels. `samples` is keyed by the labels' texts."""
    name, *labels = signature.split()
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fedstride_{name}", meaning, labels=labels)
    for texts, value in samples.items():
        if value is not None:
            family.add_metric(list(map(plain, texts)), value)
    return family


@contextmanager
def serving(address: Address, figures: Figures) -> Iterator[None]:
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
