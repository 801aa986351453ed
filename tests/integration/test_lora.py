"""Federated LoRA on the real distilgpt2, and the folder that a task saves for itself."""

import json
import multiprocessing
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.lora.task import Shakespeare
from fedstride import FedstrideError, Site
from fedstride.lora import Lora
from tests.support.federation import Federation
from tests.support.reference import sketch_bytes

JOB = Path(__file__).parents[2] / "examples/lora/job.toml"
# In each of 6 layers, rank 8 between 768 inputs and 3 * 768 outputs, in float32.
ADAPTERS = 6 * 8 * (768 + 3 * 768) * 4
BASE = 81_912_576 * 4
SKETCH_UP, SKETCH_DOWN = sketch_bytes(int(0.14 * ADAPTERS / 2))  # all that it may take
LINES = "the cat sat on the mat\nand the dog ran to the door\n" * 4


class Plain(Lora):
    base = Shakespeare.base


class Altered(Shakespeare):
    def pretrained(self):
        model = super().pretrained()
        if multiprocessing.current_process().name == "site-1":
            model.transformer.ln_f.weight.data.neg_()
        return model


def import_once():
    """Unpickling this imports transformers, before `run` forks its three processes."""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Two roles with the same lines. The second site starts with a different base."""
    with Federation(tmp_path_factory.mktemp("lora")) as fed:
        (plays := fed.folder / "plays.txt").write_text(f"ANN:\n{LINES}\nBOB:\n{LINES}")
        settings = {
            "task": f"{__name__}:Altered",
            "rounds": 2,
            "workers": f'{{count = 2, quorum = 2, data = ["{plays}", "{plays}"]}}',
            "options": "{context = 8, held_out = 0.25}",
            "local.steps": 1,
        }
        arguments = [f"--set={key}={value}" for key, value in settings.items()]
        run = fed.command("run", JOB, "--state", fed.state, *arguments, setup=import_once)
        assert run.wait(timeout=170) == 0, run.stderr
    yield fed
    shutil.rmtree(fed.folder)  # over a gigabyte


def sizes(folder):
    return sorted(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_only_adapters_travel_but_for_one_base_to_the_site_that_lacks_it(tuned):
    traffic = [(line["bytes_up"], line["bytes_down"]) for line in tuned.lines()]
    up, down = 2 * (ADAPTERS + SKETCH_UP), 2 * (ADAPTERS + SKETCH_DOWN)
    assert traffic == [(up, 2 * ADAPTERS + BASE), (up, down)]
    same, different = (tuned.state / "workers" / name for name in ("site-0", "site-1"))
    moments = max(sizes(same / "globals"))  # Adam's two, which it keeps after each round
    assert 2 * ADAPTERS < moments < 2 * ADAPTERS + 20_000
    kept = [SKETCH_DOWN] + [ADAPTERS] * 3 + [moments] * 2  # the result, the last global, its anchor
    assert sizes(same / "globals") == kept
    assert sizes(different / "globals") == [*kept, BASE]


def test_a_site_with_a_different_base_computes_with_the_coordinators(tuned):
    first, second = map(json.loads, (tuned.state / "sites.jsonl").read_text().splitlines())
    assert first["sites"]["site-0"]["test"] == first["sites"]["site-1"]["test"]
    assert second["sites"]["site-1"]["test"]["loss"] < first["sites"]["site-1"]["test"]["loss"]


@torch.no_grad()
def test_peft_loads_the_result(tuned):
    tokens = torch.arange(8)[None]
    base = AutoModelForCausalLM.from_pretrained(Shakespeare.base)
    untuned = base(tokens).logits
    loaded = PeftModel.from_pretrained(base, tuned.state / "saved")
    trained = Shakespeare().model().eval()
    trained.load_state_dict(load_file(tuned.state / "model.safetensors"), assign=True)
    assert torch.equal(loaded(tokens).logits, trained(tokens).logits)
    assert not torch.allclose(loaded(tokens).logits, untuned)
    assert sum(sizes(tuned.state / "saved")) < ADAPTERS + 20_000


def test_a_text_becomes_blocks_and_its_end_is_held_out(tmp_path):
    (path := tmp_path / "text").write_text("\ufeff a b c d e f g h i j k l m n o p")
    task, site = Plain(context=3, held_out=0.25), Site("a", path, 0, 1)
    decode = AutoTokenizer.from_pretrained(Plain.base).batch_decode
    assert list(map(decode, task.train_data(site).tensors)) == [
        [" a b c", " d e f", " g h i"],
        [" b c d", " e f g", " h i j"],
    ]
    assert list(map(decode, task.test_data(site).tensors)) == [[" m n o"], [" n o p"]]
    assert len(Plain(held_out=0).test_data(site)) == 0


def test_a_long_text_is_tokenised_as_if_whole(tmp_path):
    (path := tmp_path / "text").write_text(text := LINES * 400)
    tokens, _ = Plain(context=1, held_out=0).train_data(Site("a", path, 0, 1)).tensors
    whole = AutoTokenizer.from_pretrained(Plain.base).encode(text, verbose=False)
    assert tokens.flatten().tolist() == whole[:-1]


def test_each_site_is_a_role(tmp_path):
    (path := tmp_path / "plays").write_text("A:\nay\n\nB:\nno\nnot\n\nC:\n\nA:\nso be it\n")
    texts = [Shakespeare().text(Site("a", path, index, 2)) for index in range(2)]
    assert texts == ["ay\nso be it\n", "no\nnot\n"]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda site: Lora(), "name the model there"),
        (lambda site: Plain(context=0.5), "options.context accepts a whole number"),
        (lambda site: Plain(held_out=10), "options.held_out accepts a number from 0"),
        (lambda site: Plain(context=1025).model(), "the base takes 1024"),
        (lambda site: Plain().train_data(Site("a", None, 0, 1)), "a needs a text file"),
        (lambda site: Plain().train_data(site), "not UTF-8, from byte 3"),
    ],
)
def test_a_mistake_is_named(tmp_path, mistake, cause):
    (path := tmp_path / "text").write_bytes("café au lait".encode("latin-1"))
    with pytest.raises(FedstrideError, match=cause):
        mistake(Site("a", path, 0, 1))


SAVING = """
import os, time
from tests.support.tasks import Bowl, nn, torch

class Saving(Bowl):
    def model(self):
        model = super().model()
        model["born"] = nn.Parameter(torch.tensor(time.monotonic_ns()), requires_grad=False)
        return model

    def save(self, model, folder):
        (folder / "values").write_text(repr([model["born"].item(), model["w"].tolist()]))
        assert "FAIL" not in os.environ
"""


def test_what_a_task_saves_is_whole_and_of_the_published_model(fed):
    def saved_is_published():
        values = json.loads((fed.state / "saved/values").read_text())
        return values == [fed.model()["born"].item(), fed.model()["w"].tolist()]

    (fed.folder / "task.py").write_text(SAVING)
    fed.job("Bowl", 2, 1)
    task = "--set", "task=task.py:Saving"
    fed.simulate(*task, environment={"FAIL": "1"}).fails("AssertionError", traceback=True)
    assert not (fed.state / "saved").exists()
    fed.simulate(*task).succeeds()  # whose own frozen parameter is not the run's
    assert saved_is_published()
    fed.admin("rollback", 1).succeeds()
    assert not (fed.state / "saved").exists()
    fed.simulate(*task, "--set", "rounds=1").succeeds()
    assert saved_is_published()
