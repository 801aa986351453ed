"""Layers, sketches and the preconditioner, against whole matrices and numbers derived by hand."""

import copy
from contextlib import closing

import pytest
import torch
from torch import nn

from fedstride.common.sketches import room_for_sketches, sketch_size
from fedstride.worker.preconditioning.layers import find_layers
from fedstride.worker.preconditioning.preconditioner import Preconditioner
from fedstride.worker.preconditioning.recorder import Recorder
from fedstride.worker.preconditioning.sketch import LayerSketch, Spectrum, ranks_within, spectra


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def edited(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def layers_of(model):
    return find_layers(model, [each for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Linear(3, 2), [3]),
        (nn.Linear(3, 2, bias=False), [2, 5, 3]),
        (nn.Conv1d(2, 3, 3, stride=2, padding=1), [2, 9]),
        (nn.Conv2d(2, 3, (3, 2), dilation=(2, 1), padding=2, padding_mode="reflect"), [2, 2, 5, 4]),
        (nn.Conv2d(2, 3, 3, padding="same", padding_mode="circular"), [1, 2, 4, 4]),
        (edited(nn.Conv2d(2, 3, 3), stride=2, dilation=(2, 2), padding=(2, 1)), [1, 2, 3, 4]),
        (edited(nn.Conv1d(2, 3, 3), weight=nn.Parameter(torch.ones(3, 2, 2))), [1, 2, 4]),
        (nn.Conv3d(1, 2, 2, stride=(1, 2, 1), bias=False), [2, 1, 3, 4, 3]),
    ],
)
def test_the_rows_add_up_to_the_gradient_of_the_outputs_sum(module, shape):
    [layer], inputs = layers_of(module), torch.randn(shape)
    module(inputs).sum().backward()
    matrix, bias = layer.gradients()
    whole = matrix[0] if bias is None else torch.cat([matrix[0], bias[:1]])
    torch.testing.assert_close(layer.rows(inputs).sum(0), whole)
    assert layer.width == len(whole)


def test_a_large_batch_is_sampled_from_every_example_and_position():
    [layer] = layers_of(nn.Linear(2, 1, bias=False))
    rows = layer.rows(torch.cartesian_prod(torch.arange(32.0), torch.arange(32.0)).view(32, 32, 2))
    assert len(rows) == 128 and len(rows[:, 0].unique()) == 32 and len(rows[:, 1].unique()) > 24


def test_only_plain_layers_with_a_weight_of_their_own_are_found():
    class Doubled(nn.Linear):
        def forward(self, inputs):
            return super().forward(2 * inputs)

    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(4, 4),
            "tied": nn.Linear(4, 4),
            "grouped": nn.Conv2d(4, 4, 1, groups=2),
            "transposed": nn.ConvTranspose2d(4, 4, 1),
            "attention": nn.MultiheadAttention(4, 1),
            "own forward": Doubled(4, 4),
            "normalised": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "complex": nn.Linear(4, 4, dtype=torch.complex64),
            "frozen": nn.Linear(4, 4).requires_grad_(False),
            "plain": nn.Linear(4, 4),
        }
    )
    model.tied.weight = model.embedding.weight
    assert [layer.module for layer in layers_of(model)] == [model.plain]


def test_a_masked_weight_or_one_of_another_optimiser_is_left_alone():
    modules = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    modules[1].weight.data[:, 0] = 0
    modules[2].weight.register_hook(torch.triu)
    stepped = set(map(id, modules[:3].parameters()))
    assert [each.moves_freely(stepped) for each in layers_of(modules)] == [True, *[False] * 3]


def test_layers_share_the_room_evenly():
    # Rank r takes 3 + (width + r) * r numbers, and is at most half of the width.
    assert ranks_within(200, [100, 10, 20]) == [0, 5, 4]
    assert ranks_within(320, [100, 10, 20]) == [1, 5, 5]
    assert ranks_within(10**6, [100, 10, 1]) == [16, 5, 0]


def test_sketches_take_what_the_layers_need_within_a_share_of_the_update():
    shapes = [(10,), (1000, 99)]
    assert room_for_sketches(shapes, 400_000) == 3 + 116 * 16
    assert room_for_sketches(shapes, 20_000) == 1400  # numbers, of 2 bytes
    assert room_for_sketches(shapes, 100) == 512
    assert room_for_sketches(shapes[:1], 400_000) == 0


def pooled_spectrum(sites, rank, rounds):
    shapes = ((sites[0].shape[1], rank),)
    mean = torch.zeros(sketch_size(*shapes[0]))
    for _ in range(rounds):
        [known] = spectra(mean.half().numpy().tobytes(), shapes)
        parts = torch.zeros(len(sites), len(mean))
        for rows, part in zip(sites, parts, strict=True):
            sketch = LayerSketch(known.basis, rows.device, part)
            sketch.add(*sketch.product(rows))
            sketch.write(None)
        mean = parts.half().float().mean(0)
    return spectra(mean.half().numpy().tobytes(), shapes)[0]


def test_the_sketch_finds_the_strongest_directions_of_all_sites_together():
    sites = [torch.randn(200, 30) + 12 * torch.eye(30)[index] for index in (0, 0, 1)]
    values, vectors = torch.linalg.eigh(sum(x.T @ x / x.square().sum() for x in sites) / 3)
    found = pooled_spectrum([*sites, torch.full((2, 30), torch.nan)], rank=4, rounds=3)
    assert found.shares[:2].tolist() == pytest.approx(values.flip(0)[:2].tolist(), rel=0.01)
    assert (found.directions[:, :2].T @ vectors.flip(1)[:, :2]).diag().abs().min() > 0.999


