"""The child processes of `run` and `simulate`."""

import atexit
import gc
import importlib
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from typing import NoReturn

import torch

from fedstride.common import shutdown
from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Workers
from fedstride.common.logs import log, start_logging
from fedstride.common.training.devices import DeviceChoice, why_unusable
from fedstride.launch.errors import reporting_errors

# Forking spares each process the seconds that importing torch takes. It is safe while the parent
# has not started gRPC, CUDA or torch's threads; macOS's own libraries rule it out there.
if sys.platform == "linux":
    CONTEXT = multiprocessing.get_context("fork")
else:
    CONTEXT = multiprocessing.get_context("spawn")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def threads_each(workers: Workers) -> int:
    """The cores, shared among the workers of a round."""
    return max(1, cores() // workers.chosen)


def usable_gpus(choice: DeviceChoice) -> int:
    """How many of the chosen accelerators work. A child tries them, so that forking stays safe."""
    if choice.name == "cpu" or not (
        torch.backends.cuda.is_built() or torch.backends.mps.is_built()
    ):
        return 0
    with ProcessPoolExecutor(1, CONTEXT) as child:
        return child.submit(_count_usable, choice).result()


def _count_usable(choice: DeviceChoice) -> int:
    return sum(not why_unusable(torch.device(name)) for name in choice.candidates())


# Triton's bindings report the objects that `start` freezes as leaks, unless they are released.
atexit.register(gc.unfreeze)


def start(name: str, level: int, body: Callable[[], None]) -> BaseProcess:
    importlib.import_module("torch._dynamo")  # which every optimiser imports on first use
    gc.freeze()  # so that no collection walks torch's objects, or copies them into each child
    process = CONTEXT.Process(target=_child, args=(name, level, body), name=name or "coordinator")
    process.start()
    return process


@contextmanager
def ending_children() -> Iterator[None]:
    try:
        yield
    finally:
        if not shutdown.stopping.is_set():  # or else the signal's own thread ends them
            shutdown.end_children()


def follow_failure(process: BaseProcess) -> NoReturn:
    if process.exitcode == 1:  # it has said why
        raise SystemExit(1)
    raise FedstrideError(
        f"{process.name} was killed (status {process.exitcode}). The same command goes on from "
        "the last finished round."
    )


def _child(name: str, level: int, body: Callable[[], None]) -> None:
    start_logging(name, level)
    shutdown.exit_on_signals(with_parent=True)
    shutdown.on_signal(partial(log.setLevel, logging.ERROR))
    with reporting_errors(name):
        body()
