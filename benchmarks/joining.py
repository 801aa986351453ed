"""What `fedstride.join` costs a script, in a step and in a round: `python -m benchmarks.joining`.

A step is set beside the same loop with no federation. A round is set beside a task's worker: one
step each, with a real coordinator in a process of its own.
"""

import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fedstride
from benchmarks.report import table
from benchmarks.step import mlp
from fedstride.common.job.schema import Job, Local, Workers
from fedstride.common.transport.address import Address
from fedstride.common.transport.credentials import Credential
from fedstride.coordinator import server
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership import invitations
from fedstride.launch import processes
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.main import Membership, work
from fedstride.worker.training.task_session import Host

LR, ROUNDS = 0.01, 15
IMAGES, LABELS = torch.zeros(32, 784), torch.zeros(32, dtype=torch.long)
Measure = Callable[[int, Path], list[float]]


class Timed(fedstride.Task):
    def __init__(self, width: int) -> None:
        self.width = width

    def model(self) -> nn.Module:
        return mlp(self.width)

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        return TensorDataset(IMAGES, LABELS)

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        mark()
        return super().optimizer(parameters, lr)


MARKS: list[tuple[float, float]] = []


def mark() -> None:
    MARKS.append((time.perf_counter(), time.process_time()))


def round_milliseconds() -> list[float]:
    """By the clock, and of the worker's CPU."""
    clocks = zip(*MARKS[2:], strict=True)
    return [median(b - a for a, b in pairwise(marks)) * 1e3 for marks in clocks]


def learner(width: int) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[], Tensor]]:
    model = mlp(width)
    optimizer = torch.optim.SGD(model.parameters(), LR)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(IMAGES), LABELS)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def step_milliseconds(steps: int, width: int, folder: Path) -> list[float]:
    """Of CPU: bare, then joined. In turn, so that a slow spell of the machine falls on both."""
    (model, optimizer, step), bare_step = learner(width), learner(width)[2]
    site, times = {"state": folder / "site", "invite": folder / "invite"}, []
    for round_ in fedstride.join(model, optimizer, examples=32, steps=steps, **site):
        began = time.thread_time()
        for _ in range(steps):
            bare_step()
        between = time.thread_time()
        for _ in range(steps):
            round_.report(step())
        times.append((between - began, time.thread_time() - between))
    return [median(each) / steps * 1e3 for each in zip(*times[1:], strict=True)]


def script_rounds(width: int, folder: Path) -> list[float]:
    model, optimizer, step = learner(width)
    site = {"state": folder / "site", "invite": folder / "invite"}
    for round_ in fedstride.join(model, optimizer, examples=32, steps=1, **site):
        mark()
        round_.report(step())
    return round_milliseconds()


def task_rounds(width: int, folder: Path) -> list[float]:
    invitation = partial(Credential.from_invitation, (folder / "invite").read_text())
    host = Host(f"{__name__}:Timed", folder, device="cpu")
    work(Membership(WorkerFolder(folder / "site"), invitation), host)
    return round_milliseconds()


def federate(measure: Measure, width: int) -> list[float]:
    """Each side in a new process, since a task's worker tunes its allocator."""
    job = Job(
        task=f"{__name__}:Timed",
        rounds=ROUNDS,
        options={"width": width},
        workers=Workers(count=1),
        local=Local(lr=LR),
    )
    with tempfile.TemporaryDirectory() as name, processes.ending_children():
        folder, host = Path(name), server.Host(Address("127.0.0.1", 0), device="cpu")
        state, is_serving = CoordinatorFolder(folder / "hub"), processes.CONTEXT.Event()
        serve = partial(server.serve, job, folder, state, host, lambda _: is_serving.set())
        processes.start("", logging.ERROR, serve)
        is_serving.wait(60)
        known = invitations.recorded_address(state)
        assert known
        invitation = invitations.invite(state, "site", Address.parse(known.advertised), 1)
        (folder / "invite").write_text(invitation)
        results = processes.CONTEXT.Queue()
        processes.start("site", logging.ERROR, lambda: results.put(measure(width, folder))).join()
        return list(results.get(timeout=1))


def main() -> None:
    torch.set_num_threads(1)
    IMAGES.normal_()
    steps, rounds = [], []
    for width, count in ((64, 200), (2048, 5)):
        name = f"MLP 784-{width}-{width}-10"
        bare, joined = federate(partial(step_milliseconds, count), width)
        steps.append([name, bare, joined, f"{joined / bare - 1:+.1%}"])
        rounds.append([name, *federate(task_rounds, width), *federate(script_rounds, width)])
    print(table(("A step", "Bare, CPU ms", "Joined, CPU ms", "Overhead"), steps), end="\n\n")
    print(table(("A round", "Task, ms", "Task, CPU ms", "Joined, ms", "Joined, CPU ms"), rounds))


if __name__ == "__main__":
    main()
