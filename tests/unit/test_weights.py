import pytest
import torch
from torch import nn

from fedstride.common.errors import FedstrideError
from fedstride.common.training.weights import Weights, move


def holding(tensor):
    model = nn.Linear(1, 1)
    model.register_buffer("odd", tensor)
    return model


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"a": 1}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (holding(torch.eye(2).to_sparse()), "odd is sparse"),
        (holding(torch.zeros(1, dtype=torch.complex128)), "odd is complex128"),
        (nn.LazyLinear(2), "bias has no shape yet"),
        (WithExtraState(1, 1), "_extra_state is a dict"),
    ],
)
def test_what_cannot_travel_is_refused_by_name(model, message):
    with pytest.raises(FedstrideError, match=message):
        Weights(model)


def test_state_that_a_hook_derives_is_loaded_through_the_hook():
    class Counter(nn.Module):
        count = 0

        def get_extra_state(self):
            return torch.tensor(self.count)

        def set_extra_state(self, state):
            self.count = int(state)

    weights = Weights(Counter())
    weights.load(weights.manifest.moving, memoryview(bytearray((7).to_bytes(8, "little"))))
    assert weights.model.count == 7


def test_a_parameter_that_is_frozen_along_the_way_may_still_train():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    weights = Weights(model)
    model.weight = nn.Parameter(torch.ones(1, 1), requires_grad=False)
    assert weights.refresh() is None
    assert [id(each) for each in weights.trainable()] == [id(model.weight)]


@pytest.mark.parametrize(("size", "remedy"), [(0, "; pass one batch"), (1, "")])
def test_a_buffer_can_be_resized_after_it_has_travelled_and_is_then_named(size, remedy):
    weights = Weights(holding(torch.zeros(size)))
    packing = weights.manifest.moving
    weights.load(packing, memoryview(bytearray().join(weights.pack(packing))))
    weights.model.odd.resize_(9)
    told = f"[9] (buffer) after training, but float32 [{size}] (buffer) in the global{remedy}"
    assert told in weights.refresh()


def test_a_shared_buffer_stays_tied_on_another_device():
    mask = torch.ones(2)
    model = move(nn.Sequential(holding(mask), holding(mask)), torch.device("meta"))
    assert model[0].odd is model[1].odd and model[0].odd.is_meta
