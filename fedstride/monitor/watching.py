"""The one callback through which a run reaches the terminal, TensorBoard and Prometheus."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fedstride.common.address import Address
from fedstride.coordinator.history import Line
from fedstride.coordinator.layout import CoordinatorState
from fedstride.coordinator.status import Status
from fedstride.display import live_progress
from fedstride.monitor.tail import Tail


@dataclass(frozen=True)
class Monitors:
    tensorboard: bool = False
    prometheus: Address | None = None


NO_MONITORS = Monitors()


@contextmanager
def watching(state: CoordinatorState, monitors: Monitors) -> Iterator[Callable[[Status], None]]:
    """The callback is for the process that holds the state folder, once it has opened the run.

    Every start goes through metrics.jsonl from its first line, so neither a crash nor a rollback
    can leave a monitor with a round too few or too many.
    """
    tail = Tail(state.metrics)
    with ExitStack() as stack:
        of_status = [stack.enter_context(live_progress())]
        of_rounds: list[Callable[[Line], None]] = []
        if monitors.tensorboard:
            from fedstride.monitor.events import Events

            of_rounds.append(Events(state).add)
        if monitors.prometheus:
            from fedstride.monitor.endpoint import serving
            from fedstride.monitor.exposition import Exposition

            exposition = Exposition()
            stack.enter_context(serving(monitors.prometheus, exposition.text))
            of_status.append(exposition.show)
            of_rounds.append(exposition.add)

        def watch(status: Status) -> None:
            for line in tail if of_rounds else ():
                for add in of_rounds:
                    add(line)
            for show in of_status:
                show(status)

        yield watch
