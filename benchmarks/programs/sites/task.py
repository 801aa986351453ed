"""The simulated work as a fedstride task."""

from torch import nn
from torch.utils.data import Subset

import fedstride
from benchmarks.programs.sites.learning import examples, mlp, shares


class Sites(fedstride.Task):
    def model(self) -> nn.Module:
        return mlp()

    def train_data(self, site: fedstride.Site) -> Subset:
        return Subset(examples("train"), shares(site.count)[site.index])
