"""Flower's FedAvg on the Fashion-MNIST example, with as lean a training loop as can be written.

Arguments: "coordinator" or a site's index, then a port, the learning rate and the seed.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from flwr.client import NumPyClient, start_client
from flwr.common import Config, Metrics, NDArrays, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.processes import wait_for_port
from examples.fashion.task import Fashion

SITES, STEPS, BATCH = 10, 30, 32


def arrays(model: torch.nn.Module) -> NDArrays:
    return [tensor.numpy() for tensor in model.state_dict().values()]


def load(model: torch.nn.Module, parameters: NDArrays) -> None:
    tensors = map(torch.from_numpy, parameters)
    model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))


class Worker(NumPyClient):
    def __init__(self, index: int, lr: float) -> None:
        self.model, self.lr = Fashion().model(), lr
        site = SimpleNamespace(data=None, index=index, count=SITES)
        self.inputs, self.labels = Fashion().train_data(site).tensors

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        load(self.model, parameters)
        optimizer, batches = torch.optim.SGD(self.model.parameters(), self.lr), ()
        while len(batches) < STEPS:
            batches += torch.randperm(len(self.labels))[: STEPS * BATCH].split(BATCH)
        for rows in batches[:STEPS]:
            optimizer.zero_grad()
            logits = self.model(self.inputs[rows])
            torch.nn.functional.cross_entropy(logits, self.labels[rows]).backward()
            optimizer.step()
        return arrays(self.model), len(self.labels), {}


def coordinate(port: int) -> None:
    model, holdout = Fashion().model(), Fashion().holdout_data()
    Path("state").mkdir()

    @torch.no_grad()
    def score(number: int, parameters: NDArrays, config: Config) -> None:
        load(model, parameters)
        right = torch.cat([model(inputs).argmax(1) == labels for inputs, labels in holdout])
        if number:
            with Path("state/metrics.jsonl").open("a") as file:
                print(json.dumps({"holdout": {"accuracy": right.float().mean().item()}}), file=file)

    strategy = FedAvg(
        initial_parameters=ndarrays_to_parameters(arrays(model)),
        min_fit_clients=SITES,
        min_available_clients=SITES,
        fraction_evaluate=0.0,
        evaluate_fn=score,
    )
    start_server(server_address=f"127.0.0.1:{port}", config=ServerConfig(1000), strategy=strategy)


def main(role: str, port: int, lr: float, seed: int) -> None:
    torch.manual_seed(100 * seed + (int(role) + 1 if role.isdecimal() else 0))
    if role == "coordinator":
        coordinate(port)
    else:
        client = Worker(int(role), lr).to_client()
        wait_for_port(int(Path("port").read_text()))
        start_client(server_address=f"127.0.0.1:{port}", client=client, insecure=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
