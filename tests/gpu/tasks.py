"""Tasks that fail unless they compute on the device that they are told of."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride


class Placed(fedstride.Task):
    def __init__(self, device):
        self.device = torch.device(device)

    def check(self, *tensors):
        for tensor in tensors:
            assert tensor.device.type == self.device.type
            assert not tensor.is_cuda or tensor.device.index == torch.cuda.current_device()


class Classifier(Placed):
    """Its inputs are float64, which MPS lacks."""

    def model(self):
        layers = nn.Linear(4, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 3)
        return nn.Sequential(*layers)

    def train_data(self, site):
        inputs = torch.randn(40, 4, dtype=torch.float64)
        return TensorDataset(inputs, inputs[:, :3].argmax(1))

    def test_data(self, site):
        return self.train_data(site)

    def holdout_data(self):
        return self.train_data(None)

    def loss(self, model, batch):
        self.check(*batch, *model.parameters())
        return super().loss(model, (batch[0].float(), batch[1]))


class Slope(Placed):
    """Every example's gradient is -1 in every weight."""

    def __init__(self, device, dtype="float32", width=1, start=0.0):
        super().__init__(device)
        self.start = torch.full((width,), start, dtype=getattr(torch, dtype))

    def model(self):
        return nn.ParameterDict({"w": self.start.clone()})

    def train_data(self, site):
        return TensorDataset(torch.ones(50))

    def loss(self, model, batch):
        self.check(batch[0], model["w"])
        return -model["w"].sum() * batch[0].mean()
