"""The run's state machine with no I/O: what it scores, when it stops, and what it publishes."""

import math

import pytest

from fedstride.common.metrics import direction
from fedstride.proto import federation_pb2 as pb
from tests.support.memory import AVERAGE, World

SAMPLED = {"per_round": 1}


def curve(*losses):
    """The same loss at every site, by round. The last one lasts."""
    return lambda site, model: {"loss": losses[min(model, len(losses) - 1)]}


def easy_and_hard(site, model):
    """Every round is better everywhere, but site 0 is always far ahead of the others."""
    return {"accuracy": (0.8 if site == 0 else 0.2) + model / 100}


def test_the_end_scores_the_published_model_at_every_site():
    world = World(test=easy_and_hard, workers=SAMPLED, averages=True, rounds=2).play()
    assert world.scored == [(site, AVERAGE + 2) for site in range(3)]
    assert (world.published, world.scores.round) == (AVERAGE + 2, 2)
    assert world.scores.sites == world.lines[-1].test_sites == ["s0", "s1", "s2"]
    assert world.scores.test == {"accuracy": pytest.approx(0.4 + 10.02)}
    assert [line.test_of_global for line in world.lines] == [True, False]
    assert len(world.lines[0].test_sites) == 1


def test_the_last_scores_wait_for_the_quorum_and_say_whom_they_cover():
    for quorum in (3, 2):
        workers = {"quorum": quorum, "deadline": 1.0, "lease": 2.0}
        world = World(test=easy_and_hard, rounds=1, workers=workers)
        world.silent_from = {"s2": 2}
        world.play(100)
        if quorum == 3:
            assert world.published is None and "2 of the 3 scores it needs" in world.waiting
        else:
            assert (world.scores.sites, world.scores.test) == (["s0", "s1"], {"accuracy": 0.51})


def test_a_finished_run_asks_nothing_again():
    world = World(test=easy_and_hard, rounds=2).play()
    world.scored.clear()
    assert world.restart().play().published == 2
    assert not world.scored and len(world.lines) == 2


def test_a_target_that_a_sample_meets_is_confirmed_at_all_sites():
    stop = {"metric": "accuracy", "target": 0.595}
    world = World(test=easy_and_hard, workers=SAMPLED, stop=stop, rounds=90).play()
    assert world.scores.test["accuracy"] == pytest.approx(0.4 + world.published / 100)
    assert world.published >= 20 and world.scored[0][1] < 20
    assert [line.round for line in world.lines] == list(range(1, world.published + 1))


def test_a_target_is_met_by_the_average_that_is_published():
    def lagging(site, model):
        return {"accuracy": (model if model < AVERAGE else model - AVERAGE - 2) / 10}

    stop = {"metric": "accuracy", "target": 0.5}
    world = World(test=lagging, averages=True, stop=stop).play()
    assert (world.published, world.scores.test) == (AVERAGE + 7, {"accuracy": 0.5})


def test_the_best_compares_scores_of_the_same_sites():
    assert World(test=easy_and_hard, workers=SAMPLED, rounds=30).play().state.model.best.round == 30


def test_a_samples_luck_does_not_displace_a_best_that_every_site_has_scored():
    def scores(site, model):  # site 0 likes every later model better, and the others less
        return {"accuracy": 0.5 + (model / 1000 if site == 0 else -model / 500)}

    world = World(test=scores, rounds=1).play()
    stop = {"metric": "accuracy", "patience": 3}
    world.restart(rounds=500, stop=stop, workers={"count": 3, **SAMPLED})
    assert world.play().published == 1 and any(x.test_sites == ["s0"] for x in world.lines[1:])


def test_a_training_loss_meets_its_target_only_over_all_sites():
    def loss(site, model):
        return 0.1 if site == 0 else 3 / (1 + model)

    world = World(probe=loss, workers=SAMPLED, stop={"target": 0.2}, rounds=90).play()
    assert 11 <= world.published < 90  # 3 / 12 at two sites of three


