"""The one callback through which a run reaches the terminal, TensorBoard and Prometheus."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from fedstride.common.errors import describe
from fedstride.common.logs import log
from fedstride.common.transport.address import Address
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import Line
from fedstride.coordinator.status import Status
from fedstride.monitor.display import live_progress
from fedstride.monitor.tail import Tail

News = TypeVar("News")


@dataclass(frozen=True)
class Monitors:
    tensorboard: bool = False
    prometheus: Address | None = None


NO_MONITORS = Monitors()


@contextmanager
def watching(state: CoordinatorFolder, monitors: Monitors) -> Iterator[Callable[[Status], None]]:
    """The callback is for the process that holds the state folder, once it has opened the run.

    Every start goes through metrics.jsonl from its first line, so neither a crash nor a rollback
    can leave a monitor with a round too few or too many.
    """
    tail = Tail(state.metrics)
    with ExitStack() as stack:
        of_status = [_until_it_fails("the live display", stack.enter_context(live_progress()))]
        if os.isatty(2):
            stack.callback(_abandon_closed_terminal)
        of_rounds: list[Callable[[Line], None]] = []
        if monitors.tensorboard:
            from fedstride.monitor.events import Events

            of_rounds.append(_until_it_fails("TensorBoard", Events(state).add))
        if monitors.prometheus:
            from fedstride.monitor.endpoint import serving
            from fedstride.monitor.exposition import Exposition

            exposition = Exposition()
            stack.enter_context(serving(monitors.prometheus, exposition.text))
            of_status.append(exposition.show)
            of_rounds.append(_until_it_fails("Prometheus", exposition.add))

        def catch_up(_: Status) -> None:
            for line in tail if of_rounds else ():
                for add in of_rounds:
                    add(line)

        of_status.insert(0, _until_it_fails("the monitors' figures", catch_up))

        def watch(status: Status) -> None:
            for show in of_status:
                show(status)

        yield watch


def _until_it_fails(name: str, monitor: Callable[[News], None]) -> Callable[[News], None]:
    """A monitor that fails is named once, and is not called again."""
    has_failed = False

    def guarded(news: News) -> None:
        nonlocal has_failed
        try:
            if not has_failed:
                monitor(news)
        except Exception as error:
            has_failed = True
            log.warning("the run goes on without %s: %s", name, describe(error))

    return guarded


def _abandon_closed_terminal() -> None:
    """Or else ending the display, and Python's own last flush, would fail a finished run."""
    if not os.isatty(2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
