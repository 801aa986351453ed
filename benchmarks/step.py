"""A worker's step beside a bare PyTorch loop: `python -m benchmarks.step [DEVICE]`."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.large_models import GPT2, ResNet18
from benchmarks.report import table
from fedstride import Site, Task
from fedstride.common.job.schema import AlgorithmSettings, Local, Recipe
from fedstride.common.sketches import SKETCH, room_for_sketches
from fedstride.common.storage.blobs import save
from fedstride.common.tensors.sums import Sums
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.algorithms import imported_algorithm
from fedstride.worker.training.hooks import AlgorithmHooks, Inputs
from fedstride.worker.training.trainer import Trainer

BATCH, LR, SITE = 32, 0.001, Site("a", None, 0, 1)
ALGORITHMS = "stride", "stride-plus"


def mlp(width: int) -> nn.Module:
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 49, 10))


class Images(Task):
    def __init__(self, model: nn.Module, steps: int) -> None:
        self._model, self._examples = model, steps * BATCH

    def model(self) -> nn.Module:
        return self._model

    def train_data(self, site: Site) -> TensorDataset:
        images = torch.randn(self._examples, 1, 28, 28)
        return TensorDataset(images, torch.randint(10, [self._examples]))


def bare_epoch(task: Task, model: nn.Module, data: TensorDataset, device: torch.device) -> None:
    """As lean as a loop gets: no DataLoader, and no record of the loss."""
    optimizer = torch.optim.SGD(model.train().parameters(), LR)
    for rows in torch.randperm(len(data)).split(BATCH):
        optimizer.zero_grad()
        batch = [each.index_select(0, rows).to(device) for each in data.tensors]
        task.loss(model, batch).backward()
        optimizer.step()


def worker_round(trainer: Trainer, weights: Weights, name: str, start: Path) -> Callable[[], None]:
    """A later round, which has an anchor, and under stride-plus the sketch of an earlier one."""
    packing = weights.manifest.moving
    hooks = AlgorithmHooks(weights, imported_algorithm(AlgorithmSettings(name=name)), LR)
    assignment = pb.Assignment(round_id=pb.RoundId(round=2), anchor=pb.Anchor(round=1), train=True)
    inputs = Inputs(start, anchor=start)

    def work() -> None:
        trainer.work(assignment, inputs, hooks, lambda: None)
        hooks.finish()

    if name == "stride-plus":
        size = room_for_sketches((spec.shape for spec in packing.wide.tensors), packing.size)
        assignment.sums.CopyFrom(Sums.of({SKETCH: [size]}, [SKETCH]).manifest.to_proto())
        assignment.numbers["momentum"] = 0.8
        work()
        inputs = inputs._replace(arrays=start.with_suffix(".sketch"))
        save_file({SKETCH: np.frombuffer(hooks.sums[0], np.float16)}, inputs.arrays)
    return work


def compare(task: Task, device: torch.device, repeats: int, folder: Path) -> list[object]:
    model, data = task.model().to(device), task.train_data(SITE)
    weights, recipe = Weights(model), Recipe(local=Local(batch_size=BATCH, lr=LR))
    trainer = Trainer(task, weights, recipe, SITE, device, False, 2)
    start = folder / save(folder, weights.pack(weights.manifest.moving)).digest
    ways = [partial(bare_epoch, task, model, data, device)]
    ways += [worker_round(trainer, weights, name, start) for name in ALGORITHMS]

    def milliseconds(way: Callable[[], None]) -> float:
        weights.load(weights.manifest.moving, memoryview(bytearray(start.read_bytes())))
        began = time.perf_counter()
        way()
        next(model.parameters()).sum().item()  # waits for the device
        return (time.perf_counter() - began) / trainer.steps * 1e3

    # In turn, so that a slow spell of the machine falls on all.
    bare, *ours = zip(*(list(map(milliseconds, ways)) for _ in range(repeats)), strict=True)
    overheads = (quantiles(a / b - 1 for a, b in zip(own, bare, strict=True)) for own in ours)
    cells = [f"{middle:+.1%} ({low:+.1%} to {high:+.1%})" for low, middle, high in overheads]
    return [trainer.steps, median(bare), *cells]


def main() -> None:
    torch.set_num_threads(1)
    device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
    if device.type == "cpu":
        tasks: dict[str, Task] = {
            "MLP 784-64-64-10": Images(mlp(64), 300),
            "MLP 784-200-200-10": Images(mlp(200), 300),
            "BatchNorm CNN": Images(cnn(), 30),
        }
    else:
        tasks = {"ResNet-18": ResNet18(50 * BATCH, 224), "GPT-2": GPT2(50 * BATCH, 128)}
    repeats = 21 if device.type == "cpu" else 5
    with tempfile.TemporaryDirectory() as folder:
        rows = [[name, *compare(tasks[name], device, repeats, Path(folder))] for name in tasks]
    print(table(("Model", "Steps", "Bare ms", *ALGORITHMS), rows))


if __name__ == "__main__":
    main()
