"""A simulated Flower client.

Ray would send a main program's functions by value, so what an actor caches must be in a module.
"""

from functools import cache

import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.common import Config, Metrics, NDArrays

from benchmarks.programs.flower_fashion import arrays, load
from benchmarks.programs.sites.learning import mlp, shares, train_epoch


@cache
def actors_model() -> torch.nn.Module:
    return mlp()


class Site(NumPyClient):
    def __init__(self, share: torch.Tensor) -> None:
        self.share = share

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        model = actors_model()
        load(model, parameters)
        train_epoch(model, self.share)
        return arrays(model), len(self.share), {}


def client_fn(context: Context) -> Client:
    index, sites = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    return Site(shares(sites)[index]).to_client()
