"""The callbacks under the real Lightning and Hugging Face trainers, and the example scripts."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from fedstride.common.errors import FedstrideError
from tests.support.federation import free_port
from tests.support.scripts import CLIMB, Point, site, start, weights_job

EXAMPLES = Path(__file__).parent.parent / "examples" / "script"

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def contained(tmp_path, monkeypatch):
    """Both trainers write to the working folder and to the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    before = dict(os.environ)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    yield
    os.environ.clear()
    os.environ.update(before)


def with_lightning(epochs, seen, **options):
    """An epoch is four batches, which accumulate to two steps. The loss is -w."""
    import lightning

    from fedstride.lightning import Join

    class Module(Point, lightning.LightningModule):
        def training_step(self, batch):
            return self()

        def validation_step(self, batch):
            seen.append(self.w.item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    module = Module(-99.0)
    lightning.Trainer(
        max_epochs=epochs,
        accumulate_grad_batches=2,
        callbacks=[Join(**options)],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    ).fit(module, DataLoader(range(4)), DataLoader(range(1)))
    return module.w.item()


def with_hugging_face(epochs, seen, **options):
    import transformers

    from fedstride.huggingface import Join

    class Model(Point):
        def forward(self, labels):
            if not self.training:
                seen.append(self.w.item())
            return {"loss": super().forward()}

    arguments = transformers.TrainingArguments(
        num_train_epochs=epochs,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=1.0,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    model, rows = Model(-99.0), [{"labels": 0}] * 4
    transformers.Trainer(
        model, arguments, None, rows, rows[:1], callbacks=[Join(**options)]
    ).train()
    return model.w.item()


TRAINERS = pytest.mark.parametrize("train", [with_lightning, with_hugging_face])


@TRAINERS
def test_a_round_is_an_epoch_and_the_trainer_stops_with_the_job(fed, train, monkeypatch):
    coordinator = weights_job(fed, Point(), 2, algorithm={"beta": 0.25}).coordinator()
    # Round 1 goes 0, 1, 2. Round 2 goes 2, 3 * 1.25 = 3.75, 4.75 * 1.25 = 5.9375.
    assert train(9, seen := [], **site(fed)) == 5.9375
    assert seen == [2, 5.9375]
    coordinator.succeeds()
    assert [line["train_loss"] for line in fed.lines()] == [-(0 + 1) / 2, -(2 + 3.75) / 2]
    assert fed.status().workers[0].examples == 4

    monkeypatch.setattr("fedstride.worker.loop.DEFAULT_LEASE", 0.01)
    assert train(9, [], **site(fed)) == 5.9375


@TRAINERS
def test_a_trainer_that_ends_first_says_so_and_another_goes_on(fed, train, caplog):
    coordinator = weights_job(fed, Point(), 3).coordinator()
    assert train(1, [], steps=1, **site(fed)) == pytest.approx(CLIMB[2])
    assert "the trainer stopped before round 3 was over" in caplog.text
    coordinator.says("site-0 left")
    assert train(1, [], steps=1, **site(fed)) == pytest.approx(CLIMB[3])


def test_an_exception_under_lightning_leaves_the_job(fed):
    coordinator = weights_job(fed, Point(), 3).coordinator()
    with pytest.raises(AttributeError, match="append"):
        with_lightning(9, None, **site(fed))
    coordinator.says("site-0 left")


def test_data_with_no_length_needs_its_numbers_given():
    from fedstride.joining.turns import Turns

    with pytest.raises(FedstrideError, match="give Join examples= and steps="):
        Turns(Point(), None, iter([]), 1, float("inf"), {})


def example(name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def torchrun(port):
    from torch.distributed.run import main

    where = "--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", str(port)
    main([*where, "--nproc-per-node", "2", str(EXAMPLES / "distributed.py")])


@pytest.mark.parametrize("name", ["with_lightning.py", "with_trainer.py", "distributed.py"])
def test_examples(fed, name):
    example("digits.py")
    (fed.folder / "job.toml").write_text((EXAMPLES / "job.toml").read_text())
    others = [fed.coordinator()]
    others.append(start(fed, "plain", example, "plain.py", environment={"SHARE": "1"}))
    if name == "distributed.py":
        loopback = {"GLOO_SOCKET_IFNAME": "lo"}
        start(fed, "other", torchrun, free_port(), environment=loopback).succeeds()
    else:
        os.environ |= {f"FEDSTRIDE_{key.upper()}": str(x) for key, x in site(fed, "other").items()}
        example(name)
    for process in others:
        process.succeeds()
    assert [line["workers"] for line in fed.lines()] == [["plain", "other"]] * 10
    assert (accuracy := fed.lines()[-1]["test"]["accuracy"]) > 0.85
    assert f"here: {accuracy:.3f}" in others[1].stdout
