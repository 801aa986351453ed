"""The model and the data of every contender, and the local epoch of all but fedstride."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.programs.sites.plan import BATCH, LR
from examples.fashion.task import FOLDER, read
from fedstride import partition


def mlp() -> nn.Module:
    hidden = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(200, 10))


@cache
def examples(part: str) -> TensorDataset:
    """Read once in each process, and scaled in place so that no copy adds to its peak memory."""
    images, labels = read(FOLDER, part)
    inputs = torch.tensor(images, dtype=torch.float32).div_(255).sub_(0.286).div_(0.353)
    return TensorDataset(inputs, torch.tensor(labels).long())


@cache
def shares(sites: int) -> list[Tensor]:
    return [torch.from_numpy(rows) for rows in partition.iid(len(examples("train")), sites)]


def train_epoch(model: nn.Module, share: Tensor) -> None:
    inputs, labels = examples("train").tensors
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for rows in share[torch.randperm(len(share))].split(BATCH):
        optimizer.zero_grad()
        logits = model(inputs.index_select(0, rows))
        nn.functional.cross_entropy(logits, labels.index_select(0, rows)).backward()
        optimizer.step()


def save_outcome(weights: Mapping[str, Tensor], round_ends: list[float]) -> None:
    torch.save(weights, "model.pt")
    Path("round_ends.json").write_text(json.dumps(round_ends))


@torch.no_grad()
def accuracy(weights: Mapping[str, Tensor]) -> float:
    model, (inputs, labels) = mlp(), examples("t10k").tensors
    model.load_state_dict(weights)
    return (model(inputs).argmax(1) == labels).float().mean().item()
