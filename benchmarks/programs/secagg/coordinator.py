"""The ServerApp: SecAgg+ with every worker a neighbour of every other. It imports no torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.common import FitRes, Metrics, Parameters, bytes_to_ndarray, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from benchmarks.contenders.flower_secagg import ERROR_A_ROUND
from benchmarks.programs.flower_coordinator import TimedFedAvg
from benchmarks.work import Work

app = ServerApp()


class AlreadyAveraged(TimedFedAvg):
    def aggregate_fit(
        self, server_round: int, results: list[tuple[Any, FitRes]], failures: list[Any]
    ) -> tuple[Parameters, Metrics]:
        """SecAgg+ puts the mean in every result, in float64.

        FedAvg would average those copies again, and send twice the bytes in the next round.
        """
        if failures or len(results) != self.work.workers:
            raise ValueError(f"a round went on without one of the workers: {failures}")
        mean = map(bytes_to_ndarray, results[0][1].parameters.tensors)
        return ndarrays_to_parameters([tensor.astype(np.float32) for tensor in mean]), {}


@app.main()
def coordinate(grid: Grid, context: Context) -> None:
    work = Work.from_argument(Path("work").read_text())
    strategy = AlreadyAveraged(work, tolerance=work.rounds * ERROR_A_ROUND)
    masked = SecAggPlusWorkflow(num_shares=work.workers, reconstruction_threshold=work.workers - 1)
    DefaultWorkflow(masked)(grid, LegacyContext(context, ServerConfig(work.rounds), strategy))
    Path("round_ends.json").write_text(json.dumps(strategy.round_ends))