def test_a_sample_of_one_does_not_set_the_bar_for_all_sites():
    first = World(test=easy_and_hard, workers=SAMPLED, rounds=1).play().lines[0].workers

    def scores(site, model):
        return {"loss": (1 if [f"s{site}"] == first else 50) - model / 100}

    world = World(test=scores, workers=SAMPLED).play()
    assert (world.published, world.failure) == (10, "")


def test_a_site_with_nothing_to_score_is_no_divergence_and_is_not_listed():
    def scores(site, model):
        return {"loss": math.nan if site == 1 else 1.0, "count": 1.0}

    world = World(test=scores, workers=SAMPLED).play()
    assert (world.published, world.scores.sites_by_score) == (10, {"loss": ["s0", "s2"]})


def test_patience_is_not_spent_on_samples_that_cannot_be_compared():
    stop = {"metric": "accuracy", "patience": 2}
    world = World(40, test=easy_and_hard, workers=SAMPLED, stop=stop, rounds=19).play()
    assert (world.published, world.run.early_end) == (19, "")


@pytest.mark.parametrize("source", ["test", "holdout"])
def test_patience_publishes_the_best_by_the_jobs_metric_however_old(source):
    def scores(*site_and_model):
        model = site_and_model[-1]
        return {
            "dice": 0.9 - abs(model - 2) / 100,
            "accuracy": model / 100,
            "loss": 1 / (1 + model),
        }

    world = World(stop={"metric": "dice", "patience": 9}, rounds=50, **{source: scores}).play()
    assert (world.published, len(world.lines), world.failure) == (2, 11, "")
    assert getattr(world.scores, source)["dice"] == pytest.approx(0.9)
    assert world.restart().play().published == 2
    assert world.restart(stop={"metric": "accuracy"}, rounds=11).play().published == 11


def test_the_best_of_an_averaged_run_is_the_model_that_was_scored():
    def scores(site, model):
        return {"loss": 3.0 if model >= AVERAGE else 2 + abs(model - 2) / 10}

    world = World(test=scores, averages=True, stop={"patience": 2}).play()
    assert (world.published, world.scores.test) == (2, {"loss": 2})


def test_a_round_with_no_test_scores_is_not_the_best():
    world = World(test=lambda site, model: {"loss": 0.5} if model < 2 else {}, rounds=3)
    world.probe = lambda site, model: 0.1
    assert world.play().state.model.best.round == 1


def test_a_stop_with_no_score_is_an_error():
    world = World(probe=lambda site, model: 0.0, stop={"patience": 1}).play()
    assert "[stop] has no score to go by" in world.failure and len(world.lines) == 1


@pytest.mark.parametrize(
    ("losses", "good"),
    [
        ((2.3, 1, 0.3, 0.2, 2.3), 3),  # back at chance in the last round
        ((2.3, 1, 0.3, 0.2, 400), 3),
        ((2.3, 1, 0.3, 0.2, math.nan), 3),
        ((2.3, 0.2, 1.9, 2.0, 2.1), 1),
        ((2.3, 4, 5, 4, 5), 0),  # never as good as the untrained model
        ((2.3, 1, 0.3, 0.2, 0.9), None),  # most of the gain is kept
        ((2.3, 2.2, 2.4, 2.3, 2.9), None),
        ((0.0, 0.0, 0.0, 0.0, 1e-9), None),
        ((-1, -2, -3, -4, -3.5), None),
    ],
)
@pytest.mark.parametrize("source", ["test", "holdout", "probe"])
def test_a_ruined_model_is_never_a_success(source, losses, good):
    scores = {
        "test": curve(*losses),
        "holdout": lambda model: curve(*losses)(0, model),
        "probe": lambda site, model: losses[model],
    }
    world = World(rounds=4, **{source: scores[source]}).play()
    for _ in range(2):
        assert world.published == (4 if good is None else good)
        assert (f"last good model, from round {good}" in world.failure) == (good is not None)
        world.restart().play()


def test_the_untrained_model_is_kept_while_nothing_better_is():
    world = World(test=curve(1, 30), rounds=20).play()
    assert world.published == 0 and "the test loss started at 1 and is 30" in world.failure


