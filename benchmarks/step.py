"""A worker's accelerated step beside a bare PyTorch loop: `python -m benchmarks.step`."""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.report import table
from fedstride import Site, Task
from fedstride.common.job.schema import Local, Recipe
from fedstride.common.storage.blobs import save
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.stride import Stride
from fedstride.worker.training.hooks import AlgorithmHooks, Inputs
from fedstride.worker.training.trainer import Trainer

BATCH, LR, PAIRS = 32, 0.01, 21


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
        self._model = model
        self.images = torch.randn(steps * BATCH, 1, 28, 28)
        self.labels = torch.randint(10, (steps * BATCH,))

    def model(self) -> nn.Module:
        return self._model

    def train_data(self, site: Site) -> TensorDataset:
        return TensorDataset(self.images, self.labels)

    def bare_epoch(self) -> None:
        """As lean as a loop gets: no DataLoader, and no record of the loss."""
        optimizer = torch.optim.SGD(self._model.parameters(), LR)
        for rows in torch.randperm(len(self.labels)).split(BATCH):
            optimizer.zero_grad()
            images, labels = self.images.index_select(0, rows), self.labels.index_select(0, rows)
            nn.functional.cross_entropy(self._model(images), labels).backward()
            optimizer.step()


def compare(name: str, model: nn.Module, steps: int, folder: Path) -> list[object]:
    task, weights = Images(model, steps), Weights(model)
    packing, recipe = weights.manifest.moving, Recipe(local=Local(batch_size=BATCH, lr=LR))
    trainer = Trainer(task, weights, recipe, Site("a", None, 0, 1), torch.device("cpu"), False, 2)
    hooks = AlgorithmHooks(weights, partial(Stride, 0.8), LR)
    assignment = pb.Assignment(round_id=pb.RoundId(round=2), anchor=pb.Anchor(round=1), train=True)
    start = folder / save(folder, weights.pack(packing)).digest
    bare, ours = [], []
    for _ in range(PAIRS):  # in turn, so that a slow spell of the machine falls on both
        weights.load(packing, memoryview(bytearray(start.read_bytes())))
        began = time.perf_counter()
        task.bare_epoch()
        between = time.perf_counter()
        trainer.work(assignment, Inputs(start, anchor=start), hooks, lambda: None)
        bare.append((between - began) / steps * 1e3)
        ours.append((time.perf_counter() - between) / steps * 1e3)
    low, middle, high = quantiles(a / b - 1 for a, b in zip(ours, bare, strict=True))
    return [name, median(bare), median(ours), f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"]


def main() -> None:
    torch.set_num_threads(1)
    cases = [("MLP 784-64-64-10", mlp(64), 300), ("MLP 784-200-200-10", mlp(200), 300)]
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare(*case, Path(folder)) for case in (*cases, ("BatchNorm CNN", cnn(), 30))]
    print(table(("Model", "Bare ms", "fedstride ms", "Overhead (quartiles)"), rows))


if __name__ == "__main__":
    main()
