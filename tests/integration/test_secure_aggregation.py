"""Secure aggregation between real processes."""

import signal

import numpy as np
import pytest
import torch
from scipy import stats

from fedstride.common.storage import files
from fedstride.coordinator.run.state import RunState
from fedstride.proto import federation_pb2 as pb
from tests.support import points
from tests.support.faults import die, pause
from tests.support.federation import Federation
from tests.support.reference import averaged, pace
from tests.support.tasks import UNTOUCHED, Menagerie, bits

MASKED = {"privacy": {"secure_aggregation": True}}
# At round 1's pace of 1/2, a step goes half of the way to the site's target.
HALF_WAY = {"local": {"lr": 1}, "options": {"targets": [2, 4, 8, 16]}}
# Two sites pull towards 3, and round 2 has a momentum of 1/5.
AFTER_TWO_ROUNDS = averaged([1.5, (1.5 + pace(2) * 1.5) * 1.2])
AT_EACH_PHASE = {
    "before sharing": die(points.before_sharing),
    "before masking": die(points.before_masking),
    "amid the masked update": die(points.amid_masking),
    "before revealing": die(points.before_revealing),
    "after recording the survivors": die(points.after_recording_survivors),
}


def test_the_result_is_the_plain_mean_within_the_stated_error(fed, tmp_path):
    with Federation(tmp_path / "plain") as plain:
        plain.job("Net", 1, 4, options={"ballast": 600_000}).simulate().succeeds()
    fed.job("Net", 1, 4, options={"ballast": 600_000}, **MASKED).run().succeeds()
    for name, tensor in plain.model().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(fed.model()[name], tensor, atol=4 * 16 / 2**31, rtol=2**-22)
    # Sites of 33, 20, 50 and 9 examples took 1, 1, 2 and 1 batches.
    assert fed.model()["1.num_batches_tracked"] == round((33 + 20 + 2 * 50 + 9) / 112)


def test_every_kind_of_tensor(fed):
    fed.job("Zoo", 2, 3, **MASKED).simulate().fails("The buffer lowest starts at infinity")
    fed.job("FiniteZoo", 2, 3, local={"lr": 0.01}, **MASKED)
    fed.state = fed.folder / "finite"
    fed.run().succeeds()
    model, first = fed.model(), Menagerie().state_dict()
    assert model["seen"].tolist() == [True] * 3
    assert 0 < model["lowest"] < 2  # a mean of the sites' indices
    for name in UNTOUCHED - {"frozen"}:
        assert bits(model[name]) == bits(first[name]), name


def test_what_the_coordinator_stores_looks_uniform_and_is_fresh_each_time(fed):
    fed.job("Flat", 1, 2, options={"width": 50_000}, **MASKED)  # no weight ever moves
    workers, stored = fed.workers(), []
    for _ in range(2):
        assert fed.coordinator(setup=die(points.before_closing, 1)).wait() < 0
        stored += [path.read_bytes() for path in sorted((fed.state / "spool").iterdir())]
    words = [np.frombuffer(each, np.uint32) for each in stored]
    assert [len(each) for each in words] == [50_000 + 14_000] * 4  # the weights, and the sketch
    # Without the workers' own masks, even the sum would be all zeros.
    for sample in (*words, words[0] + words[1], words[0] - words[2]):
        assert stats.chisquare(np.bincount(sample.view(np.uint8))).pvalue > 1e-6
    for process in (fed.coordinator(), *workers):
        process.succeeds()
    assert not fed.model()["weight"].any()


@pytest.mark.parametrize("moment", AT_EACH_PHASE)
def test_a_worker_is_lost_for_good(fed, moment):
    workers = {"quorum": 3, "lease": 1.5}
    coordinator = fed.job("Line", 1, 4, workers=workers, **HALF_WAY, **MASKED).coordinator()
    # Three answers open the sum, so without the pause site-3 might never be asked for its own.
    last = pause(points.before_revealing, hold=(hold := fed.hold("others")))
    others = [fed.worker(f"site-{index}", setup=last) for index in range(3)]
    assert fed.worker("site-3", setup=AT_EACH_PHASE[moment]).wait() == -signal.SIGKILL
    hold.unlink()
    for process in (coordinator, *others):
        process.succeeds()
    is_in = "reveal" in moment or "survivors" in moment
    assert fed.model()["w"].item() == pytest.approx(15 / 4 if is_in else 7 / 3, abs=1e-12)
    assert fed.lines()[0]["missing"] == ([] if is_in else ["site-3"])


@pytest.mark.parametrize("moment", AT_EACH_PHASE)
def test_a_worker_that_the_sum_needs_is_killed_and_comes_back(fed, moment):
    coordinator = fed.job("Line", 2, 2, **HALF_WAY, **MASKED).coordinator()
    other, doomed = fed.worker("site-0"), fed.worker("site-1", setup=AT_EACH_PHASE[moment])
    assert doomed.wait() == -signal.SIGKILL
    for process in (fed.worker("site-1"), other, coordinator):
        process.succeeds()
    assert "nothing was opened, and it starts again" in coordinator.stderr
    assert fed.model()["w"].item() == pytest.approx(AFTER_TWO_ROUNDS, abs=1e-12)


