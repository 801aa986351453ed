"""When a worker sends its last update again, and when it makes another."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import fedstride
from fedstride.common.privacy.accounting import Ledger
from fedstride.coordinator.rounds.round import Round
from fedstride.coordinator.run.run import Run
from fedstride.coordinator.run.selection import Failure
from fedstride.worker.storage import outbox
from tests.support import points
from tests.support.faults import die, override, replace
from tests.support.tasks import Line

PRIVATE = {"per_example.epsilon": 2}
SLOW = override(outbox, "WORTH_SAVING", 0)
BEFORE_CLOSING = die(points.before_closing, 1)


def ledger(fed):
    budget = json.loads((fed.folder / "site-0/budget.json").read_text())
    return Ledger.model_validate(budget["total"])


def charges(fed):
    return sum(times for _, times in ledger(fed).uses)


def saved(fed):
    [path] = (fed.folder / "site-0/update").glob("*.tensors")
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)


@pytest.mark.parametrize(
    "setting", ["workers.lease=7", "rounds=1", "local.lr=0.5", "transport.compression=int8"]
)
def test_a_restart_with_another_setting_sends_the_update_that_was_paid_for(fed, setting):
    fed.job("Flat", 2, 1, privacy=PRIVATE)
    doomed, worker = fed.coordinator(setup=BEFORE_CLOSING), fed.worker("site-0")
    assert doomed.wait() < 0
    paid = saved(fed)
    for process in (fed.coordinator(f"--set={setting}"), worker):
        process.succeeds()
    assert charges(fed) == len(fed.lines()) == (1 if setting == "rounds=1" else 2)
    if setting == "rounds=1":
        assert torch.equal(fed.model()["weight"][0], paid)


def test_a_refusal_is_charged_and_a_wider_range_sends_the_same_update(fed):
    fed.job("Flat", 1, 2, privacy=PRIVATE | {"secure_aggregation": True, "range": 1e-6})
    for process in (fed.coordinator(), *fed.workers()):
        process.fails("moved by over 1e-06")
    assert charges(fed) == 1
    paid = saved(fed)
    for process in (fed.coordinator("--set=privacy.range=16"), *fed.workers()):
        process.succeeds()
    assert charges(fed) == 1
    assert torch.equal(saved(fed), paid)


def test_the_refusal_of_a_changed_buffer_is_charged(fed):
    for process in (fed.job("Counting", 2, 1, privacy=PRIVATE).coordinator(), *fed.workers()):
        process.fails("Training changed the buffer seen")
    assert charges(fed) == 1


def test_a_paid_update_that_can_never_count_is_made_again_only_by_other_settings(fed):
    # With two examples, the noise is large enough that the first step is sure to overflow.
    fed.job("Flat", 9, 1, options={"examples": 2}, local={"lr": 3e38}, privacy=PRIVATE)
    for lease in (7, 8):
        for process in (fed.coordinator(f"--set=workers.lease={lease}"), *fed.workers()):
            process.fails("infinity")
        assert charges(fed) == 1
    fed.workers()
    assert fed.coordinator("--set=local.lr=1e-3", setup=BEFORE_CLOSING).wait() < 0
    assert charges(fed) == 2
    assert saved(fed).isfinite().all()


def noting(round_, name, update, move, accept=Round.accept):
    with Path("epsilons").open("a") as file:
        print(update.epsilon, file=file)
    accept(round_, name, update, move)


def test_an_update_says_what_was_spent_whatever_the_job_says_now(fed):
    note = replace(Round.accept, noting)
    fed.job("Flat", 1, 1, privacy={"per_example.epsilon": 2})
    for process in (fed.coordinator(setup=note), *fed.workers()):
        process.succeeds()
    fed.job("Flat", 2, 1, privacy={"per_example.epsilon": 50})
    for process in (fed.coordinator(setup=note), *fed.workers()):
        process.succeeds()
    first, second = map(float, (fed.folder / "epsilons").read_text().split())
    assert 1.99 < first <= 2
    assert second == ledger(fed).epsilon(1e-5) < 40


class FromFile(Line):
    def train_data(self, site):
        text = Path("data.txt").read_text()
        if not text:
            raise fedstride.FedstrideError("Row 7, of Ada Lovelace, has no diagnosis.")
        return TensorDataset(torch.tensor([float(text)]))


def start(fed, data):
    (fed.folder / "data.txt").write_text(data)
    # At round 1's pace of 1/2, the step goes half of the way.
    fed.tasks = __file__
    fed.job("FromFile", 1, 1, local={"lr": 1})
    return fed.coordinator()


@pytest.mark.parametrize("stays", [False, True])
def test_a_site_that_has_mended_its_data_trains_again(fed, stays):
    coordinator = start(fed, "nan")
    worker = fed.worker("site-0", *["--stay"] * stays, setup=SLOW)
    coordinator.fails("NaN")
    worker.says("The run stopped")
    coordinator = start(fed, "6")
    if not stays:
        worker.wait()
        fed.worker("site-0", setup=SLOW)
    coordinator.succeeds()
    assert fed.model()["w"].item() == 3


def halting(run, round_, *_):
    raise Failure("an update is out of line")


def test_an_update_that_was_accepted_before_a_halt_is_made_again(fed):
    start(fed, "1000").kill()
    coordinator = fed.coordinator(setup=replace(Run._close, halting))
    for process in (fed.worker("site-0", setup=SLOW), coordinator):
        process.fails("out of line")
    for process in (start(fed, "6"), fed.worker("site-0", setup=SLOW)):
        process.succeeds()
    assert fed.model()["w"].item() == 3


def test_the_text_of_a_tasks_own_error_stays_at_the_site(fed):
    coordinator = start(fed, "")
    fed.worker("site-0").fails("Row 7, of Ada Lovelace, has no diagnosis.")
    coordinator.says("site-0 left: FedstrideError")
    assert "Lovelace" not in coordinator.stderr
