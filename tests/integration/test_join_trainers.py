"""The callbacks under the real Lightning and Hugging Face trainers, and the example scripts."""

import os
import runpy
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler

import fedstride
from fedstride.common.errors import FedstrideError
from fedstride.joining.loaders import examples_drawn
from tests.support.federation import free_port
from tests.support.reference import STRIDE
from tests.support.scripts import CLIMB, Point, climber, site, start, wait_while_held, weights_job

EXAMPLES = Path(__file__).parents[2] / "examples" / "script"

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


class Crash(Exception):
    pass


class Rows(Point):
    """Each step adds 1 to w. The loss is -w, or with rows that are not 0, their mean."""

    crash_at = None

    def loss(self, rows):
        if self.w.item() == self.crash_at and self.training:
            raise Crash
        loss = Point.forward(self)
        return loss - loss.detach() + rows.double().mean() if rows.any() else loss


def with_lightning(
    epochs, seen, *, data=None, crash_at=None, resume=False, schedule=None, trainer=(), **options
):
    """An epoch is four batches, which accumulate to two steps."""
    import lightning

    from fedstride.lightning import Join

    class Module(Rows, lightning.LightningModule):
        def training_step(self, batch):
            return self.loss(torch.cat(list(batch.values())) if type(batch) is dict else batch)

        def validation_step(self, batch):
            seen.append(self.w.item())

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1.0)
            steps = (
                [{"scheduler": schedule(self, optimizer), "interval": "step"}] if schedule else []
            )
            return [optimizer], steps

    module, saving = Module(-99.0), crash_at is not None
    module.crash_at = crash_at
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", "saved", every_n_train_steps=3)
    lightning.Trainer(
        max_epochs=epochs,
        accumulate_grad_batches=2,
        callbacks=[Join(**options), *[saver] * saving],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=saving,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        **dict(trainer),
    ).fit(
        module,
        data or DataLoader([0] * 4),
        DataLoader(range(1)),
        ckpt_path="saved.ckpt" if resume else None,
    )
    return module.w.item()


def with_hugging_face(
    epochs, seen, *, data=None, crash_at=None, resume=False, trainer=(), tokens=False, **options
):
    import transformers

    from fedstride.huggingface import Join

    class Model(Rows):
        accepts_loss_kwargs = tokens

        def forward(self, labels, num_items_in_batch=None):
            if not self.training:
                seen.append(self.w.item())
            share = len(labels) / num_items_in_batch if num_items_in_batch else 1
            return {"loss": self.loss(labels) * share}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            data_ = data or DataLoader([0] * 4)
            data_.collate_fn = lambda rows: {"labels": torch.tensor(rows)}
            return self.accelerator.prepare(data_)

    settings = {"eval_strategy": "epoch", "save_strategy": "no"}
    if crash_at is not None:
        settings |= {"save_strategy": "steps", "save_steps": 3}
    arguments = transformers.TrainingArguments(
        num_train_epochs=epochs,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=1.0,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to="none",
        use_cpu=True,
        **settings | dict(trainer),
    )
    model, rows = Model(-99.0), [{"labels": 0}] * 4
    model.crash_at = crash_at
    Trainer(model, arguments, None, rows, rows[:1], callbacks=[Join(**options)]).train(resume)
    return model.w.item()


TRAINERS = pytest.mark.parametrize("train", [with_lightning, with_hugging_face])


@TRAINERS
def test_a_round_is_an_epoch_and_the_trainer_stops_with_the_job(fed, train, monkeypatch):
    coordinator = weights_job(fed, Point(), 2, algorithm=STRIDE | {"beta": 0.25}).coordinator()
    # Round 1 goes 0, 1, 2. Round 2 goes 2, 3 * 1.25 = 3.75, 4.75 * 1.25 = 5.9375.
    assert train(9, seen := [], **site(fed)) == 5.9375
    assert seen == [0, 2, 5.9375, 5.9375]  # the last is the trainer's own, of the final model
    coordinator.succeeds()
    assert [line["train_loss"] for line in fed.lines()] == [-(0 + 1) / 2, -(2 + 3.75) / 2]
    assert fed.status().workers[0].examples == 4

    monkeypatch.setattr("fedstride.worker.loop.DEFAULT_LEASE", 0.01)
    assert train(9, [], **site(fed)) == 5.9375


@TRAINERS
def test_a_trainer_that_ends_first_says_so_and_another_goes_on(fed, train, caplog):
    coordinator = weights_job(fed, Point(), 3, algorithm=STRIDE).coordinator()
    assert train(1, [], steps=1, **site(fed)) == pytest.approx(CLIMB[2])
    assert "the trainer stopped before round 3 was over" in caplog.text
    coordinator.says("site-0 left")
    assert train(1, [], steps=1, **site(fed)) == pytest.approx(CLIMB[3])


def test_an_exception_under_lightning_leaves_the_job(fed):
    coordinator = weights_job(fed, Point(), 3).coordinator()
    with pytest.raises(AttributeError, match="append"):
        with_lightning(9, None, test_examples=0, **site(fed))
    coordinator.says("site-0 left")


def test_data_with_no_length_needs_its_numbers_given():
    from fedstride.joining.callback_loop import CallbackLoop

    with pytest.raises(FedstrideError, match="give Join examples= and steps="):
        CallbackLoop(Point(), None, [iter([])], 1, float("inf"))


