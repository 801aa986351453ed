"""The choice of device, with torch's view of the GPUs patched. tests/gpu uses real ones."""

import multiprocessing
import threading
from functools import partial, partialmethod
from pathlib import Path

import pytest
import torch
from torch import nn

from fedstride.common.errors import FedstrideError
from fedstride.common.training import devices
from fedstride.common.training.devices import to_device, use_device
from fedstride.launch import processes

MODEL = nn.Linear(1, 1)


def install(patch, gpus, broken=(), mps=False, on_use=lambda device: None):
    real = torch.ones

    def ones(*size, device=None, **options):
        if str(device) in broken:
            raise RuntimeError("CUDA error: no kernel image is available\nand a long story")
        return real(*size, **options)

    patch.setattr(torch, "ones", ones)
    patch.setattr(torch.cuda, "set_device", on_use)
    patch.setattr(torch.cuda, "device_count", lambda: gpus)
    patch.setattr(torch.backends.cuda, "is_built", lambda: True)
    patch.setattr(torch.backends.mps, "is_available", lambda: mps)
    devices.accelerators.cache_clear()


@pytest.fixture
def host(monkeypatch):
    yield partial(install, monkeypatch)
    devices.accelerators.cache_clear()


@pytest.mark.parametrize(
    ("name", "turn", "broken", "expected"),
    [
        ("auto", 3, [], "cuda:1"),
        ("auto", 1, ["cuda:1"], "cuda:0"),
        ("CUDA", 1, [], "cuda:0"),
        ("cuda:1", 0, [], "cuda:1"),
    ],
)
def test_a_gpu_that_works_is_made_current_once_there_is_a_model(host, name, turn, broken, expected):
    used = []
    host(2, broken, on_use=used.append)
    choice = use_device(name, None, turn)
    assert not used
    assert choice.open(MODEL) == used[-1] == torch.device(expected)
    assert len(used) == 1 + len(broken)


def test_a_gpu_that_fails_is_passed_over_unless_it_was_named(host, caplog):
    host(1, ["cuda:0"])
    assert use_device("auto", None).open(MODEL).type == "cpu"
    assert "cuda:0 is left unused: CUDA error: no kernel image is available" in caplog.text
    with pytest.raises(FedstrideError, match=r"cuda cannot be used: .*available\. Pass --device"):
        use_device("cuda", None).open(MODEL)


def test_float64_stays_off_mps(host):
    host(0, mps=True)
    wide = nn.Linear(1, 1)
    wide.register_buffer("table", torch.zeros(1, dtype=torch.float64), persistent=False)
    assert use_device("auto", None).open(MODEL).type == "mps"
    assert use_device("auto", None).open(wide).type == "cpu"
    with pytest.raises(FedstrideError, match="MPS has no float64, which the model's table needs"):
        use_device("mps", None).open(wide)


@pytest.mark.parametrize(
    ("device", "given", "sent"),
    [("mps", "float64", "float32"), ("mps", "int64", "int64"), ("cuda", "float64", "float64")],
)
def test_a_float64_batch_is_narrowed_for_mps_alone(monkeypatch, device, given, sent):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, place: (tensor.dtype, place.type))
    batch = torch.zeros(1, dtype=getattr(torch, given))
    assert to_device(batch, torch.device(device)) == (getattr(torch, sent), device)


def watch_gpus(gpus, broken):
    """Notes who makes which GPU current, while all the computing stays on the CPU."""

    def note(device):
        who = multiprocessing.current_process().name.partition("-")[0]
        is_main = threading.current_thread() is threading.main_thread()
        with Path("gpus").open("a") as file:
            print(who + " thread" * (not is_main), device, file=file)

    patch = pytest.MonkeyPatch()
    install(patch, gpus, broken, on_use=note)
    patch.setattr(processes, "cores", lambda: 4)
    patch.setattr(nn.Module, "to", lambda model, device: model)
    patch.setattr(torch.Tensor, "to", partialmethod(on_cpu, torch.Tensor.to))


def on_cpu(tensor, real, place, *rest, **options):
    return real(tensor, "cpu" if str(place).startswith("cuda") else place, *rest, **options)


def users(fed, command, task, gpus, broken=()):
    setup = partial(watch_gpus, gpus, broken)
    getattr(fed.job(task, 2, 4), command)("--device=auto", setup=setup).succeeds()
    return set((fed.folder / "gpus").read_text().splitlines())


def test_a_simulation_has_a_player_for_each_gpu_and_its_coordinator_opens_none(fed):
    counting = {"ForkProcess cuda:0", "ForkProcess cuda:1"}
    assert users(fed, "simulate", "Bowl", 2) == counting | {"process 0 cuda:0", "process 1 cuda:1"}


def test_a_simulation_whose_gpu_fails_has_a_player_for_each_core(fed):
    players = {f"process {index} cuda:0" for index in range(4)}
    assert users(fed, "simulate", "Bowl", 1, ["cuda:0"]) == players | {"ForkProcess cuda:0"}


def test_the_thread_that_scores_the_holdout_makes_its_gpu_current(fed):
    assert "coordinator thread cuda:0" in users(fed, "run", "ScoredBowl", 1)
