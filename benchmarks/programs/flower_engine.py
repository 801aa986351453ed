"""Flower's simulation engine, the one behind `flwr run`, on every core at one CPU a client."""

import os
from collections.abc import Callable

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from benchmarks.ray_guard import require_confined

RAY = {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False}
CLIENT = {"num_cpus": 1, "num_gpus": 0}


def simulate(coordinate: Callable[[Grid, Context], None], worker: ClientApp, sites: int) -> None:
    require_confined()
    coordinator = ServerApp()

    @coordinator.main()
    def main(grid: Grid, context: Context) -> None:
        grid.pull_interval = 0.01  # by default, replies lie unread for up to 0.1 s
        coordinate(grid, context)

    backend = {"init_args": dict(RAY), "client_resources": CLIENT}
    run_simulation(coordinator, worker, sites, backend_config=backend)
