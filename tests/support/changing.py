"""Tasks whose parameters freeze, whose gradients are sparse, or whose observers change shape."""

import torch
from torch import nn
from torch.ao import quantization
from torch.utils.data import TensorDataset

import fedstride


def simulate(fed, task, rounds, count, **sections):
    fed.job(task, rounds, count, **sections)
    fed.simulate("--processes=1", f"--set=task={__file__}:{task}").succeeds()
    return fed.model()


def pair():
    return nn.ParameterDict({name: torch.zeros(1, dtype=torch.float64) for name in "ab"})


class Freezing(fedstride.Task):
    """Site i has the gradient -(i + 1). At its listed steps, counted from 0, `a` is toggled."""

    def __init__(self, toggles):
        self.toggles, self.taken = toggles, 0

    def model(self):
        return pair()

    def train_data(self, site):
        self.index = site.index
        return TensorDataset(torch.zeros(1))

    def loss(self, model, batch):
        if self.taken in self.toggles[self.index]:
            model["a"].requires_grad_(not model["a"].requires_grad)
        self.taken += 1
        return -(self.index + 1) * (model["a"] + model["b"]).sum()


class FrozenAtFirst(Freezing):
    def model(self):
        model = pair()
        model["a"].requires_grad_(False)
        return model


class Items(fedstride.Task):
    """Each batch touches few rows of the table."""

    def __init__(self, sparse=True, adam=False):
        self.sparse, self.adam = sparse, adam

    def model(self):
        return nn.EmbeddingBag(12, 2, sparse=self.sparse, dtype=torch.float64)

    def train_data(self, site):
        ids = torch.arange(12)[4 * site.index :][:8, None]
        return TensorDataset(ids, ids[:, 0] % 2)

    def holdout_data(self):
        return TensorDataset(torch.arange(12)[:, None], torch.arange(12) % 2)

    def optimizer(self, parameters, lr):
        return (torch.optim.SparseAdam if self.adam else torch.optim.SGD)(parameters, lr)


def blobs(index):
    inputs = (index + 1) * torch.randn(64, 4, generator=torch.Generator().manual_seed(index))
    return inputs, (inputs[:, 0] + inputs[:, 1] > 0).long()


class Quantised(fedstride.Task):
    def __init__(self, version=1):
        self.version = version  # 1 has fused observers, and 0 has those written in Python

    def model(self):
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)
        model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
        model[2].weight.data.fill_(0.5)
        model = quantization.fuse_modules_qat(model, [["1", "2"]])
        model.qconfig = quantization.get_default_qat_qconfig("x86", self.version)
        return quantization.prepare_qat(model)

    def train_data(self, site):
        return TensorDataset(*blobs(site.index))

    def holdout_data(self):
        return TensorDataset(*blobs(0))
