"""Tasks whose sites differ in size, prevalence and scale, and scores computed without fedstride."""

import json

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fedstride

SIZES, SHARES = [300, 120, 200], [0.05, 0.5, 0.2]


def rows(index, part):
    """A site's inputs and labels. Its "scanner" adds an offset to the inputs."""
    generator = torch.Generator().manual_seed(2 * index + (part == "test"))
    labels = (torch.rand(SIZES[index % 3], generator=generator) < SHARES[index % 3]).long()
    inputs = torch.randn(len(labels), 4, generator=generator) + index
    inputs[:, 0] += 1.5 * labels
    return inputs, labels


class Clinics(fedstride.Task):
    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))

    def train_data(self, site):
        return TensorDataset(*rows(site.index, "train"))

    def test_data(self, site):
        return TensorDataset(*rows(site.index, "test"))

    def save(self, model, folder):
        (folder / "mean.json").write_text(json.dumps(model[1].running_mean.tolist()))


class WithHoldout(Clinics):
    def holdout_data(self):
        return TensorDataset(*rows(3, "test"))


class ScoredOn(Clinics):
    def __init__(self, part="test"):
        self.part = part

    def test_data(self, site):
        return TensorDataset(*rows(site.index if site else 3, self.part))

    def holdout_data(self):
        return self.test_data(None)


class FullBatches(Clinics):
    """Training draws nothing at random, so a test can repeat it."""

    def train_data(self, site):
        return torch.utils.data.DataLoader(super().train_data(site), batch_size=1000)

    def optimizer(self, parameters, lr):
        return torch.optim.SGD(parameters, lr, momentum=0.5)


class OwnMetric(Clinics):
    def pooled_metrics(self):
        from torchmetrics.classification import MulticlassMatthewsCorrCoef

        return {"mcc": MulticlassMatthewsCorrCoef(2)}


class BatchF1(Clinics):
    def metrics(self, model, batch):
        return {"val_f1": 1.0}


def model_from(path):
    model = Clinics().model()
    model.load_state_dict(load_file(path))
    return model.eval()


@torch.no_grad()
def predictions(paths, sites=range(3)):
    """The labels, and the chance of class 1 by each site's model file, with the sites pooled."""
    parts = [(model_from(path), *rows(i, "test")) for path, i in zip(paths, sites, strict=True)]
    chances = [model(inputs).double().softmax(1)[:, 1] for model, inputs, _ in parts]
    return torch.cat([labels for *_, labels in parts]).numpy(), torch.cat(chances).numpy()


def by_sklearn(labels, chances):
    from sklearn import metrics

    return {
        "auroc": metrics.roc_auc_score(labels, chances),
        "average_precision": metrics.average_precision_score(labels, chances),
        "f1": metrics.f1_score(labels, chances > 0.5),
        "brier": metrics.brier_score_loss(labels, chances),
    }
