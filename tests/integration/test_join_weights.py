"""Jobs that name initial weights, whose file may not say what each tensor is."""

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import fedstride
from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import read_job
from fedstride.common.tensors.safetensors_file import WeightsFile
from fedstride.common.training.weights import Weights
from tests.support.federation import Federation
from tests.support.scripts import CLIMB, Point, climb, site, start, weights_job
from tests.support.tasks import Menagerie, bits


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.norm = nn.Linear(3, 3).requires_grad_(False), nn.BatchNorm1d(3)
        self.encode, self.decode = nn.Linear(3, 3), nn.Linear(3, 3)
        self.decode.weight = self.encode.weight
        self.register_buffer("level", torch.zeros(1))

    def forward(self, inputs):
        self.level += 1
        return self.decode(self.norm(self.encode(self.base(inputs)))).square().mean()


def save_copies(model, path):
    save_file({name: each.clone() for name, each in model.state_dict().items()}, path)


def save_one_name(model, path):
    """As transformers does."""
    save_file({n: each for n, each in model.state_dict().items() if n != "decode.weight"}, path)


def mixed_script(**options):
    model = Mixed()  # with other weights, the frozen ones too
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in fedstride.join(model, optimizer, examples=4, steps=1, **options):
        optimizer.zero_grad()
        model(torch.arange(12.0).reshape(4, 3).sin()).backward()
        optimizer.step()
    return model


def train_mixed(fed, save, **sections):
    torch.manual_seed(0)
    coordinator = weights_job(fed, Mixed(), 3, save=save, **sections).coordinator()
    model = mixed_script(**site(fed))
    coordinator.succeeds()
    ended = {name: bits(tensor) for name, tensor in model.state_dict().items()}
    assert all(bits(tensor) == ended[name] for name, tensor in fed.model().items())
    return ended


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("described")) as fed:
        ended = train_mixed(fed, fedstride.save_weights, algorithm={"name": "stride"})
    assert fed.model()["level"] == 3  # not accelerated
    # Two Linears that share a weight, BatchNorm's four vectors and its count, and the level.
    assert fed.lines()[-1]["bytes_up"] == 4 * (9 + 3 + 3) + 4 * 4 * 3 + 8 + 4
    return ended


@pytest.mark.parametrize("save", [save_model, save_copies, save_one_name])
def test_a_plain_file_gives_the_same_model_as_one_that_says_it_all(fed, described, save, caplog):
    assert train_mixed(fed, save, algorithm={"name": "stride"}) == described
    assert "48 bytes of frozen parameters travel in every round" in caplog.text


def test_the_default_extrapolates_nothing_from_a_plain_file(fed):
    # One site of two takes part, so the global would otherwise be ahead of the mean.
    sections = {"workers": {"per_round": 1}, "algorithm": {"average": False}}
    coordinator = weights_job(fed, Mixed(), 4, 2, save=save_model, **sections).coordinator()
    for process in (start(fed, "a", mixed_script), start(fed, "b", mixed_script), coordinator):
        process.succeeds()
    assert fed.model()["level"] == 4


def test_a_buffer_that_the_coordinator_would_extrapolate_is_refused(fed):
    with pytest.raises(FedstrideError, match=r"level is .*buffer.* here, but .*trainable.*save_w"):
        train_mixed(fed, save_model, algorithm={"name": "fedavgm"})


def test_another_model_is_refused_and_the_coordinator_is_told(fed):
    coordinator = weights_job(fed, Point().float(), 1).coordinator()
    with pytest.raises(FedstrideError, match=r"w is float64 \[1\] \(trainable\) here, but float32"):
        climb(fed)
    coordinator.says("site-0 left: This script's model is not the job's")


def test_every_kind_of_tensor_survives_the_file(tmp_path):
    model = Menagerie()
    fedstride.save_weights(torch.compile(model, backend="eager"), tmp_path / "file")
    read, own = WeightsFile(tmp_path / "file"), Weights(model)
    assert read.manifest == own.manifest
    for packing in (own.manifest.moving, own.manifest.frozen):
        assert list(map(bytes, read.pack(packing))) == list(map(bytes, own.pack(packing)))


def test_new_weights_are_taken_up_until_a_round_has_finished(fed):
    coordinator = weights_job(fed, Point(5.0), 3).coordinator()
    coordinator.says("listening")
    coordinator.kill()
    weights_job(fed, Point(), 3, algorithm={"name": "stride"}).coordinator().says(
        "initial.safetensors has changed"
    )
    assert climb(fed) == pytest.approx(CLIMB)


def test_run_and_simulate_say_why_they_cannot(fed):
    weights_job(fed, Point(), 1)
    for process in (fed.run(), fed.simulate()):
        process.fails("names weights and no task", "fedstride coordinator")
    assert not fed.state.exists()


def test_a_bad_job_or_file_is_named(fed):
    weights_job(fed, Point(), 1, save=lambda model, path: torch.save(model.state_dict(), path))
    with pytest.raises(FedstrideError, match="task is required"):
        read_job(fed.folder / "job.toml", ["weights=default"])
    with pytest.raises(FedstrideError, match=r"initial\.safetensors is not a safetensors file"):
        WeightsFile(fed.folder / "initial.safetensors")
    with pytest.raises(FedstrideError, match="absent does not exist"):
        WeightsFile(fed.folder / "absent")
