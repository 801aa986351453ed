"""A Flower client that holds a torch model. Arguments: the work and the coordinator's port."""

import sys

import torch
from flwr.client import NumPyClient, start_client
from flwr.common import Config, Metrics, NDArrays

from benchmarks.model import Model
from benchmarks.processes import wait_for_port
from benchmarks.work import EXAMPLES, Work


class Worker(NumPyClient):
    def __init__(self, work: Work) -> None:
        self.model = Model(work.values_per_tensor)

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        tensors = map(torch.from_numpy, parameters)
        self.model.load_state_dict(dict(zip(self.model.state_dict(), tensors, strict=True)))
        self.model.add_one()
        return [tensor.numpy() for tensor in self.model.state_dict().values()], EXAMPLES, {}


def main(work: Work, port: int) -> None:
    worker = Worker(work)
    wait_for_port(port)
    start_client(
        server_address=f"127.0.0.1:{port}",
        client=worker.to_client(),
        grpc_max_message_length=2**31 - 1,
        insecure=True,
    )


if __name__ == "__main__":
    main(Work.from_argument(sys.argv[1]), int(sys.argv[2]))
