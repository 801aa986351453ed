"""The one callback through which a run reaches the terminal, TensorBoard and Prometheus."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from fedstride.common.errors import describe
from fedstride.common.logs import log
from fedstride.common.transport.address import Address
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import HistoryReader, Line
from fedstride.coordinator.status import Status
from fedstride.monitor.display import live_progress

News = TypeVar("News")


class Monitors(NamedTuple):
    tensorboard: bool = False
    prometheus: Address | None = None


NO_MONITORS = Monitors()


@contextmanager
def watching(state: CoordinatorFolder, monitors: Monitors) -> Iterator[Callable[[Status], None]]:
    """Yields the callback, for the process that holds the state folder and has opened the run.

    Every start goes through metrics.jsonl from its first line, so neither a crash nor a rollback
    can leave a monitor with a round too few or too many.
    """
    new_lines = HistoryReader(state.metrics, Line, skips_damage=True)
    with ExitStack() as stack:
        of_status = [_until_it_fails("the live display", stack.enter_context(live_progress()))]
        if os.isatty(2):
            stack.callback(_discard_closed_stderr)
        of_rounds: list[Callable[[Line], None]] = []
        if monitors.tensorboard:
            from fedstride.monitor.tensorboard import Events

            of_rounds.append(_until_it_fails("TensorBoard", Events(state).add))
        if monitors.prometheus:
            from fedstride.monitor.prometheus import Figures, serving

            stack.enter_context(serving(monitors.prometheus, figures := Figures()))
            of_status.append(figures.show)
            of_rounds.append(_until_it_fails("Prometheus", figures.add))

        def catch_up(_: Status) -> None:
            for line in new_lines if of_rounds else ():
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


def _discard_closed_stderr() -> None:
    """Discards stderr if its terminal has closed, so that no last write fails a finished run."""
    if not os.isatty(2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