@pytest.mark.parametrize(("accuracy", "is_ruined"), [(0.85, False), (0.75, True), (0.3, True)])
def test_a_loss_that_grows_while_accuracy_holds_is_no_ruin(accuracy, is_ruined):
    points = [(2.3, 0.1), (0.4, 0.9), (3.0, accuracy)]

    def scores(model):
        return dict(zip(("loss", "accuracy"), points[model], strict=True))

    assert bool(World(holdout=scores, rounds=2).play().failure) == is_ruined


def test_a_noisy_sample_is_checked_before_it_condemns():
    world = World(rounds=3, probe=lambda site, model: 1.0)
    report = world.report

    def lucky(site, assignment):
        update = report(site, assignment)
        update.first_loss *= 0.1 if assignment.round_id.round == 2 else 1
        return update

    world.report = lucky
    assert (world.play().failure, world.published) == ("", 3)
    assert (0, 1) in world.scored


@pytest.mark.parametrize("others", [2.0, 4000.0])
def test_one_site_can_neither_raise_the_alarm_nor_silence_it(others):
    def scores(site, model):
        return {"loss": [[2.0, 3.0, 1e308], [2.0, others, math.inf]][min(model, 1)][site]}

    failure = World(test=scores).play().failure
    assert ("the test loss started at 3 and is 4e+03" in failure) if others > 2 else not failure


@pytest.mark.parametrize("lease", [2.0, 600.0])
def test_the_coordinators_own_pause_costs_no_worker_its_lease_or_deadline(lease):
    world = World(workers={"lease": lease, "deadline": 4.0})
    world.silent_from = {"s2": 1}
    world.play(1)
    world.time += 60
    assert world.run.advance(world.time).reason == "round 1 is waiting for updates from s2"
    for _ in range(6):  # the workers are still reconnecting
        world.time += 0.25
        assert world.run.advance(world.time).reason == "round 1 is waiting for updates from s2"
    assert world.play(2).state.round == 1 and world.lines[0].seconds > 60


@pytest.mark.parametrize(("privacy", "published"), [({}, 1), ({"per_example": {"epsilon": 3}}, 2)])
def test_a_leap_condemns_a_model_that_nobody_can_score_unless_it_is_private(privacy, published):
    world = World(rounds=2, probe=lambda site, model: 0.0, privacy=privacy)
    report, accept = world.report, world.scheduler.accept

    def as_a_script(site, assignment):
        assignment.probe = False
        return report(site, assignment)

    def with_its_move(name, update):
        accept(name, update, {"trainable": 1000.0**update.round_id.round, "buffer": 0})

    world.report, world.scheduler.accept = as_a_script, with_its_move
    assert world.play().published == published


def test_a_raised_count_waits_for_the_new_site():
    world = World(rounds=1).play().restart(rounds=2, workers={"count": 4}).play(5)
    assert world.waiting == "3 of 4 workers have joined; waiting for 1 not yet invited"
    world.names.append("s3")
    assert [len(line.workers) for line in world.play().lines] == [3, 4]


def test_a_score_of_one_model_is_never_taken_for_anothers():
    world = World(test=easy_and_hard, rounds=1)
    world.silent_from = {"s0": 2}
    assert world.play(5).waiting == "the scoring after round 1 is waiting for scores from s0"
    round_id = world.scheduler.directive("s0").assignment.round_id
    round_id.scored = "0" * 32
    assert world.scheduler.offer("s0", pb.Update(round_id=round_id)).outcome == pb.Verdict.UNWANTED


@pytest.mark.parametrize(
    ("sign", "names"),
    [
        (-1, "loss rmse_val valLoss dice_loss top1_error test/MAE perplexity"),
        (1, "terrain_iou Accuracy top5_acc mIoU macro-F1 r2"),
        (None, "height terrain glossiness neg_loss mse_over_accuracy"),
    ],
)
def test_a_direction_comes_from_whole_words(sign, names):
    assert {direction(name) for name in names.split()} == {sign}
