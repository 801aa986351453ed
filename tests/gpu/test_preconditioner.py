"""The default algorithm on the accelerator, against its definition or against the CPU."""

import copy

import pytest
import torch
from torch import nn

import fedstride
from tests.integration.test_sketches import LAST_MEAN, assert_as_defined, job, script
from tests.support.federation import Federation
from tests.support.scripts import site, weights_job
from tests.support.skewed import RATE, ROUNDS, error, filled, rows


@pytest.mark.parametrize(
    ("command", "precision", "tolerance"),
    [("run", "float32", 2e-3), ("simulate", "bfloat16", 2e-2)],
)
def test_a_task(fed, device, command, precision, tolerance):
    getattr(job(fed, local={"precision": precision}), command)(f"--device={device}").succeeds()
    assert_as_defined(**fed.model(), sites=2, tolerance=tolerance)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_script_under_autocast_and_a_scaler(fed, device, is_compiled):
    weights_job(fed, filled(), ROUNDS, algorithm=LAST_MEAN).coordinator()
    layer, kind = filled().to(device), torch.device(device).type
    scaler = torch.amp.GradScaler(kind, 256.0)

    def step(model, optimizer):
        for factor in (torch.inf, 1):  # the scaler skips the first
            optimizer.zero_grad()
            with torch.autocast(kind, torch.float16):
                loss = error(model, rows(0).to(device)) * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    optimizer = torch.optim.SGD(layer.parameters(), RATE, fused=True)
    script(torch.compile(layer) if is_compiled else layer, step, optimizer, **site(fed))
    assert_as_defined(layer.weight, layer.bias)


def test_channels_last_convolutions_under_adam_give_the_cpus_model(tmp_path, device, monkeypatch):
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 3, stride=2))
    images = torch.randn(8, 3, 9, 9) + 1

    def trained(name, model, images):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=True)
        with Federation(tmp_path / name) as fed:
            weights_job(fed, model, 4).coordinator()
            for _ in fedstride.join(model, optimizer, examples=8, steps=3, **site(fed)):
                for _ in range(3):
                    optimizer.zero_grad()
                    (model(images) - 1).square().mean().backward()
                    optimizer.step()
        return model.cpu().state_dict()

    moved = copy.deepcopy(model).to(device, memory_format=torch.channels_last)
    found, exact = trained("device", moved, images.to(device)), trained("cpu", model, images)
    torch.testing.assert_close(found, exact, atol=1e-3, rtol=0)
