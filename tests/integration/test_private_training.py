"""Under privacy.per_example, an example reaches the update only through its clipped gradient."""

import json
import math
import resource
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedstride
from fedstride.common.job.schema import Guarantee, Recipe
from fedstride.common.job.wire import to_table
from fedstride.common.privacy import secure_random
from fedstride.common.privacy.accounting import calibrate
from fedstride.common.site import Site
from fedstride.common.storage.blobs import Blob
from fedstride.common.training.devices import DeviceChoice
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.hooks import Inputs
from fedstride.worker.training.session import Work
from fedstride.worker.training.task_session import TaskSession
from tests.support.reference import pace


class Sum(fedstride.Task):
    """Each example's gradient is the example itself."""

    dtype = torch.float32

    def model(self):
        return nn.ParameterDict({"w": torch.zeros(2, dtype=self.dtype)})

    def train_data(self, site):
        return TensorDataset(site.data)

    def loss(self, model, batch):
        return (model["w"] * batch[0]).sum()


@pytest.fixture
def step(tmp_path, monkeypatch):
    """One step over all the examples, with no noise unless asked. Gives each tensor's move."""

    def run(task, data, noise=0.0, evaluate=False):
        monkeypatch.setattr(
            secure_random, "normal", lambda count: torch.full([count], noise).numpy()
        )
        local = {"lr": len(data) / pace(1), "batch_size": len(data), "steps": 1}
        recipe = Recipe(local=local, privacy={"per_example": {"epsilon": 1}}).model_dump()
        weights = Weights(task().model())
        before = {name: each.clone() for name, each in weights.model.state_dict().items()}
        (tmp_path / "start").write_bytes(b"".join(weights.pack(weights.manifest.moving)))
        run_info = pb.RunInfo(
            recipe=to_table(recipe), manifest=weights.manifest.to_proto(), rounds=1
        )
        run_info.frozen.CopyFrom(Blob.of(weights.pack(weights.manifest.frozen)).to_proto())
        session = TaskSession(run_info, task, DeviceChoice("cpu"))
        session.take_site(Site("a", data, 0, 1))
        assignment = pb.Assignment(round_id=pb.RoundId(round=1), train=True, evaluate=evaluate)
        payload = session.train(Work(session, assignment, lambda: Inputs(tmp_path / "start"), None))
        assert not payload.update.defect
        weights.load(weights.manifest.moving, memoryview(bytearray(b"".join(payload.tensors))))
        return {name: before[name] - each for name, each in weights.model.state_dict().items()}

    return run


def test_only_long_gradients_are_shortened_and_one_that_is_not_finite_is_left_out(step):
    data = torch.tensor([[30, 40], [0.1, 0.2], [math.nan, 1], [math.inf, 1], [0, 0]])
    assert step(Sum, data)["w"].tolist() == pytest.approx([0.7, 1.0], rel=1e-5)


class Renorming(Sum):
    def model(self):
        return nn.Embedding.from_pretrained(torch.full((3, 2), 100.0), freeze=False, max_norm=1)

    def loss(self, model, batch):
        return model(batch[0]).sum() / 4


class SparseRenorming(Renorming):
    def model(self):
        model = super().model()
        model.sparse = True
        return model


@pytest.mark.parametrize("task", [Renorming, SparseRenorming])
def test_a_layer_that_writes_its_weights_leaves_no_trace(step, task):
    assert step(task, torch.tensor([0, 0, 2]))["weight"][:, 0].tolist() == [0.5, 0, 0.25]


class Centring(Sum):
    def train_data(self, site):
        def centred(rows):
            return [torch.stack(rows) - torch.stack(rows).mean(0) / 2]

        return DataLoader(site.data, len(site.data), collate_fn=centred)


def test_a_collate_fn_sees_one_example_at_a_time(step):
    data = torch.tensor([[0.0, 0.0]] * 20 + [[1e6, 0.0]])
    assert step(Centring, data)["w"].tolist() == pytest.approx([1, 0], rel=1e-5)


