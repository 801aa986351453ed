"""Training on the accelerator, against the CPU or against numbers worked out by hand."""

import math

import pytest
import torch
from scipy import stats

import fedstride
from fedstride.common.job.schema import Guarantee
from fedstride.common.privacy.accounting import calibrate
from tests.gpu import tasks
from tests.support.federation import Federation
from tests.support.reference import STRIDE, pace
from tests.support.scripts import CLIMB, Point, site, weights_job


def train(folder, device, command, task, rounds, count, options=None, **sections):
    with Federation(folder) as fed:
        fed.job(task, rounds, count, options={"device": device} | (options or {}), **sections)
        arguments = f"--device={device}", f"--set=task={tasks.__file__}:{task}"
        getattr(fed, command)(*arguments).succeeds()
    return fed


@pytest.mark.parametrize(
    ("command", "algorithm", "compression", "tolerance"),
    [
        ("run", "stride", "none", 1e-4),
        ("simulate", "stride-plus", "none", 1e-4),
        ("simulate", "fedprox", "none", 1e-4),
        ("simulate", "scaffold", "none", 1e-4),
        # The codes round each move, which is under 0.2, by up to 1/254 or 1/14 of it.
        ("run", "stride", "int8", 2e-3),
        ("simulate", "stride", "int4", 2e-2),
    ],
)
def test_a_task_gives_the_cpus_exact_run(
    tmp_path, device, command, algorithm, compression, tolerance
):
    job = {"algorithm": {"name": algorithm}, "local": {"lr": 0.05, "batch_size": 10}}
    exact = train(tmp_path / "cpu", "cpu", "simulate", "Classifier", 3, 2, **job)
    job["transport"] = {"compression": compression}
    found = train(tmp_path / "device", device, command, "Classifier", 3, 2, **job)
    torch.testing.assert_close(found.model(), exact.model(), atol=tolerance, rtol=0)
    for scores in ("holdout", "test"):
        assert found.lines()[-1][scores] == pytest.approx(exact.lines()[-1][scores], abs=tolerance)
    is_smaller = found.lines()[-1]["bytes_up"] < exact.lines()[-1]["bytes_up"]
    assert is_smaller == (compression != "none")


@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 1 / 16), ("float16", 1 / 128)])
def test_momentum_survives_rounding(tmp_path, device, dtype, spacing):
    # Round 1 goes from 8 to 9. Each of round 2's 16 steps adds 1/16, and then beta * (v - 8),
    # which at first is under half of bf16's spacing.
    beta, expected = 1.2 ** (1 / 16) - 1, 9.0
    for _ in range(16):
        expected += 1 / 16
        expected += beta * (expected - 8)
    job = {
        "algorithm": STRIDE | {"momentum": 0.2},
        "local": {"lr": 1 / 16, "steps": 16, "batch_size": 2},
    }
    fed = train(tmp_path, device, "run", "Slope", 2, 1, {"dtype": dtype, "start": 8.0}, **job)
    assert fed.model()["w"].dtype == getattr(torch, dtype)
    assert fed.model()["w"].item() == pytest.approx(expected, abs=spacing)


def test_dp_sgd_clips_each_example_and_adds_the_calibrated_noise(tmp_path, device):
    # The one step takes all 50 examples. Each gradient, 100 long, is clipped to 0.01 a weight.
    job = {"privacy": {"per_example.epsilon": 3}, "local": {"lr": 1 / pace(1), "batch_size": 50}}
    moved = train(tmp_path, device, "run", "Slope", 1, 1, {"width": 10_000}, **job).model()["w"]
    deviation = calibrate(Guarantee(epsilon=3), 1, 1).noise / 50
    assert stats.kstest(moved, stats.norm(1 / math.sqrt(10_000), deviation).cdf).pvalue > 1e-6


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_script_climbs_as_by_hand(fed, device, is_scaled):
    coordinator = weights_job(fed, Point().float(), 3, algorithm=STRIDE).coordinator()
    model, seen = Point(-99.0).float().to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 1.0, fused=is_scaled)
    scaler = torch.amp.GradScaler(torch.device(device).type, enabled=is_scaled)
    for _ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        seen.append(model.w.item())
        for factor in [math.inf] * is_scaled + [1]:  # the scaler skips the first
            optimizer.zero_grad()
            scaler.scale(model() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    coordinator.succeeds()
    assert [*seen, model.w.item()] == pytest.approx(CLIMB)
    assert model.w.device.type == torch.device(device).type
    assert fed.model()["w"].item() == model.w.item()