@TRAINERS
@pytest.mark.parametrize("crash_at", [3, 5], ids=["in that round", "in a later round"])
def test_a_trainer_that_resumes_in_mid_epoch_finishes_the_job(fed, train, crash_at, caplog):
    coordinator = weights_job(fed, Point(), 3, algorithm={"name": "fedavg"}).coordinator()
    with pytest.raises(Crash):  # the checkpoint is of step 3, halfway through round 2
        train(3, [], crash_at=crash_at, **site(fed))
    assert train(3, [], resume=True, **site(fed)) == 6
    coordinator.succeeds()
    assert fed.model()["w"].item() == 6
    assert "the trainer stopped" not in caplog.text
    assert "momentum" not in caplog.text


def test_the_final_model_is_not_replaced_by_the_best_checkpoint(fed):
    weights_job(fed, Point(), 3, algorithm={"name": "fedavg"}).coordinator()
    first_is_best = {
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "greater_is_better": True,
    }
    assert with_hugging_face(9, [], trainer=first_is_best, **site(fed)) == 6


@pytest.mark.parametrize(
    ("train", "drawn", "loss"),
    [
        (with_lightning, [1.0, 3.0, 5.0, 7.0, 9.0], 5),  # batches weighed alike would give 17 / 3
        (with_hugging_face, [1.0, 3.0, 5.0, 7.0, 9.0], 5),
        (partial(with_hugging_face, tokens=True), [1.0, 3.0, 5.0, 7.0, 9.0], 5),
        (with_lightning, [1.0, 3.0, float("nan"), 7.0, 8.0], 4),  # without its batch
        (with_hugging_face, [1.0, 3.0, float("nan"), 7.0, 8.0], 4),
    ],
)
def test_what_a_sampler_draws_is_counted_and_weighs_the_loss(fed, train, drawn, loss):
    coordinator = weights_job(fed, Point(), 1).coordinator()
    train(1, [], data=DataLoader(drawn + [100.0] * 20, 2, sampler=range(5)), **site(fed))
    coordinator.succeeds()
    assert fed.status().workers[0].examples == 5
    assert fed.lines()[0]["train_loss"] == pytest.approx(loss)


def test_several_loaders_count_together(fed):
    coordinator = weights_job(fed, Point(), 1).coordinator()
    data = {
        "a": DataLoader([1.0, 2.0, 3.0], 2),
        "b": DataLoader([4.0, 5.0, 0.0], 1, sampler=[0, 1]),
    }
    with_lightning(1, [], data=data, **site(fed))
    coordinator.succeeds()
    assert fed.status().workers[0].examples == 5
    assert fed.lines()[0]["train_loss"] == pytest.approx(3)


def test_the_ranks_of_a_site_count_together(monkeypatch):
    from accelerate.data_loader import prepare_data_loader
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    rows, share = range(21), SubsetRandomSampler(range(7))
    half = DataLoader(rows, sampler=DistributedSampler(rows, 2, 0))
    assert examples_drawn(half) == 11  # in one process, the other half is another site's
    assert examples_drawn(DataLoader(rows, batch_sampler=[[0, 1], [2]])) == 3
    assert examples_drawn(DataLoader(rows, None, sampler=BatchSampler(share, 2, False))) == 7
    sharded = prepare_data_loader(DataLoader(rows, 2, sampler=share), None, 2, 0)
    wrapped = DataLoader(rows, sampler=DistributedSamplerWrapper(share, 2, 0))
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    assert [examples_drawn(each) for each in (half, sharded, wrapped)] == [21, 7, 7]


@pytest.mark.parametrize("is_between_rounds", [False, True])
def test_lightning_obeys_sigterm_while_it_waits(fed, is_between_rounds):
    coordinator = weights_job(fed, Point(), 2, 2).coordinator()
    if is_between_rounds:  # the other site holds round 1 open
        fed.hold("slow", 1)
        start(fed, "slow", hold_round)

    def terminate():
        coordinator.says("site-0 joined")
        fed.until(lambda: not is_between_rounds or fed.states().get("site-0") == "delivered")
        os.kill(os.getpid(), signal.SIGTERM)

    noted = []
    before = signal.signal(signal.SIGTERM, lambda *_: noted.append("the script's own handler"))
    threading.Thread(target=terminate, daemon=True).start()
    try:
        with pytest.raises(SystemExit):
            with_lightning(-1, [], **site(fed))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert noted == ["the script's own handler"]


def hold_round():
    model, optimizer, _ = climber()
    for round_ in fedstride.join(model, optimizer, examples=1, steps=1):
        wait_while_held("slow", round_.number)


def one_cycle(module, optimizer, total=None):
    """Over 4 steps, the rates are 1, 2, 1.25 and 0.5."""
    total = total or module.trainer.estimated_stepping_batches
    shape = {"pct_start": 0.5, "div_factor": 2, "final_div_factor": 2, "cycle_momentum": False}
    return OneCycleLR(optimizer, 2.0, total, anneal_strategy="linear", **shape)


@pytest.mark.parametrize(
    ("rounds", "epochs", "total", "w"),
    [(2, 2, None, 4.75), (2, -1, None, 4.75), (4, -1, 4, 4.75 + 4 * 0.5)],
)
def test_one_cycle_runs_its_course_and_keeps_its_last_rate(fed, rounds, epochs, total, w):
    weights_job(fed, Point(), rounds, algorithm={"name": "fedavg"}).coordinator()
    assert with_lightning(epochs, [], schedule=partial(one_cycle, total=total), **site(fed)) == w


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
    is_only_score = name != "with_lightning.py"  # which has test data too
    assert f"here: {accuracy:.3f}" in others[1].stdout or not is_only_score
