"""Layers, sketches and the preconditioner, against whole matrices and numbers derived by hand."""

import copy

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
    # Rank r takes 1 + (width + r) * r numbers, and is at most half of the width.
    assert ranks_within(200, [100, 10, 20]) == [0, 5, 4]
    assert ranks_within(310, [100, 10, 20]) == [1, 5, 5]
    assert ranks_within(10**6, [100, 10, 1]) == [16, 5, 0]


def test_sketches_take_what_the_layers_need_within_a_share_of_the_update():
    shapes = [(10,), (1000, 99)]
    assert room_for_sketches(shapes, 400_000) == 1 + 116 * 16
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
            (sketch := LayerSketch(known.basis, rows.device, part)).add(rows)
            sketch.write()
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


def preconditioned(module, gradients):
    """Its first input holds 0.9 of the energy, and its other the rest."""
    [layer], found = layers_of(module), []
    spectrum = Spectrum(None, torch.tensor([[1.0], [0.0]]), torch.tensor([0.9]))
    preconditioner = Preconditioner({layer: spectrum})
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


def test_a_few_training_steps_are_recorded_and_nothing_else():
    class Seen(list):
        def add(self, rows):
            self.append(rows.item())

    module = nn.Linear(1, 1, bias=False)
    recorder = Recorder({layers_of(module)[0]: (seen := Seen())}, steps=12)
    for step in range(12):
        module(torch.tensor([float(step)]))
        copy.deepcopy(module)(torch.ones(1))
        torch.vmap(module)(torch.ones(2, 1))
        with torch.no_grad():
            module(torch.ones(1))
        recorder.next_step()
    assert seen == [2, 6, 10] and not module._forward_hooks


def test_one_parameter_under_opacus_keeps_every_layer_out():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.grad_sample = None
    assert layers_of(model) == []
