"""SIGKILL at each delicate moment, then the same command again: the same model, byte for byte."""

import signal

import pytest

from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.store import RunStore
from fedstride.worker import loop
from fedstride.worker.storage import outbox
from tests.support import points
from tests.support.faults import both, die, override

# With each, the round that run.json then names, the lines of metrics.jsonl, and the results there.
COORDINATOR_KILLS = [
    (die(points.before_first_commit), None, 0, 0),
    (die(points.after_enrolling, 1), 0, 0, 0),
    (die(points.before_recording_members), 0, 0, 0),
    (die(points.amid_upload, 2), 1, 0, 0),
    (die(points.before_verdict, 2), 1, 0, 0),
    (die(points.before_closing, 2), 1, 0, 0),
    (die(points.amid_sum, 2), 1, 0, 0),
    (die(points.before_commit, 2), 1, 0, 0),
    (die(points.before_metrics, 3), 3, 1, 0),
    (die(points.after_metrics, 3), 3, 2, 0),
    (die(points.before_committing_last_scores), 4, 3, 0),
    (die(points.amid_publishing), 4, 4, 1),
    (die(points.before_telling_workers), 4, 4, 2),
    (die(points.after_telling_workers), 4, 4, 2),
]
# With each, how many rounds the worker has begun to train.
WORKER_KILLS = [
    (die(points.before_enrolling), 0),
    (die(points.after_spending_invitation), 0),
    (die(points.after_saving_identity), 0),
    (die(points.before_download, 2), 1),
    (die(points.amid_download, 3), 2),
    (die(points.after_download, 2), 1),
    (die(points.after_dropping_old_anchor, 3), 2),
    (die(points.amid_training, 2), 2),
    (die(points.before_upload, 2), 2),
    (die(points.before_closing_upload, 2), 2),
    (die(points.after_upload, 2), 2),
    (die(points.before_acknowledging_end), 4),
]


@pytest.mark.parametrize(("kill", "round_", "lines", "results"), COORDINATOR_KILLS)
def test_the_coordinator_is_killed(fed, undisturbed, kill, round_, lines, results):
    doomed = fed.standard_job().coordinator(setup=kill)
    workers = fed.workers()
    assert doomed.wait() == -signal.SIGKILL, doomed.stderr
    finished, folder = fed.lines(), CoordinatorFolder(fed.state)
    assert (RunStore(folder).read().round if folder.progress.exists() else None) == round_
    assert (len(finished), folder.model.exists() + folder.scores.exists()) == (lines, results)
    for process in (fed.coordinator(), *workers):
        process.succeeds()
    assert fed.outcome() == undisturbed.outcome()
    assert fed.lines()[: len(finished)] == finished
    assert not list(fed.state.glob(".*"))  # no draft is left
    assert fed.trainings("site-0") == fed.trainings("site-1") == 4


@pytest.mark.parametrize(("kill", "trainings"), WORKER_KILLS)
def test_a_worker_is_killed(fed, undisturbed, kill, trainings):
    coordinator = fed.standard_job(lease=30).coordinator()
    doomed, other = fed.worker("site-0", setup=kill), fed.worker("site-1")
    assert doomed.wait() == -signal.SIGKILL, doomed.stderr
    assert fed.trainings("site-0") == trainings
    for process in (fed.worker("site-0"), coordinator, other):
        process.succeeds()
    assert fed.outcome() == undisturbed.outcome()


def test_long_training_is_not_repeated_after_a_kill(fed, undisturbed):
    coordinator = fed.standard_job().coordinator()
    kill = die(points.before_upload, 2)
    doomed = fed.worker("site-0", setup=both(override(outbox, "WORTH_SAVING", 0), kill))
    fed.worker("site-1")
    assert doomed.wait() == -signal.SIGKILL
    fed.worker("site-0").succeeds()
    coordinator.succeeds()
    assert fed.trainings("site-0") == 4
    assert fed.outcome() == undisturbed.outcome()


def test_a_worker_killed_after_the_end_does_not_wait_forever(fed):
    coordinator = fed.job("Bowl", 1, 1).coordinator()
    assert fed.worker("site-0", setup=die(points.after_closing_link)).wait() < 0
    coordinator.succeeds()
    again = fed.worker("site-0", setup=override(loop, "DEFAULT_LEASE", 0.5)).succeeds()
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
