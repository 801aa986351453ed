"""A user's own loop as a worker: its results, its reports, and every way that it can end."""

import json
import logging
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file, save_model

import fedstride
from fedstride.common.errors import FedstrideError, Halted
from fedstride.common.job.schema import Recipe
from fedstride.common.training.loading import build
from tests.support.federation import Federation
from tests.support.reference import STRIDE
from tests.support.scripts import (
    CLIMB,
    PACED_CLIMB,
    Point,
    climb,
    climber,
    net_script,
    site,
    start,
    weights_job,
)
from tests.support.tasks import Net, bits


def initial_net():
    return build(Net, Recipe())[1]


def net_scripts(fed):
    return [start(fed, f"site-{index}", net_script, index) for index in range(2)]


def as_bits(tensors):
    return {name: bits(tensor) for name, tensor in tensors.items()}


def assert_is_the_tasks_result(fed, **sections):
    with Federation(fed.folder / "task") as task:
        task.job("Net", 3, 2, **sections).simulate("--processes", 1).succeeds()
    assert fed.digest() == task.digest()
    ours, theirs = ([line["train_loss"] for line in each.lines()] for each in (fed, task))
    assert ours == theirs
    for index in range(2):
        assert as_bits(load_file(fed.folder / f"ended-{index}.safetensors")) == as_bits(fed.model())


@pytest.mark.parametrize(
    ("names_task", "sections"),
    [
        (True, {"algorithm": {"name": "scaffold"}}),
        (False, {"algorithm": {"name": "fedacg"}, "transport": {"compression": "int8"}}),
    ],
)
def test_scripts_give_the_bytes_of_the_equivalent_task(fed, names_task, sections):
    if names_task:
        fed.job("Net", 3, 2, **sections)
    else:
        weights_job(fed, initial_net(), 3, 2, save=save_model, **sections)
    for process in [*net_scripts(fed), fed.coordinator()]:
        process.succeeds()
    assert_is_the_tasks_result(fed, **sections)


def test_kills_and_ctrl_c_change_no_byte(fed):
    weights_job(fed, initial_net(), 3, 2)
    second, third = fed.hold("site-0", 2), fed.hold("site-1", 3)
    scripts, coordinator = net_scripts(fed), fed.coordinator()
    fed.until_held(second)
    scripts[0].kill()
    second.unlink()
    scripts[0] = start(fed, "site-0", net_script, 0)
    fed.until_held(third)
    scripts[1].signal(signal.SIGINT)
    scripts[1].fails("KeyboardInterrupt", traceback=True)
    coordinator.says("site-1 left: its script left the loop")
    coordinator.kill()
    third.unlink()
    for process in [scripts[0], start(fed, "site-1", net_script, 1), fed.coordinator()]:
        process.succeeds()
    assert_is_the_tasks_result(fed)


def test_each_round_starts_from_the_global_and_the_loop_ends_on_the_last(fed):
    coordinator = weights_job(fed, Point(), 3).coordinator()
    assert climb(fed) == pytest.approx(PACED_CLIMB)
    coordinator.succeeds()
    assert [line["train_loss"] for line in fed.lines()] == [None] * 3


def test_a_script_started_after_the_end_still_gets_the_final_model(fed, monkeypatch, caplog):
    coordinator = weights_job(fed, Point(), 3).coordinator()
    climb(fed)
    coordinator.succeeds()
    monkeypatch.setattr("fedstride.worker.loop.DEFAULT_LEASE", 0.01)
    assert climb(fed) == pytest.approx(PACED_CLIMB[-1:])
    (fed.folder / "site-0/final.json").unlink()
    assert "as this site last heard of it" in caplog.text
    with pytest.raises(fedstride.FedstrideError, match="does not hold its final model"):
        climb(fed)


def test_losses_and_scores_reach_the_coordinator_and_can_stop_the_run(fed):
    stop = {"metric": "height", "target": 3.0, "better": "higher"}
    coordinator = weights_job(fed, Point(), 9, stop=stop, algorithm=STRIDE).coordinator()
    model, optimizer, step = climber()

    def evaluate(given):
        assert not given.training and not torch.is_grad_enabled()
        height = given.w.item()
        given.w += 1000  # and that must not reach training
        return {"height": height}

    options = {"examples": 7, "steps": 1, "evaluate": evaluate, "test_examples": 5}
    for round_ in fedstride.join(model, optimizer, **options, **site(fed)):
        assert model.training
        round_.report(step(), 3)
        round_.report(4.0)
    coordinator.succeeds()
    assert [line["test"]["height"] for line in fed.lines()] == pytest.approx([1, 3.6])
    assert [line["train_loss"] for line in fed.lines()] == [(0 * 3 + 4) / 4, (-1 * 3 + 4) / 4]
    first = json.loads((fed.state / "sites.jsonl").read_text().splitlines()[0])["sites"]["site-0"]
    assert (first["examples"], first["test_examples"]) == (7, 5)
    assert model.w.item() == pytest.approx(3.6)


