"""Flower's FedAvg. Arguments: the work and a port. It spares itself the cost of importing torch."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from flwr.common import Parameters, bytes_to_ndarray, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.work import TENSORS, TOLERANCE, Work


class TimedFedAvg(FedAvg):
    def __init__(self, work: Work, tolerance: float = TOLERANCE) -> None:
        zeros = [np.zeros(work.values_per_tensor, np.float32) for _ in range(TENSORS)]
        super().__init__(
            initial_parameters=ndarrays_to_parameters(zeros),
            min_fit_clients=work.workers,
            min_available_clients=work.workers,
            fraction_evaluate=0.0,
            accept_failures=False,
        )
        self.work, self.tolerance = work, tolerance
        self.round_ends: list[float] = []

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """Flower calls this with each new global. An `evaluate_fn` would cost it a copy."""
        if server_round > 0:
            self.round_ends.append(time.time())
        if server_round == self.work.rounds:
            self.work.check(map(bytes_to_ndarray, parameters.tensors), self.tolerance)


def main(work: Work, port: int) -> None:
    strategy = TimedFedAvg(work)
    start_server(
        server_address=f"127.0.0.1:{port}",
        config=ServerConfig(num_rounds=work.rounds),
        strategy=strategy,
        grpc_max_message_length=2**31 - 1,
    )
    Path("round_ends.json").write_text(json.dumps(strategy.round_ends))


if __name__ == "__main__":
    main(Work.from_argument(sys.argv[1]), int(sys.argv[2]))
