"""The ClientApp: the worker of the plain benchmark, under `secaggplus_mod`."""

from functools import cache
from pathlib import Path

from flwr.app import Context
from flwr.client import Client
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

from benchmarks.work import Work


@cache
def client() -> Client:
    # A SuperNode starts a process for each of a round's four stages, and only one needs torch.
    from benchmarks.programs.flower_worker import Worker

    return Worker(Work.from_argument(Path("work").read_text())).to_client()


def client_fn(context: Context) -> Client:
    return client()


app = ClientApp(client_fn, mods=[secaggplus_mod])
