"""Federated learning for PyTorch."""

import os
import pkgutil
from typing import TYPE_CHECKING

from fedstride.common.site import Site

if TYPE_CHECKING:
    from fedstride import partition
    from fedstride.api.calls import run, simulate
    from fedstride.api.standing import cancel, invite, jobs, serve, submit
    from fedstride.common.algorithm import Algorithm
    from fedstride.common.errors import FedstrideError
    from fedstride.common.training.task import Task
    from fedstride.joining.api import join
    from fedstride.joining.session import save_weights

    __version__: str

__all__ = [
    "Algorithm",
    "FedstrideError",
    "Site",
    "Task",
    "cancel",
    "invite",
    "jobs",
    "join",
    "partition",
    "run",
    "save_weights",
    "serve",
    "simulate",
    "submit",
]
_HOMES = {
    "Algorithm": "fedstride.common.algorithm:Algorithm",
    "FedstrideError": "fedstride.common.errors:FedstrideError",
    "Task": "fedstride.common.training.task:Task",
    "join": "fedstride.joining.api:join",
    "partition": "fedstride.partition:",
    "run": "fedstride.api.calls:run",
    "save_weights": "fedstride.joining.session:save_weights",
    "simulate": "fedstride.api.calls:simulate",
    **{
        name: f"fedstride.api.standing:{name}"
        for name in ("cancel", "invite", "jobs", "serve", "submit")
    },
}

# gRPC reads these when it is imported. Its fork handlers crash DataLoader processes, and its own
# resolver ignores the system's name services.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")


def __getattr__(name: str) -> object:
    """Import torch only for those who use it, so that light commands answer at once."""
    if name in _HOMES:
        return pkgutil.resolve_name(_HOMES[name])
    if name == "__version__":
        from importlib.metadata import version

        return version("fedstride")
    raise AttributeError(f"module 'fedstride' has no attribute {name!r}")
