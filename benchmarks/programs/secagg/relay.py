"""Runs the two apps over `start_server`'s transport. Arguments: "coordinator" or "worker"; a port.

Flower does not offer this: SecAgg+ needs messages, and that transport has only calls such as `fit`.
Each message rides in a `fit` here, so that SecAgg+ is timed with no polling and no new processes.
"""

import io
import pickle
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from flwr.app import Context, Message, RecordDict
from flwr.client import Client, start_client
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from flwr.server import History, Server, SimpleClientManager, start_server
from flwr.server.client_proxy import ClientProxy
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.processes import require_loopback_only, wait_for_port
from benchmarks.programs.secagg import coordinator, worker
from benchmarks.work import Work

LARGEST_MESSAGE = 2**31 - 1


def pack(message: Message) -> Parameters:
    """Byte strings travel beside the pickle, so that the relay copies no tensor."""
    outline, strings = io.BytesIO(), []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, bytes):
                return None
            strings.append(value)
            return len(strings) - 1

    Pickler(outline).dump(message)
    return Parameters([*strings, outline.getvalue()], "message")


def unpack(parameters: Parameters) -> Message:
    unpickler = pickle.Unpickler(io.BytesIO(parameters.tensors[-1]))
    unpickler.persistent_load = parameters.tensors.__getitem__
    return unpickler.load()


def new_context() -> Context:
    return Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config={})


class RelayGrid:
    """As much of a Grid as the workflows use."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, workers: Iterable[ClientProxy]) -> None:
        self._workers = dict(enumerate(workers, start=2))  # 1 is the SuperLink's
        self._threads = ThreadPoolExecutor(len(self._workers))

    def get_node_ids(self) -> list[int]:
        return list(self._workers)

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        return list(self._threads.map(self._exchange, messages))

    def _exchange(self, message: Message) -> Message:
        proxy = self._workers[message.metadata.dst_node_id]
        return unpack(proxy.fit(FitIns(pack(message), {}), None, None).parameters)


class RelayServer(Server):
    def fit(self, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        self.client_manager().wait_for(Work.from_argument(Path("work").read_text()).workers)
        coordinator.coordinate(RelayGrid(self.client_manager().all().values()), new_context())
        return History(), 0.0


class RelayClient(Client):
    def __init__(self) -> None:
        self._app_context = new_context()

    def fit(self, ins: FitIns) -> FitRes:
        reply = worker.app(unpack(ins.parameters), self._app_context)
        return FitRes(Status(Code.OK, ""), pack(reply), 1, {})


def main(role: str, port: int) -> None:
    require_loopback_only()  # each side unpickles what the other sends
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1  # messages ask for it
    link = {"server_address": f"127.0.0.1:{port}", "grpc_max_message_length": LARGEST_MESSAGE}
    if role == "coordinator":
        start_server(server=RelayServer(client_manager=SimpleClientManager()), **link)
    else:
        wait_for_port(port)
        start_client(client=RelayClient(), insecure=True, **link)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
