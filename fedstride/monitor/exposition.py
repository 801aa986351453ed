"""A run's figures in Prometheus's text format."""

import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from fedstride.common.logs import plain
from fedstride.coordinator.run.metrics import Key, Line
from fedstride.coordinator.status import Status

_STATES = get_args(Status.model_fields["state"].annotation)


class Exposition:
    """The run's thread feeds it, and the endpoint's threads read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._status = Status(state="starting")
        self._scores: dict[Key, float] = {}
        self._last_seconds: float | None = None
        self._seconds = 0.0
        self._bytes = Counter({("up",): 0, ("down",): 0})
        self._updates = Counter({("counted",): 0, ("rejected",): 0, ("missing",): 0})
        self._site_updates: Counter[tuple[str, str]] = Counter()

    def show(self, status: Status) -> None:
        self._status = status

    def add(self, line: Line) -> None:
        with self._lock:
            self._scores, self._last_seconds = line.scores(), line.seconds
            self._seconds += line.seconds
            self._bytes.update({("up",): line.bytes_up, ("down",): line.bytes_down})
            for outcome, names in line.outcomes().items():
                self._updates[outcome,] += len(names)
                self._site_updates.update((name, outcome) for name in names)

    def text(self) -> str:
        with self._lock:
            return "".join(self._lines(self._status))

    def _lines(self, status: Status) -> Iterator[str]:
        states = {(each,): int(each == status.state) for each in _STATES}
        yield from _family("fedstride_state", "1 for the run's present state.", ["state"], states)
        if status.state == "starting":  # totals that began at 0 would look like a burst of work
            return
        # Without its reason, since each new text would be a new series.
        workers = Counter((re.split(":| for ", each.state)[0],) for each in status.workers)
        for signature, meaning, samples in (
            ("round", "Rounds finished.", {(): status.round}),
            ("rounds_planned", "Rounds in the job.", {(): status.rounds}),
            ("round_seconds", "How long the last round took.", {(): self._last_seconds}),
            ("score source name", "The last round's scores.", self._scores),
            ("workers state", "Workers in each state.", workers),
            ("seconds_total", "Time spent in rounds.", {(): self._seconds}),
            ("bytes_total direction", "Tensor bytes sent.", self._bytes),
            ("updates_total outcome", "What became of updates.", self._updates),
            ("site_updates_total site outcome", "The same, by site.", self._site_updates),
        ):
            name, *labels = signature.split()
            yield from _family(f"fedstride_{name}", meaning, labels, samples)


def _family(
    name: str, meaning: str, labels: list[str], samples: Mapping[Any, float | None]
) -> Iterator[str]:
    """`samples` has a value, if there is one yet, for each tuple of the labels' texts."""
    yield f"# HELP {name} {meaning}\n"
    yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for texts, value in samples.items():
        if value is not None:
            pairs = ",".join(map('{}="{}"'.format, labels, map(_escaped, texts)))
            yield f"{name}{{{pairs}}} {value}\n" if pairs else f"{name} {value}\n"


def _escaped(text: str) -> str:
    return plain(text).replace("\\", "\\\\").replace('"', '\\"')
