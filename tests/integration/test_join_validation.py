"""The trainers' own validation as the site's test scores, and the site's own models under them."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from fedstride.common.errors import SharedError
from fedstride.joining.evaluation import Scorer
from fedstride.joining.trainers import named_means
from tests.integration.test_join_trainers import contained  # noqa: F401
from tests.support import study
from tests.support.scripts import assert_scores, site, study_job

pytestmark = pytest.mark.filterwarnings("ignore")


def layers():
    return OrderedDict(study.Clinics().model().named_children())


def with_lightning(seen, **options):
    """Two epochs of one full batch each, at the rates 0.1 and 0.05."""
    import lightning

    from fedstride.lightning import Join

    class Module(nn.Sequential, lightning.LightningModule):
        def on_train_batch_start(self, *_):
            seen.rates.append(self.optimizers().param_groups[0]["lr"])

        def training_step(self, batch):
            return cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch, index):
            seen.passes += [len(seen.rates)] * (index == 0)
            self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))
            self.log("val_mcc", 0.5, logger=False)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class Monitor(lightning.pytorch.callbacks.EarlyStopping):
        def on_validation_end(self, trainer, module):
            seen.monitored.append(trainer.callback_metrics["val_loss"].item())

    train, test = (TensorDataset(*study.rows(1, part)) for part in ("train", "test"))
    lightning.Trainer(
        max_epochs=2,
        callbacks=[Monitor("val_loss"), Join(**options)],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    ).fit(module := Module(layers()), DataLoader(train, 120), DataLoader(test, 50))
    return module


def with_hugging_face(seen, **options):
    import transformers

    from fedstride.huggingface import Join

    class Model(nn.Sequential):
        def forward(self, inputs, labels):
            if self.training:
                seen.rates.append(trainer.optimizer.param_groups[0]["lr"])
            logits = super().forward(inputs)
            return {"loss": cross_entropy(logits, labels), "logits": logits}

    class Monitor(transformers.TrainerCallback):
        def on_evaluate(self, *_, metrics, **__):
            seen.monitored.append(metrics["eval_loss"])

    def metrics(_):
        seen.passes.append(len(seen.rates))
        return {"mcc": 0.5}

    train, test = (
        [{"inputs": x, "labels": y} for x, y in zip(*study.rows(1, part), strict=True)]
        for part in ("train", "test")
    )
    arguments = transformers.TrainingArguments(
        num_train_epochs=2,
        per_device_train_batch_size=120,
        per_device_eval_batch_size=50,
        optim="sgd",
        learning_rate=0.1,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        *(Model(layers()), arguments, None, train, test),
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(1),
        callbacks=[Monitor(), Join(**options)],
    )
    trainer.train()
    return trainer.model


def record():
    return SimpleNamespace(rates=[], passes=[], monitored=[])


@pytest.mark.parametrize(
    ("train", "rounds", "local"),
    [
        (with_lightning, 0, ""),
        (with_lightning, 2, "personal = '1.*'"),
        (with_hugging_face, 0, ""),
        (with_hugging_face, 2, "cross_site = true"),
    ],
)
def test_a_trainer_scores_every_model_and_ends_with_the_sites(fed, train, rounds, local):
    coordinator = study_job(fed, rounds, local).coordinator()
    model = train(seen := record(), allow_cross_site=True, **site(fed))
    coordinator.succeeds()
    own = load_file(fed.folder / "site-0/model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), own, atol=0, rtol=0)
    if not rounds:
        assert_scores(fed, [("test", "model")])
        return
    scores, first = assert_scores(fed), fed.lines()[0]["test"]
    assert scores["test"]["mcc_site_mean"] == 0.5 and "runtime" not in scores["test"]
    if "cross_site" in local:
        assert scores["cross_site"]["site-0"]["site-0"]["loss"] == scores["alone"]["loss"]
    else:
        assert own["1.running_mean"].any() and not fed.model()["1.running_mean"].any()
    assert seen.rates == [0.1, 0.05, 0.1, 0.1, 0.05]  # the job, fine-tuning, and the baseline
    assert seen.passes.count(1) == 1 and "auroc" in first
    assert seen.monitored == pytest.approx([first["loss"], scores["finetuned"]["loss"]])


def test_logged_names_become_the_coordinators():
    logged = {"val/Acc": 1, "loss_val": 2, "val_f1": 3, "value": 4, "val_value": 5, "text": "a"}
    expected = {"accuracy": 1, "loss": 2, "f1_site_mean": 3, "value": 4, "val_value": 5}
    assert named_means(logged) == expected


def test_lightnings_outputs_are_never_guessed():
    from fedstride.joining.lightning_validation import _outputs_and_targets

    batch, outputs = (torch.ones(3, 2), labels := torch.arange(3.0)), torch.zeros(3)
    for returned in [(outputs, labels), {"loss": 1, "labels": labels, "logits": outputs}]:
        assert _outputs_and_targets(returned, None, []) == (outputs, labels)
    unclear = [((labels, outputs), []), (None, [(outputs, labels / 2)]), (None, [batch] * 2)]
    for returned, losses in unclear:
        with pytest.raises(SharedError, match="return logits, labels"):
            _outputs_and_targets(returned, batch, losses)


def test_a_causal_models_logits_are_set_against_the_next_token():
    import transformers

    from fedstride.joining.huggingface_evaluation import evaluate_unseen

    sizes = {"vocab_size": 6, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    tokens = torch.randint(6, (5, 6))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = transformers.TrainingArguments(report_to="none", use_cpu=True)
    scorer, pairs = Scorer([], b"", False), []
    scorer.tallier = SimpleNamespace(add=lambda *pair: pairs.append(pair))
    evaluate_unseen(transformers.Trainer(model, arguments, eval_dataset=rows), None, scorer)
    torch.testing.assert_close(cross_entropy(*pairs[0]), model(tokens, labels=tokens).loss)
