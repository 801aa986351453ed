"""With one site at rate 1/2, FedAvg's loss on the Bowl is 0.625 / 4 ** round."""

import pytest

FEDAVG = {"algorithm": {"name": "fedavg"}, "local": {"lr": 0.5}}


@pytest.mark.parametrize("task", ["TestedBowl", "ScoredBowl"])
@pytest.mark.parametrize("command", ["run", "simulate"])
def test_the_model_is_the_one_that_met_the_target(fed, task, command):
    start = getattr(fed.job(task, 50, 1, stop={"target": 0.01}, **FEDAVG), command)
    assert "stopping after round 3: loss is 0.009766" in start().succeeds().stderr
    assert fed.model()["w"].tolist() == [1, 1 / 8, 0.5 + 1 / 16]
    assert (len(fed.lines()), fed.status().state) == (3, "done")
    start().succeeds()
    assert len(fed.lines()) == 3
    start("--set=stop.target=0.001").succeeds()
    assert len(fed.lines()) == 5


def test_a_plateau(fed):
    # Round 3 is the last to gain over 0.02 on the best before it.
    stop = {"patience": 4, "min_change": 0.02}
    process = fed.job("ScoredBowl", 50, 1, stop=stop, **FEDAVG).simulate().succeeds()
    assert "after round 7: loss has not improved since round 3" in process.stderr


def test_accuracy_must_rise_and_an_unknown_score_is_named(fed):
    fed.job("Net", 50, 2, stop={"metric": "Accuracy", "target": 0})
    fed.simulate().fails("stop.metric is Accuracy", "It reports: loss, train_loss")
    fed.simulate("--set=stop.metric=train_loss", "--set=stop.better=higher").succeeds()
    assert len(fed.lines()) == 1