def test_inputs_of_a_low_rank_or_of_zeros_give_a_whole_basis():
    for rows, shares in [(torch.ones(3, 8), [1, 0, 0]), (torch.zeros(3, 8), [0, 0, 0])]:
        found = pooled_spectrum([rows], rank=3, rounds=2)
        assert found.shares.tolist() == pytest.approx(shares, abs=0.01)
        torch.testing.assert_close(found.basis.T @ found.basis, torch.eye(3))


@torch.no_grad()
def preconditioned(module, gradients, alignment=0, optimizer=None):
    """Its first input holds 0.9 of the energy, and its other the rest."""
    [layer], found = layers_of(module), []
    spectrum = Spectrum(None, torch.tensor([[1.0], [0.0]]), torch.tensor([0.9]), alignment)
    optimizer = optimizer or torch.optim.SGD(module.parameters())
    preconditioner = Preconditioner({layer: spectrum}, optimizer)
    for gradient in gradients:
        parts = torch.tensor(gradient).split([each.numel() for each in module.parameters()])
        for parameter, part in zip(module.parameters(), parts, strict=True):
            parameter.grad = part.to(parameter).view_as(parameter)
        preconditioner.apply()
        found += [number for each in module.parameters() for number in each.grad.flatten().tolist()]
    return found


@pytest.mark.parametrize(
    "module",
    [nn.Linear(1, 1), nn.Linear(1, 1).bfloat16(), nn.Conv2d(1, 1, (1, 2), bias=False).double()],
)
def test_a_gradient_by_hand(module):
    # The damping is 0.1, so f = 0.2 / 1, and the gain is 1 / (0.2 * 0.9 + 0.1).
    with torch.autocast("cpu", torch.bfloat16):
        found = preconditioned(module, [[14.0, 1.4]])
    assert found == pytest.approx([10, 5], rel=torch.finfo(module.weight.dtype).eps + 1e-6)


def test_the_gain_promises_no_more_descent_than_the_rounds_gradients():
    # Alone, (0, 1) allows a gain of 1. With (5, 0) it is (1 + 25) / (1 + 5), which is ample.
    found = preconditioned(nn.Linear(1, 1), [[0.0, 1.0], [5.0, 0.0], [0.0, 1.0]])
    assert found == pytest.approx([0, 1, 1 / 0.28, 0, 0, 1 / 0.28], rel=1e-5)


@pytest.mark.parametrize(("alignment", "expected"), [(0.65, [12, 3.2]), (0.9, [14, 1.4])])
def test_it_fades_while_the_sites_agree_on_the_strong_direction(alignment, expected):
    assert preconditioned(nn.Linear(1, 1), [[14.0, 1.4]], alignment) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(torch.optim.SGD, [10 - 7, 5]), (torch.optim.Adam, [10 - 7, 5]), (torch.optim.AdamW, [5, 5])],
)
def test_a_weight_decay_that_joins_the_gradient_is_preconditioned_with_it(kind, expected):
    module = nn.Linear(1, 1)
    module.weight.data[:], module.bias.data[:] = 14, 0
    optimizer = kind(module.parameters(), weight_decay=0.5)
    assert preconditioned(module, [[7.0, 1.4]], 0, optimizer) == pytest.approx(expected, rel=1e-5)


def test_a_bias_that_cannot_move_is_not_mixed_into_the_weight():
    module = nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": module.weight}, {"params": module.bias, "lr": 0}])
    assert preconditioned(module, [[14.0, 1.0]], 0, optimizer) == [14, 1]


def test_a_gradient_that_is_not_finite_leaves_no_trace():
    found = preconditioned(nn.Linear(1, 1), [[torch.inf, 0.0], [0.0, 1.0]])
    assert found[2:] == pytest.approx([0, 1])


class Seen(list):
    def product(self, rows):
        return (rows.view(1)[0].item(),)

    add = list.append


def test_a_few_training_steps_are_recorded_and_nothing_else():
    module = nn.Linear(1, 1, bias=False)
    recorder = Recorder({layers_of(module)[0]: (seen := Seen())}, steps=12)
    for step in range(12):
        module(input=torch.tensor([float(step)])).backward()
        copy.deepcopy(module)(torch.ones(1)).backward()
        torch.vmap(module)(torch.ones(1, 1)).backward()
        module(torch.ones(1))  # as in a validation that forgets no_grad
        recorder.next_step()
    assert seen == [2, 6, 10] and not module._forward_hooks


def test_an_activation_in_place_hides_no_step():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(inplace=True))
    model[0].bias.requires_grad_(False)
    with closing(Recorder({layers_of(model)[0]: (seen := Seen())}, steps=1)):
        model(torch.full((1, 1, 1), 7.0)).backward()
    assert seen == [7]


def test_a_replaced_forward_with_other_inputs_goes_unsketched():
    module = nn.Linear(1, 1, bias=False)
    module.forward = lambda inputs: inputs[:1] @ module.weight
    sketch = LayerSketch(torch.ones(1, 1), torch.device("cpu"), part := torch.zeros(5))
    with closing(Recorder({layers_of(module)[0]: sketch}, steps=1)):
        module(torch.ones(3)).backward()
    sketch.write(None)
    assert not part.any()


def test_one_parameter_under_opacus_keeps_every_layer_out():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.grad_sample = None
    assert layers_of(model) == []
