"""What a worker does with each directive: resend or retrain, pay or not, refuse, finish."""

import pytest

from fedstride.common.errors import Halted, SharedError
from fedstride.common.privacy.accounting import SPENT
from fedstride.common.tensors.sums import Sums
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.privacy.policy import SitePolicy
from fedstride.worker.storage import outbox
from tests.support.memory_worker import DONE, FAILED, Bench

MASKED = {"secure_aggregation": True}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def private(tmp_path):
    """Its budget is spread over two rounds."""
    return Bench(tmp_path, privacy={"per_example": {"epsilon": 1.0}})


def test_another_attempt_gets_the_same_update_and_another_global_a_new_one(bench):
    bench.serve(bench.assignment(), bench.assignment(attempt=2), bench.assignment(w=2.0))
    assert (bench.weights(), bench.trainings, bench.sessions) == ([2, 2, 3], 2, 1)
    assert [first.update.round_id.attempt for first, _ in bench.sent] == [1, 2, 1]


def test_changed_settings_open_a_new_session_and_train_again(bench):
    bench.serve(bench.assignment(), bench.directive(bench.assignment(), local={"lr": 0.25}))
    assert (bench.weights(), bench.sessions) == ([2, 1], 2)


def test_a_rejected_update_is_trained_again(bench):
    bench.verdicts = [pb.Verdict.REJECTED]
    assert bench.serve(bench.assignment(), bench.assignment()).trainings == 2


@pytest.mark.parametrize(("worth_saving", "trainings"), [(0, 1), (1e9, 2)])
def test_only_a_slow_update_outlives_a_restart(bench, monkeypatch, worth_saving, trainings):
    monkeypatch.setattr(outbox, "WORTH_SAVING", worth_saving)
    bench.serve(bench.assignment()).serve(bench.assignment())
    assert (bench.weights(), bench.trainings) == ([2, 2], trainings)


def test_a_withdrawn_assignment_sends_nothing_and_the_next_is_trained(bench):
    (withdrawn := bench.directive(bench.assignment())).withdraw()
    assert bench.serve(withdrawn, bench.assignment(2, w=2.0)).weights() == [3]


def test_the_end_is_recorded_and_shortens_the_wait_until_more_work_comes(bench):
    bench.serve(DONE, bench.assignment())
    assert (bench.acknowledged, bench.sent, bench.patience) == (1, [], None)
    assert bench.serve().patience
    assert bench.serve(bench.assignment()).serve().patience is None


def test_a_failure_ends_a_worker_and_its_update_is_made_again(bench):
    with pytest.raises(Halted, match="it diverged"):
        bench.serve(bench.assignment(), FAILED)
    assert not bench.state.done.exists()
    bench.serve(bench.assignment(), DONE)
    assert (bench.acknowledged, bench.trainings) == (2, 2)  # the site may have mended its data


def test_a_job_below_the_sites_policy_is_refused_before_its_data_is_read(bench):
    with pytest.raises(SharedError, match="requires secure aggregation"):
        bench.serve(bench.assignment(), policy=SitePolicy(secure_aggregation=True))
    assert (bench.sessions, bench.sent) == (0, [])


def test_a_round_is_paid_for_once_through_rejections_restarts_and_new_settings(private):
    private.verdicts = [pb.Verdict.REJECTED]
    with pytest.raises(Halted):
        private.serve(private.assignment(), private.assignment(attempt=2), FAILED)
    private.serve(private.directive(private.assignment(), local={"lr": 0.25}))
    assert private.trainings == 1 and private.weights() == private.weights()[:1] * 3
    assert len({first.update.epsilon for first, _ in private.sent}) == 1


def test_a_round_beyond_the_budget_is_refused_untrained(private):
    private.serve(*(private.assignment(number) for number in (1, 2, 3)))
    first, second, third = (first for first, _ in private.sent)
    assert 0 < first.update.epsilon < second.update.epsilon == pytest.approx(1, abs=0.01)
    assert (third.refusal.reason, third.refusal.epsilon) == (SPENT, second.update.epsilon)
    assert (third.refusal.round_id.round, private.trainings) == (3, 2)


def test_a_private_site_gives_no_loss_and_pays_nothing_when_it_is_probed(private):
    [(first, _)] = private.serve(private.assignment(train=False, probe=True)).sent
    assert (first.update.first_loss, first.update.probed_examples) == (0, 0)
    assert not private.state.budget.exists()


def test_a_private_site_sends_no_sums_even_if_it_is_asked(tmp_path, private):
    sums = Sums.of({"a": [2]}).manifest.to_proto()
    plain = Bench(tmp_path / "plain")
    sizes = [len(x.serve(x.assignment(sums=sums)).sent[0][1]) for x in (plain, private)]
    assert sizes == [4 + 16, 4]


def test_under_masks_only_keys_leave_and_a_restart_loses_them(tmp_path):
    bench = Bench(tmp_path, privacy=MASKED)
    (first, tensors), (again, _) = bench.serve(bench.assignment(), bench.assignment()).sent
    assert first.update.keys.mask and first == again and not tensors
    peers = pb.Peers(threshold=2, peers=[pb.Peer(examples=2, keys=first.update.keys)])
    question = pb.SecureSumRequest(round_id=first.update.round_id, phase=pb.SHARE, peers=peers)
    bench.serve(pb.Directive(secure_sum_request=question))
    assert bench.sent[-1][0].secure_sum_answer.restarted


def test_under_masks_a_move_beyond_the_range_is_a_defect(tmp_path):
    bench = Bench(tmp_path, privacy=MASKED | {"range": 1.0})
    [(first, tensors)] = bench.serve(bench.assignment()).sent
    assert "moved by over 1" in first.update.defect
    assert not (tensors or first.update.HasField("keys"))


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_global_is_flushed_unless_the_coordinator_keeps_it(tmp_path, monkeypatch, is_kept):
    bench, flushed = Bench(tmp_path), []
    monkeypatch.setattr("fedstride.common.storage.files.sync", lambda *paths: flushed.extend(paths))
    bench.serve(message := bench.assignment(start_is_kept=is_kept)).store.durable.result()
    assert (bench.state.globals / message.assignment.start.digest in flushed) != is_kept
