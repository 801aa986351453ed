"""Models fresh from prepare_qat, whose observers have seen no data."""

import copy

import pytest
import torch
from torch.ao import quantization
from torch.nn.functional import cross_entropy

import fedstride
from fedstride.common.training.weights import Weights
from tests.support.changing import Quantised, blobs, simulate
from tests.support.scripts import site, weights_job

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def descend(model, optimizer):
    inputs, labels = blobs(0)
    optimizer.zero_grad()
    cross_entropy(model(inputs), labels).backward()
    optimizer.step()


@pytest.mark.parametrize("version", [0, 1])
def test_sizing_the_observers_changes_nothing_in_training(version):
    plain = Quantised(version).model()
    sized = copy.deepcopy(plain)
    weights = Weights(sized)
    for model in (plain, sized):
        for _ in range(2):
            descend(model, torch.optim.SGD(model.parameters(), 0.1))
    assert weights.refresh() is None
    torch.testing.assert_close(sized.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("version", "name"), [(0, "stride"), (1, "stride-plus")])
def test_a_task_learns_and_its_model_converts_to_int8(fed, version, name):
    sections = {
        "options": {"version": version},
        "local": {"lr": 0.3, "batch_size": 64, "epochs": 10},
    }
    trained = simulate(fed, "Quantised", 12, 2, algorithm={"name": name}, **sections)
    # Each site's one batch is all its data, so the input's range is the mean of the two sites'.
    for end, extreme in (("min_val", torch.min), ("max_val", torch.max)):
        mean = (extreme(blobs(0)[0]) + extreme(blobs(1)[0])) / 2
        seen = trained[f"0.activation_post_process.activation_post_process.{end}"]
        torch.testing.assert_close(seen, mean)
    model = Quantised(version).model()
    model.load_state_dict(trained)
    inputs, labels = blobs(1)
    assert (quantization.convert(model.eval())(inputs).argmax(1) == labels).float().mean() > 0.9


def test_a_script_trains_as_it_would_alone(fed):
    alone = Quantised().model()
    coordinator = weights_job(
        fed, copy.deepcopy(alone), 3, algorithm={"name": "fedavg"}
    ).coordinator()
    model = Quantised().model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in fedstride.join(model, optimizer, examples=64, steps=1, **site(fed)):
        descend(model, optimizer)
        descend(alone, torch.optim.SGD(alone.parameters(), 0.1))
    coordinator.succeeds()
    torch.testing.assert_close(fed.model(), dict(alone.state_dict()))
