"""A task to edit. The coordinator and every worker each get a copy of this file."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstride


class MyTask(fedstride.Task):
    def __init__(self, hidden: int = 32) -> None:  # the job's [options] arrive here
        self.hidden = hidden

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, self.hidden), nn.ReLU(), nn.Linear(self.hidden, 2))

    def train_data(self, site: fedstride.Site) -> TensorDataset:
        # Read your own data from site.data, the path given to this worker.
        return made_up_points(400, site)

    def test_data(self, site: fedstride.Site) -> TensorDataset:
        return made_up_points(100, site)

    # Also yours to define: loss, optimizer, metrics and holdout_data.


def made_up_points(count: int, site: fedstride.Site) -> TensorDataset:
    """Is a point inside a circle? Each site sees only its own slice of the plane."""
    angle = (site.index + torch.rand(count)) * 2 * torch.pi / site.count
    radius = 2 * torch.rand(count)
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return TensorDataset(points, (radius < 1).long())
