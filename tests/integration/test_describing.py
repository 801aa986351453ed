"""A task that describes its data first, and normalises by the pooled values."""

import json

import pytest
import torch

from tests.support.federation import Federation
from tests.support.study import Clinics, rows


class Normalised(Clinics):
    def describe(self, site):
        inputs, labels = rows(site.index, "train")
        return {"intensity": inputs, "label": labels}

    def model(self):
        model = super().model()
        model.register_buffer("centre", torch.tensor(self.description["intensity"]["mean"]))
        return model

    def metrics(self, model, batch):
        return {"centre": torch.tensor(self.description["intensity"]["mean"])}


def job(fed, rounds, **sections):
    fed.tasks = __file__
    return fed.job("Normalised", rounds, 3, **sections)


def description(fed):
    return json.loads((fed.state / "description.json").read_text())


def test_a_task_trains_on_the_pooled_values_with_masks_and_in_a_simulation(tmp_path):
    inputs, labels = map(torch.cat, zip(*(rows(i, "train") for i in range(3)), strict=True))
    found = []
    for command in ("run", "simulate"):
        with Federation(tmp_path / command) as fed:
            getattr(job(fed, 2, privacy={"secure_aggregation": True}), command)().succeeds()
            assert "described" not in getattr(fed, command)("--set=rounds=3").succeeds().stderr
        assert fed.model()["centre"].item() == pytest.approx(inputs.mean().item())
        found.append((description(fed), fed.digest()))
    assert found[0] == found[1] and "sites" not in found[0][0]
    pooled = found[0][0]["pooled"]
    assert pooled["intensity"]["std"] == pytest.approx(inputs.double().std().item())
    assert pooled["label"]["categories"] == {"0": (labels == 0).sum(), "1": labels.sum()}


def test_a_model_is_evaluated_with_the_statistics_that_it_was_trained_with(fed):
    job(fed, 1).simulate().succeeds()
    trained, centre, fed.state = fed.state, fed.model()["centre"], fed.folder / "elsewhere"
    evaluation = "--set=rounds=0", f"--set=weights={trained / 'model.safetensors'}"
    fed.simulate(*evaluation, "--set=workers={count=1,quorum=1}").succeeds()
    assert json.loads((fed.state / "scores.json").read_text())["test"]["centre"] == centre


def test_zero_rounds_only_describe_and_each_owner_sets_the_floor(fed):
    coordinator = job(fed, 0).coordinator()
    workers = [fed.worker("a"), fed.worker("b", "--floor=100"), fed.worker("c", "--stay")]
    assert "done: the description is" in coordinator.succeeds().stderr
    assert workers[0].succeeds() and workers[1].succeeds()
    labels = {name: own["label"] for name, own in description(fed)["sites"].items()}
    assert (labels["b"]["count"], "categories" in labels["b"]) == (120, False)
    assert labels["c"]["categories"]["1"] == rows(2, "train")[1].sum()
    assert fed.status().state == "done" and not (fed.state / "model.safetensors").exists()


def test_differential_privacy_refuses_a_description(fed):
    job(fed, 2, privacy={"per_example.epsilon": 3}).simulate().fails("does not cover")
