"""Which updates are out of line with the others, and which are merely different."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedstride.coordinator.rounds.admission import find_outliers, note_moves
from fedstride.coordinator.run.state import MetricState
from fedstride.proto import federation_pb2 as pb
from fedstride.tasks.digits import Digits


def outliers(moves, steps=(1, 1, 1), losses=(1, 1, 1), size=1.0, longest=0.0):
    names = "abc"[: len(moves or losses)]
    updates = {
        name: pb.Update(examples=1, steps=taken, first_loss=1, train_loss=loss)
        for name, taken, loss in zip(names, steps, losses, strict=False)
    }
    lengths = {name: {"trainable": x, "buffer": 0} for name, x in zip(names, moves, strict=False)}
    history = MetricState(
        lengths={"trainable": size, "buffer": 0}, longest_moves={"trainable": longest}
    )
    return "".join(find_outliers(updates, lengths, history))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"moves": [1, 2, 100]}, "c"),
        ({"moves": [1, 100]}, "b"),
        ({"moves": [1, 2, 50]}, ""),
        ({"moves": [1, 1, 5000], "steps": [1, 1, 1000]}, ""),  # a far larger site
        ({"moves": [1e-3, 1, 1], "steps": [1, 1000, 1000]}, ""),  # a far smaller one
        ({"moves": [1e-6, 1e-6, 1], "longest": 0.5}, ""),  # the others have converged
        ({"moves": [1e-6, 1e-6, 1], "size": 500}, ""),  # a pretrained model suits the others
        ({"moves": [1e-3, 1e-3, 50], "size": 500}, ""),  # and that one has much to learn
        ({"moves": [1e-3, 1e-3, 50], "size": 500, "losses": [1, 1, 3]}, "c"),
        ({"moves": [0, 0, 1]}, ""),
        ({"moves": [], "losses": [1, 2, 900]}, "c"),  # under masks
        ({"moves": [], "losses": [1, 900, 900]}, ""),  # that is divergence
    ],
)
def test_by_hand(case, expected):
    assert outliers(**case) == expected


def test_a_leap_is_of_the_median_site():
    history = MetricState()
    rounds = [[1, 2, 3], [1, 1, 4], [1, 500, 500]]
    moves = [[{"trainable": x, "buffer": 0} for x in each] for each in rounds]
    assert [note_moves(each, history) for each in moves] == [False, False, True]


class Scaled(Digits):
    """Site 2 forgets to scale its pixels. Or else sites hold 5, 30 and 1,300 examples."""

    def __init__(self, scale=1, norm=False):
        super().__init__()
        self.scale, self.norm = scale, norm

    def model(self):
        first, *rest = super().model()
        return nn.Sequential(first, *[nn.BatchNorm1d(64)] * self.norm, *rest)

    def train_data(self, site):
        rows = (~self.held_out).nonzero()[:, 0]
        if self.scale == 1:
            few = [rows[self.labels[rows] == digit][:size] for digit, size in ((0, 5), (1, 30))]
            rows = [*few, rows[:1300]][site.index]
        else:
            rows = rows[site.index :: 3]
        scale = self.scale if site.index == 2 else 1
        return TensorDataset(self.pixels[rows] * scale, self.labels[rows])


@pytest.mark.parametrize(
    ("options", "masked", "reason"),
    [
        ({"scale": 255}, False, "its parameters moved"),
        ({"scale": 255, "norm": True}, False, "its buffers moved"),
        ({"scale": 255}, True, "training loss rose"),
        ({}, False, None),
        ({"scale": 10, "norm": True}, False, None),
        ({"norm": True}, False, None),
    ],
)
def test_an_unscaled_site_is_rejected_by_name_and_honest_ones_count(fed, options, masked, reason):
    privacy = {"secure_aggregation": True, "range": 1e6} if masked else {}
    fed.job("Net", 10, 3, options=options, workers={"quorum": None}, privacy=privacy)
    fed.simulate("--processes=1", f"--set=task={__file__}:Scaled").succeeds()
    for line in fed.lines():
        assert list(line["rejected"]) == ["site-2"] * bool(reason)
    assert not reason or reason in fed.lines()[0]["rejected"]["site-2"]
    model = (task := Scaled(**options)).model().eval()
    model.load_state_dict(fed.model())
    pixels, labels = task.holdout_data().tensors
    assert (
        options.get("scale") == 10
        or torch.eq(model(pixels).argmax(1), labels).float().mean() > 0.85
    )
