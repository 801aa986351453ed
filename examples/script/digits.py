"""The model and data that these scripts share. Run it to write the job's initial weights."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride
from fedstride.tasks.digits import Digits


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels):
        return self.layers(pixels)


def load():
    """Training and test data. SHARE=0 has two thirds of the even digits, and SHARE=1 of the odd."""
    digits = Digits()
    rows = torch.arange(len(digits.labels))
    is_mine = (digits.labels + (rows % 3 == 0)) % 2 == int(os.environ.get("SHARE", "0"))
    parts = is_mine & ~digits.held_out, is_mine & digits.held_out
    return [TensorDataset(digits.pixels[part], digits.labels[part]) for part in parts]


def score(model, data):
    pixels, labels = data.tensors
    logits = model(pixels.to(next(model.parameters()).device)).cpu()
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


if __name__ == "__main__":
    fedstride.save_weights(Net(), "initial.safetensors")
