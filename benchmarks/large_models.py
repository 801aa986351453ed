"""ResNet-18 and GPT-2 with random weights and data, for the bytes and the time that they take."""

import os

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fedstride

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


class ResNet18(fedstride.Task):
    def __init__(self, examples: int = 2, side: int = 32) -> None:
        self.examples, self.side = examples, side

    def model(self) -> nn.Module:
        from transformers import ResNetConfig, ResNetForImageClassification

        shape = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
        return ResNetForImageClassification(ResNetConfig(num_labels=1000, **shape))

    def train_data(self, site: fedstride.Site | None) -> TensorDataset:
        images = torch.randn(self.examples, 3, self.side, self.side)
        return TensorDataset(images, torch.randint(1000, [self.examples]))

    def holdout_data(self) -> TensorDataset:
        return self.train_data(None)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return model(batch[0], labels=batch[1]).loss


class GPT2(ResNet18):
    def model(self) -> nn.Module:
        from transformers import GPT2Config, GPT2LMHeadModel

        return GPT2LMHeadModel(GPT2Config())

    def train_data(self, site: fedstride.Site | None) -> TensorDataset:
        tokens = torch.randint(50_000, [self.examples, self.side])
        return TensorDataset(tokens, tokens)