@pytest.mark.parametrize("phase", [pb.SHARE, pb.MASK, pb.REVEAL])
def test_the_coordinator_is_killed_in_each_phase(fed, phase):
    crash = die(points.after_first_reply, phase)
    doomed = fed.job("Line", 2, 2, **HALF_WAY, **MASKED).coordinator(setup=crash)
    workers = fed.workers()
    assert doomed.wait() == -signal.SIGKILL
    for process in (fed.coordinator(), *workers):
        process.succeeds()
    assert fed.model()["w"].item() == pytest.approx(AFTER_TWO_ROUNDS, abs=1e-12)


def crash_after_opening_without_site_3(fed):
    fed.job("Line", 1, 4, workers={"quorum": 3, "lease": 1.5}, **HALF_WAY, **MASKED)
    doomed = fed.coordinator(setup=die(points.before_closing, 1))
    workers = fed.workers(3)
    fed.worker("site-3", setup=AT_EACH_PHASE["before masking"])
    assert doomed.wait() == -signal.SIGKILL
    for worker in workers:
        worker.kill()


def test_a_resumed_round_keeps_its_survivors(fed):
    crash_after_opening_without_site_3(fed)
    for process in (*fed.workers(), fed.coordinator())[::-1]:
        process.succeeds()
    assert fed.lines()[0]["workers"] == ["site-0", "site-1", "site-2"]


def test_workers_open_no_second_sum_for_a_coordinator_that_forgot(fed):
    crash_after_opening_without_site_3(fed)
    progress = files.read_record(fed.state / "run.json", RunState)
    progress.privacy.survivors = []
    files.write_record(fed.state / "run.json", progress)
    fed.workers()
    coordinator = fed.coordinator("--set=workers.quorum=4")
    assert "its sum was opened before, over other workers" in coordinator.succeeds().stderr
    assert (fed.lines()[0]["workers"], fed.model()["w"].item()) == ([], 0)


def test_a_round_that_is_rolled_back_is_not_opened_without_a_revoked_site(fed):
    coordinator = fed.job("Line", 2, 4, workers={"quorum": 3}, **HALF_WAY, **MASKED).coordinator()
    for process in (*fed.workers(), coordinator):
        process.succeeds()
    fed.admin("rollback", "1").succeeds()
    fed.admin("revoke", "site-3").succeeds()
    for process in (fed.coordinator("--set=rounds=3"), *fed.workers(3)):
        process.succeeds()
    assert [len(line["workers"]) for line in fed.lines()] == [4, 0, 3]
    means = [15 / 4, 15 / 4, 15 / 4 + (14 / 3 - 15 / 4) / 2]  # with no momentum, a pace of 1/2
    assert fed.model()["w"].item() == pytest.approx(averaged(means), abs=1e-12)


def two_jobs(fed, task, per_round, **sections):
    """The first is of all three sites, and the second has the same workers and seed."""
    coordinator = fed.job(task, 1, 3, **sections, **MASKED).coordinator()
    for index in range(3):
        fed.worker(f"site-{index}", "--stay")
    coordinator.succeeds()
    first, fed.state = fed.state, fed.folder / "second"
    fed.job(task, 1, 3, workers={"per_round": per_round}, **sections, **MASKED)
    return fed.coordinator("--sites-from", first).succeeds()


@pytest.mark.parametrize("local", [{"epochs": 1}, {"steps": 2}])
def test_a_new_job_on_the_same_workers_loses_no_round(fed, local):
    two_jobs(fed, "Net", 2, local=local | {"batch_size": 8})
    assert len(fed.lines()[0]["workers"]) == 2


@pytest.mark.parametrize(("per_round", "counted"), [(2, 0), (3, 3)])
def test_an_update_that_cannot_vary_is_opened_again_only_over_the_same_sites(
    fed, per_round, counted
):
    two_jobs(fed, "Line", per_round, **HALF_WAY)
    assert len(fed.lines()[0]["workers"]) == counted


def test_a_low_quorum_still_waits_for_over_half_of_the_round(fed):
    fed.job("Line", 1, 4, workers={"quorum": 2, "lease": 1.5}, **HALF_WAY, **MASKED)
    coordinator, training = fed.coordinator(), die(points.before_training)
    fed.workers(2)
    for doomed in [fed.worker(f"site-{index}", setup=training) for index in (2, 3)]:
        assert doomed.wait() == -signal.SIGKILL
    fed.until(lambda: "needs 3 updates for its secure sum" in fed.status().model_dump_json())
    fed.worker("site-2")
    coordinator.succeeds()
    assert fed.lines()[0]["workers"] == ["site-0", "site-1", "site-2"]


def test_a_move_beyond_the_range_is_rejected_by_name(fed):
    privacy = {"secure_aggregation": True, "range": 3}
    fed.job("Line", 1, 4, privacy=privacy, **HALF_WAY).run().fails("w moved by over 3; raise")


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_empty_sites_hide_nobody(fed, command):
    start = getattr(fed.job("Line", 1, 2, options={"sizes": [3, 0]}, **MASKED), command)
    start().fails("only one site of round 1 has examples")


def test_an_owner_can_insist_on_it(fed):
    coordinator = fed.job("Line", 1, 2).coordinator()
    demand = "--require-secure-aggregation"
    fed.worker("site-0", demand).fails("This site requires secure aggregation")
    coordinator.kill()
    coordinator = fed.coordinator("--set=privacy.secure_aggregation=true")
    for process in (fed.worker("site-0", demand), fed.worker("site-1"), coordinator):
        process.succeeds()
