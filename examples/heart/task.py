"""Heart disease at four real hospitals, prepared as in the FLamby benchmark."""

import math

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride

CHEST_PAIN, RESTING_ECG, DIAGNOSIS = 2, 6, 13
MEASURED = [0, 1, 3, 4, 5, 7, 8, 9]  # columns 10 to 12 are mostly missing outside Cleveland


class Heart(fedstride.Task):
    def __init__(self, split: int = 0) -> None:
        self.split = split

    def model(self) -> nn.Module:
        return nn.Linear(13, 2)

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        return self.read(site)[0]

    def test_data(self, site: fedstride.Site) -> TensorDataset:
        return self.read(site)[1]

    def read(self, site: fedstride.Site) -> tuple[TensorDataset, TensorDataset]:
        rows = np.genfromtxt(site.data, delimiter=",")  # "?" becomes NaN
        rows = rows[~np.isnan(rows[:, :10]).any(axis=1)]
        rows = np.random.default_rng(self.split).permutation(rows)
        features = np.hstack(
            [
                rows[:, MEASURED],
                rows[:, [CHEST_PAIN]] == [2, 3, 4],
                rows[:, [RESTING_ECG]] == [1, 2],
            ]
        )
        held_out = math.ceil(0.34 * len(rows))
        training = features[held_out:]
        spread = np.where(training.std(axis=0) > 0, training.std(axis=0), 1)
        inputs = torch.tensor((features - training.mean(axis=0)) / spread, dtype=torch.float32)
        labels = torch.tensor(rows[:, DIAGNOSIS] > 0).long()
        return (
            TensorDataset(inputs[held_out:], labels[held_out:]),
            TensorDataset(inputs[:held_out], labels[:held_out]),
        )
