"""SIGKILL at each delicate moment, then the same command again: the same model, byte for byte."""

import signal

import pytest

from tests.support.faults import both, die, replace

STORE = "coordinator.run.store:RunStore"
COORDINATOR_KILLS = {
    "making the first checkpoint": die("after", f"{STORE}.put", 2),
    "enrolling a worker": die("after", "coordinator.membership.sites:Sites.enrol", 2),
    "opening round 1": die("before", f"{STORE}.commit", 2),
    "amid an upload": die("after", "coordinator.aggregation.spool:SpoolWriter.add", 8),
    "before a verdict": die("after", "coordinator.rounds.round:Round.accept", 3),
    "with every update in": die("before", "coordinator.run.run:Run._close", 2),
    "amid the sum": die("after", "coordinator.aggregation.mean:Mean._mean", 5),
    "before the commit": die("before", f"{STORE}.commit", 4),
    "between commit and metrics": die("before", f"{STORE}._complete_history", 5),
    "after the metrics": die("after", f"{STORE}._complete_history", 5),
    "closing the last scores": die("before", f"{STORE}.commit", 7),
    "amid publishing": die("after", f"{STORE}.export"),
    "before telling workers": die("after", f"{STORE}.commit", 8),
    "after telling workers": die("before", f"{STORE}.commit", 9),
}
WORKER_KILLS = {
    "before enrolling": die("before", "worker.rpc.identity:_ask"),
    "with the invitation spent": die("after", "worker.rpc.identity:_ask"),
    "with its identity saved": die("after", "worker.rpc.identity:Identity._save"),
    "before saving the global": die("before", "worker.storage.store:GlobalStore.obtain", 2),
    "amid a download": die("after", "common.storage.partial_file:PartialFile.add", 8),
    "after saving the global": die("after", "worker.storage.store:GlobalStore.obtain", 2),
    "after dropping the old anchor": die("after", "worker.storage.store:GlobalStore.keep_only", 3),
    "amid training": die("after", "worker.stride:Stride.after_step", 2),
    "before uploading": die("before", "worker.rpc.transfers:Transfers.upload", 2),
    "with all sent but the closing": die("before", "common.storage.blobs:Blob.to_proto", 2),
    "after uploading": die("after", "worker.rpc.transfers:Transfers.upload", 2),
    "before acknowledging the end": die("before", "worker.rpc.link:Link.acknowledge_end"),
}


@pytest.mark.parametrize("moment", COORDINATOR_KILLS)
def test_the_coordinator_is_killed(fed, undisturbed, moment):
    doomed = fed.standard_job().coordinator(setup=COORDINATOR_KILLS[moment])
    workers = fed.workers()
    assert doomed.wait() == -signal.SIGKILL, doomed.stderr
    finished = fed.lines()
    for process in (fed.coordinator(), *workers):
        process.succeeds()
    assert fed.outcome() == undisturbed.outcome()
    assert fed.lines()[: len(finished)] == finished
    assert not list(fed.state.glob(".*"))  # no draft is left
    assert fed.trainings("site-0") == fed.trainings("site-1") == 4


@pytest.mark.parametrize("moment", WORKER_KILLS)
def test_a_worker_is_killed(fed, undisturbed, moment):
    coordinator = fed.standard_job(lease=30).coordinator()
    doomed, other = fed.worker("site-0", setup=WORKER_KILLS[moment]), fed.worker("site-1")
    assert doomed.wait() == -signal.SIGKILL, doomed.stderr
    for process in (fed.worker("site-0"), coordinator, other):
        process.succeeds()
    assert fed.outcome() == undisturbed.outcome()


def test_long_training_is_not_repeated_after_a_kill(fed, undisturbed):
    coordinator = fed.standard_job().coordinator()
    kill = die("before", "worker.rpc.transfers:Transfers.upload", 2)
    doomed = fed.worker(
        "site-0", setup=both(replace("worker.storage.outbox:WORTH_SAVING", 0), kill)
    )
    fed.worker("site-1")
    assert doomed.wait() == -signal.SIGKILL
    fed.worker("site-0").succeeds()
    coordinator.succeeds()
    assert fed.trainings("site-0") == 4
    assert fed.outcome() == undisturbed.outcome()


def test_a_worker_killed_after_the_end_does_not_wait_forever(fed):
    coordinator = fed.job("Bowl", 1, 1).coordinator()
    assert fed.worker("site-0", setup=die("after", "worker.rpc.link:Link.close")).wait() < 0
    coordinator.succeeds()
    again = fed.worker("site-0", setup=replace("worker.loop:DEFAULT_LEASE", 0.5)).succeeds()
    assert "the job was done already" in again.stderr


def test_run_is_killed(fed, undisturbed):
    hold = fed.standard_job().hold("site-1", 3)
    doomed = fed.run()
    fed.until_held(hold)
    doomed.kill()
    fed.until(lambda: not doomed.group())
    hold.unlink()
    fed.run().succeeds()
    assert fed.outcome() == undisturbed.outcome()
