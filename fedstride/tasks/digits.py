"""The demo's task: 8x8 handwritten digits, split so that each site sees only some of them."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedstride import Site, Task


class Digits(Task):
    def __init__(self, hidden: int = 64) -> None:
        self.hidden = hidden
        rows = torch.from_numpy(
            np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")
        )
        self.pixels, self.labels = rows[:, :64].float() / 16, rows[:, 64].long()
        self.held_out = torch.arange(len(rows)) % 5 == 0

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(64, self.hidden), nn.ReLU(), nn.Linear(self.hidden, 10))

    def train_data(self, site: Site) -> TensorDataset:
        mine = (self.labels % site.count == site.index) & ~self.held_out
        return TensorDataset(self.pixels[mine], self.labels[mine])

    def holdout_data(self) -> TensorDataset:
        return TensorDataset(self.pixels[self.held_out], self.labels[self.held_out])
