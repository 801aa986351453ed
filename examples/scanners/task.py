"""Tells shirts from other clothes, at sites whose "scanners" differ in contrast and brightness."""

import gzip
import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SCANNERS = [(1.0, 0.0), (0.3, 0.6), (2.5, -0.5), (0.6, -1.0)]  # contrast and brightness
SHIRT = 6


class Scanners(fedstride.Task):
    def __init__(self, examples: int = 400) -> None:
        """Each site trains on so many images."""
        self.examples = examples

    def model(self) -> nn.Module:
        return nn.Sequential(
            OrderedDict(
                convolution=nn.Conv2d(1, 8, 4, stride=2),
                norm1=nn.BatchNorm2d(8),
                relu1=nn.ReLU(),
                flatten=nn.Flatten(),
                hidden=nn.Linear(8 * 13 * 13, 32),
                norm2=nn.BatchNorm1d(32),
                relu2=nn.ReLU(),
                head=nn.Linear(32, 2),
            )
        )

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        return scans(site, "train", self.examples)

    def test_data(self, site: fedstride.Site) -> TensorDataset:
        return scans(site, "t10k", None)


def scans(site: fedstride.Site, part: str, most: int | None) -> TensorDataset:
    def share(name: str, header: int, *shape: int) -> torch.Tensor:
        content = gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes())
        rows = np.frombuffer(content, np.uint8, offset=header).reshape(-1, *shape)
        return torch.tensor(rows[site.index :: site.count][:most])

    contrast, brightness = SCANNERS[site.index % len(SCANNERS)]
    images = share("images-idx3", 16, 1, 28, 28) / 255 * contrast + brightness
    return TensorDataset(images, (share("labels-idx1", 8) == SHIRT).long())
