"""The preconditioner by every route, against the method written out with whole matrices."""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fedstride
from fedstride.common.tensors.sums import Sums
from tests.support import points, skewed
from tests.support.faults import die
from tests.support.federation import Federation, free_port
from tests.support.scripts import site, start, weights_job
from tests.support.skewed import RATE, ROUNDS, STEPS, by_definition, error, filled, flat, rows

pytestmark = pytest.mark.filterwarnings("ignore")
LAST_MEAN = {"average": False}
MODEL, SKETCH = 4 * 12, 2 * (3 + 9 * 3)  # bytes


def assert_as_defined(weight, bias, sites=1, tolerance=2e-3):
    assert np.abs(by_definition(sites) - by_definition(sites, precondition=False)).max() > 0.1
    np.testing.assert_allclose(flat(weight, bias), by_definition(sites), atol=tolerance)


def job(fed, sites=2, algorithm=(), local=(), **sections):
    fed.tasks, local = skewed.__file__, {"steps": STEPS, "lr": RATE} | dict(local)
    algorithm = LAST_MEAN | dict(algorithm)
    return fed.job("Skewed", ROUNDS, sites, local=local, algorithm=algorithm, **sections)


@pytest.mark.parametrize(
    ("command", "sections", "tolerance"),
    [
        ("run", {}, 2e-3),
        ("run", {"privacy": {"secure_aggregation": True}}, 2e-3),
        ("simulate", {"transport": {"compression": "int8"}}, 1e-2),
        ("simulate", {"local": {"batch_size": 8, "accumulate": 2}}, 2e-3),
        ("simulate", {"local": {"precision": "bfloat16"}}, 2e-2),
    ],
)
def test_a_task(fed, command, sections, tolerance):
    getattr(job(fed, **sections), command)().succeeds()
    assert_as_defined(**fed.model(), sites=2, tolerance=tolerance)
    if not sections:
        assert {line["bytes_up"] for line in fed.lines()} == {2 * (MODEL + SKETCH)}
        assert fed.lines()[0]["bytes_down"] < fed.lines()[1]["bytes_down"] - 2 * SKETCH


@pytest.mark.parametrize(
    "sections",
    [
        {"algorithm": {"precondition": False}},
        {"privacy": {"per_example.epsilon": 8}},
        {"privacy": {"per_site.epsilon": 1000}},
    ],
)
def test_no_sketch_is_sent_if_it_is_off_or_the_job_is_differentially_private(fed, sections):
    assert "sums" not in job(fed, **sections).simulate("--processes=1").succeeds().stderr
    assert {(line["bytes_up"], line["bytes_down"]) for line in fed.lines()} == {(2 * MODEL,) * 2}
    if "algorithm" in sections:
        np.testing.assert_allclose(flat(**fed.model()), by_definition(2, precondition=False), 1e-4)


def test_crashes_sampling_and_simulation_give_the_same_bytes(fed, tmp_path):
    with Federation(tmp_path / "calm") as calm:
        job(calm, 3, workers={"per_round": 2}).simulate("--processes=1").succeeds()
    doomed = job(fed, 3, workers={"per_round": 2}).coordinator(setup=die(points.before_commit, 2))
    workers = fed.workers()
    assert doomed.wait() == -signal.SIGKILL
    workers[0].kill()
    for process in (fed.coordinator(), fed.worker("site-0"), *workers[1:]):
        process.succeeds()
    assert fed.digest() == calm.digest()


def test_a_sketch_beyond_its_range_is_a_defect():
    sums = Sums.of({"sketch": [2]}, coarse=["sketch"])
    assert sums.defect(np.float16([1, -1]).tobytes()) is None
    for bad in (1.01, np.nan, np.inf):
        assert "the sum sketch holds" in sums.defect(np.float16([0, bad]).tobytes())


def script(model, step, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), RATE)
    for _ in fedstride.join(model, optimizer, examples=16, steps=STEPS, **options):
        for _ in range(STEPS):
            optimizer.zero_grad()
            step(model, optimizer)


def plain_step(model, optimizer):
    error(model, rows(0)).backward()
    optimizer.step()


def plain(layer, options):
    script(layer, plain_step, **options)


def compiled(layer, options):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    script(torch.compile(layer, backend=backend, fullgraph=True), plain_step, **options)
    assert (len(graphs), len(runs)) == (1, ROUNDS * (STEPS - 1))


def compiled_step(layer, options):
    script(layer, torch.compile(plain_step, backend="eager"), **options)