class Ragged(Sum):
    def train_data(self, site):
        return [{"x": each, "name": "text"} for each in site.data]

    def loss(self, model, batch):
        return model["w"].sum() * batch["x"].sum()


def test_examples_may_differ_in_shape_and_hold_text(step):
    data = [torch.full([length], 0.125) for length in (1, 3, 3, 3, 2)]
    assert step(Ragged, data)["w"].tolist() == pytest.approx([1.5, 1.5])


class Keeping(Sum):
    """Adds to each example the greatest that it has seen, which it keeps in `place`."""

    place = ""

    def model(self):
        model = self.own = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(model.weight)
        model.register_buffer("buffer", torch.zeros(2), persistent=False)
        model.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
        model.attribute, self.most = torch.zeros(2), torch.zeros(2)
        return model

    def test_data(self, site):
        return self.train_data(site)

    def loss(self, model, batch):
        [[example]], place = batch[0][:1, None], self.place
        seen = (model.buffer + model.frozen + model.attribute + self.most).clone()
        most = torch.maximum(seen, example)
        if place == "task":
            self.most = most
        elif place == "new buffer":
            model.buffer = most
        elif place == "new memory":
            model.frozen.data = most
        else:
            getattr(model, place).data.copy_(most)
        return model(batch[0] + seen).sum()


@pytest.mark.parametrize(
    "place", ["buffer", "frozen", "attribute", "task", "new buffer", "new memory"]
)
def test_what_a_forward_pass_leaves_behind_reaches_no_other_example(step, place):
    task, data = type("Task", (Keeping,), {"place": place}), torch.zeros(9, 2)
    data[0, 0] = data[4, 0] = 1000
    moves = step(task, data, evaluate=True)
    assert moves["weight"].ravel().tolist() == pytest.approx([2, 0], rel=1e-5)


class Coarse(Sum):
    dtype = torch.bfloat16


def test_bf16_gradients_are_summed_without_rounding(step):
    # 257 is no bf16 number. Noise of -256 leaves what rounding the sum would have lost.
    noise = calibrate(Guarantee(epsilon=1), 1, 1).noise
    data = torch.tensor([[1.0, 0.0]] * 257, dtype=torch.bfloat16)
    assert step(Coarse, data, -256 / noise)["w"][0].item() == pytest.approx(1, abs=0.01)


class Complex(Sum):
    dtype = torch.complex64

    def loss(self, model, batch):
        return (model["w"] * batch[0].conj()).real.sum()


def test_both_parts_of_a_complex_gradient_are_clipped_and_noised(step):
    noise = calibrate(Guarantee(epsilon=1), 1, 1).noise
    move = step(Complex, torch.tensor([[30 + 40j, 0]] * 3), 1 / noise)["w"]
    assert move.tolist() == pytest.approx([2.8 + 3.4j, 1 + 1j], rel=1e-5)


class Wide(fedstride.Task):
    """The gradients of a batch take 1 GB together. Notes how far its process has grown."""

    def model(self):
        return nn.Linear(1, 500_000, bias=False)

    def train_data(self, site):
        self.before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return TensorDataset(torch.ones(500, 1))

    def loss(self, model, batch):
        return model(batch[0]).sum()

    def optimizer(self, parameters, lr):
        def note(*_):
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - self.before
            Path("grown").write_text(json.dumps(grown / 1024))

        optimizer = super().optimizer(parameters, lr)
        optimizer.register_step_post_hook(note)
        return optimizer


def test_a_large_batch_takes_bounded_memory(fed):
    fed.job("Flat", 1, 1, local={"batch_size": 500}, privacy={"per_example.epsilon": 8})
    fed.simulate("--processes=1", f"--set=task={__file__}:Wide").succeeds()
    assert json.loads((fed.folder / "grown").read_text()) < 400  # MiB
