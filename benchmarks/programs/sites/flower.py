"""Flower's FedAvg on Ray. Arguments: "run_simulation" or "start_simulation", then the plan."""

import sys
import time
from typing import Any

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.common import Metrics, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid
from flwr.simulation import start_simulation

from benchmarks.programs.flower_engine import CLIENT, RAY, simulate
from benchmarks.programs.flower_fashion import arrays, load
from benchmarks.programs.sites.flower_site import client_fn
from benchmarks.programs.sites.learning import mlp, save_outcome
from benchmarks.programs.sites.plan import Plan
from benchmarks.ray_guard import require_confined


class SampledFedAvg(FedAvg):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.model = plan, mlp()
        self.round_ends: list[float] = []
        super().__init__(
            initial_parameters=ndarrays_to_parameters(arrays(self.model)),
            fraction_fit=plan.per_round / plan.sites,
            min_fit_clients=plan.per_round,
            min_available_clients=plan.sites,
            fraction_evaluate=0.0,
        )

    def aggregate_fit(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[Parameters | None, Metrics]:
        if len(results) != self.plan.per_round:
            raise ValueError(f"a round had {len(results)} updates; failures: {failures}")
        return super().aggregate_fit(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """Flower calls this with each new global."""
        if server_round > 0:
            self.round_ends.append(time.time())
        if server_round == self.plan.rounds:
            load(self.model, parameters_to_ndarrays(parameters))
            save_outcome(self.model.state_dict(), self.round_ends)


def main(engine: str, plan: Plan) -> None:
    require_confined()
    strategy, config = SampledFedAvg(plan), ServerConfig(plan.rounds)

    def coordinate(grid: Grid, context: Context) -> None:
        DefaultWorkflow()(grid, LegacyContext(context, config, strategy))

    if engine == "run_simulation":
        simulate(coordinate, ClientApp(client_fn), plan.sites)
    else:
        start_simulation(
            client_fn=client_fn,
            num_clients=plan.sites,
            client_resources=CLIENT,
            config=config,
            strategy=strategy,
            ray_init_args=RAY,
        )


if __name__ == "__main__":
    main(sys.argv[1], Plan(*map(int, sys.argv[2:])))