def scaled(layer, options):
    scaler = torch.amp.GradScaler("cpu", 256.0)

    def step(model, optimizer):
        for factor in (torch.inf, 0.5):  # the scaler skips the first
            optimizer.zero_grad()
            for half in rows(0).chunk(2):
                with torch.autocast("cpu", torch.float16):
                    loss = error(model, half) * factor
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    script(layer, step, torch.optim.SGD(layer.parameters(), RATE, fused=True), **options)


def checkpointed(layer, options):
    def step(model, optimizer):
        checkpoint(error, model, rows(0), use_reentrant=False).backward()
        optimizer.step()

    script(layer, step, **options)


def under_lightning(layer, options):
    import lightning

    from fedstride.lightning import Join

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return error(self.layer, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    (module := Module()).layer = layer
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(callbacks=[Join(**options)], accelerator="cpu", **quiet)
    trainer.fit(module, DataLoader([rows(0)] * STEPS, None))


def under_hugging_face(layer, options):
    import transformers

    from fedstride.huggingface import Join

    class Model(nn.Module):
        def forward(self, labels):
            return {"loss": error(self.layer, labels[0])}

    (model := Model()).layer = layer
    arguments = transformers.TrainingArguments(
        num_train_epochs=ROUNDS,
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    data = [{"labels": rows(0).tolist()}] * STEPS
    transformers.Trainer(model, arguments, None, data, callbacks=[Join(**options)]).train()


@pytest.mark.parametrize("way", [plain, compiled, compiled_step, scaled, checkpointed])
def test_a_script(fed, way):
    weights_job(fed, filled(), ROUNDS, algorithm=LAST_MEAN).coordinator()
    way(layer := filled(), site(fed))
    assert_as_defined(layer.weight, layer.bias)


@pytest.mark.parametrize("way", [under_lightning, under_hugging_face])
def test_a_trainer(fed, way, monkeypatch):
    monkeypatch.chdir(fed.folder)
    weights_job(fed, nn.ModuleDict({"layer": filled()}), ROUNDS, algorithm=LAST_MEAN).coordinator()
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1"):
        way(layer := filled(), site(fed))
    assert_as_defined(layer.weight, layer.bias)


def test_the_linear_layer_of_gpt_2(fed):
    from transformers.pytorch_utils import Conv1D

    layer = filled(Conv1D(2, 5))
    model = nn.Sequential(layer)
    model.unused = nn.Parameter(torch.zeros(1, 9))  # as in GPT-2, others' room makes up its own
    weights_job(fed, model, ROUNDS, algorithm=LAST_MEAN).coordinator()
    plain(model, site(fed))
    assert_as_defined(layer.weight.T, layer.bias)


def rank_script():
    torch.distributed.init_process_group("gloo")
    rank, layer = torch.distributed.get_rank(), filled()
    batch = rows(0) + (2 * rank - 1) * torch.tensor([0, 0, 0, 0, 0, 1, 1])

    def step(model, optimizer):
        error(model, batch).backward()
        optimizer.step()
        with Path(f"steps-{rank}").open("a") as file:
            print(json.dumps(layer.weight.tolist()), file=file)

    script(nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True), step)


def test_two_ranks_take_the_same_steps(fed):
    coordinator = weights_job(fed, filled(), ROUNDS, algorithm=LAST_MEAN).coordinator()
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    group |= {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start(fed, "site-0", rank_script, environment=group | {"RANK": n}) for n in "01"]
    for process in (*ranks, coordinator):
        process.succeeds()
    assert (fed.folder / "steps-0").read_text() == (fed.folder / "steps-1").read_text()
    assert_as_defined(**fed.model())


def test_a_model_under_opacus_gives_nothing_to_the_sketch(fed):
    from opacus import GradSampleModule

    weights_job(fed, filled(), ROUNDS, algorithm=LAST_MEAN).coordinator()
    plain(GradSampleModule(layer := filled()), site(fed))
    expected = by_definition(precondition=False)
    np.testing.assert_allclose(flat(layer.weight, layer.bias), expected, 1e-4)


def test_leaving_the_loop_leaves_no_hook_on_the_model(fed):
    weights_job(fed, layer := filled(), ROUNDS).coordinator()
    optimizer = torch.optim.SGD(layer.parameters(), RATE)
    for _ in fedstride.join(layer, optimizer, examples=1, steps=1, **site(fed)):
        assert layer._forward_hooks
        break
    assert not layer._forward_hooks
