"""Fashion-MNIST at sites whose mixes of clothes differ widely."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride

# The default is where Debian's dataset-fashion-mnist puts the four IDX files.
FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class Fashion(fedstride.Task):
    def __init__(self, alpha: float = 0.1) -> None:
        """Each class is shared among the sites by a Dirichlet draw: lower `alpha`, more skew."""
        self.alpha = alpha

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        images, labels = read(site.data or FOLDER, "train")
        same_everywhere = np.random.default_rng(0)
        owners = np.empty_like(labels, dtype=int)
        for label in range(10):
            shares = same_everywhere.dirichlet([self.alpha] * site.count)
            rows = labels == label
            owners[rows] = same_everywhere.choice(site.count, rows.sum(), p=shares)
        return dataset(images[owners == site.index], labels[owners == site.index])

    def holdout_data(self) -> torch.utils.data.DataLoader:
        inputs, labels = dataset(*read(FOLDER, "t10k")).tensors
        batches = list(zip(inputs.split(1000), labels.split(1000), strict=True))
        return torch.utils.data.DataLoader(batches, batch_size=None)


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def body(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return body("images-idx3", 16).reshape(-1, 784), body("labels-idx1", 8)


def dataset(images: np.ndarray, labels: np.ndarray) -> TensorDataset:
    return TensorDataset((torch.tensor(images) / 255 - 0.286) / 0.353, torch.tensor(labels).long())