def test_with_no_test_scores_the_training_loss_can_stop_the_run(fed):
    weights_job(fed, Point(), 9, stop={"target": 1.5}, algorithm=STRIDE).coordinator()
    model, optimizer, step = climber()
    for round_ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        round_.report(step() + 2)
    assert [line["train_loss"] for line in fed.lines()] == [2, 1]


def test_a_script_refuses_a_job_that_is_less_private_than_its_owner_demands(fed, monkeypatch):
    weights_job(fed, Point(), 3).coordinator()
    monkeypatch.setenv("FEDSTRIDE_REQUIRE_SECURE_AGGREGATION", "yes")
    with pytest.raises(fedstride.FedstrideError, match="requires secure aggregation"):
        climb(fed)
    monkeypatch.setenv("FEDSTRIDE_REQUIRE_EPSILON", "3")
    with pytest.raises(fedstride.FedstrideError, match="demands per-example privacy"):
        climb(fed)


def test_leaving_the_loop_gives_back_everything_and_loses_nothing(fed):
    coordinator = weights_job(fed, Point(), 3, algorithm=STRIDE).coordinator()
    model, optimizer, step = climber()
    options = {"examples": 1, "steps": 1} | site(fed)

    def process():
        handlers = logging.getLogger("fedstride").handlers[:], signal.getsignal(signal.SIGINT)
        return handlers, torch.get_num_threads(), torch.get_rng_state().tolist()

    before = process()
    for round_ in fedstride.join(model, optimizer, **options):
        step()
        if round_.number == 2:
            break
    coordinator.says("site-0 left: its script left the loop")
    step()
    assert model.w.item() == pytest.approx(CLIMB[2] + 1)  # with no momentum
    fed.until(lambda: not {"worker", "link"} & {each.name for each in threading.enumerate()})
    assert process() == before

    with pytest.raises(KeyError, match="patient"):
        list(fedstride.join(model, optimizer, evaluate=lambda _: {}["patient-4711"], **options))
    coordinator.says("site-0 left: KeyError")
    abandoned = fedstride.join(model, optimizer, **options)
    assert next(abandoned).number == 2
    assert climb(fed) == pytest.approx(CLIMB[1:])
    assert next(abandoned, None) is None
    assert "patient" not in coordinator.succeeds().stderr


def test_a_round_that_is_withdrawn_is_dropped_and_the_loop_goes_on(fed):
    coordinator = weights_job(fed, Point(), 2, algorithm=STRIDE).coordinator()
    model, optimizer, step = climber()
    seen = []
    for round_ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
        seen.append((round_.number, round_.lr))
        assert not round_.is_withdrawn()
        if len(seen) == 2:
            coordinator.kill()
            coordinator = fed.coordinator("--set", "local.lr=0.5")
            fed.until(round_.is_withdrawn)
        else:
            step()
    assert seen == [(1, 0.05), (2, 0.05), (2, 0.5)]
    assert model.w.item() == pytest.approx(CLIMB[2])


def test_a_revoked_script_is_refused(fed):
    weights_job(fed, Point(), 2).coordinator()
    model, optimizer, _ = climber()
    with pytest.raises(FedstrideError, match="Refused"):
        for round_ in fedstride.join(model, optimizer, examples=1, steps=1, **site(fed)):
            fed.admin("revoke", "site-0").succeeds()
            fed.until(round_.is_withdrawn)


def test_an_unstable_beta_is_refused_and_the_coordinator_is_told(fed):
    coordinator = weights_job(fed, Point(), 2, algorithm=STRIDE | {"beta": 0.5}).coordinator()
    model, optimizer, step = climber()
    with pytest.raises(FedstrideError, match=r"largest stable value is 0\.4142"):  # sqrt(2) - 1
        for _ in fedstride.join(model, optimizer, examples=1, steps=2, **site(fed)):
            step()
    coordinator.fails("would diverge over 2 local steps")


def test_an_empty_site_has_no_round_to_train(fed):
    weights_job(fed, Point(), 2).coordinator()
    with pytest.raises(Halted, match="every site is empty"):
        next(fedstride.join(*climber()[:2], examples=0, steps=0, **site(fed)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "net"}, "must be a torch.nn.Module, not str"),
        ({"optimizer": None}, "takes a torch.optim optimiser, not NoneType"),
        ({"model": Point()}, "holds none of the model's trainable parameters"),
        ({"steps": 2.5}, "steps accepts a whole number, 1 or more, not 2.5"),
        ({"steps": 0}, "steps accepts a whole number, 1 or more, not 0"),
        ({"examples": ["secret"]}, "examples accepts a whole number, 0 or more, not a list"),
        ({"evaluate": {"loss": 1}}, "evaluate must be a function"),
        ({"state": None}, "set FEDSTRIDE_STATE"),
        ({}, "holds no identity yet"),
    ],
)
def test_bad_arguments_are_named(tmp_path, change, message):
    model, optimizer, _ = climber()
    good = {"model": model, "optimizer": optimizer, "examples": 1, "steps": 1, "state": tmp_path}
    with pytest.raises(FedstrideError, match=message):
        next(fedstride.join(**good | change))
