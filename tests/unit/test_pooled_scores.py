"""Pooled scores against scikit-learn on the pooled rows, and against numbers worked by hand."""

import itertools
import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from fedstride.common.scoring.measures import finer_grid, measure
from fedstride.common.scoring.tally import Tally
from fedstride.common.training.tallying import Tallier

RANKING = ["auroc", "average_precision"]


def tally_of(names, outputs, targets, grid=b"", batch=4096, own={}):  # noqa: B006
    tallier = Tallier(names, grid, own)
    outputs, targets = torch.as_tensor(outputs), torch.as_tensor(targets)
    for pair in zip(outputs.split(batch), targets.split(batch), strict=True):
        tallier.add(*pair)
    tally = tallier.result()
    return Tally.unpack(tally.layout, tally.pack())


def pooled(names, outputs, targets, sites=3):
    """What is measured over the sites, and the number of passes that it took."""
    outputs, targets = torch.as_tensor(outputs), torch.as_tensor(targets)
    shares = list(zip(outputs.chunk(sites), targets.chunk(sites), strict=True))
    grid = b""
    for passes in itertools.count(1):
        tallies = [tally_of(names, *share, grid) for share in shares]
        total = Tally(tallies[0].layout, sum(tally.words for tally in tallies))
        finer = finer_grid([total], names, grid)
        if finer is None or passes == 4:
            return measure(total, names, grid), passes
        assert len(finer) < 1e6
        grid = finer
    raise AssertionError


def values(names, outputs, targets):
    return pooled(names, outputs, targets)[0].values


def binary(rows, positives, seed=0, shift=1.5):
    random = np.random.default_rng(seed)
    targets = random.permutation(rows) < positives
    return (random.normal(size=rows) + shift * targets).astype(np.float32), targets


def classes(rows, count, seed=0, shift=2.0):
    random = np.random.default_rng(seed)
    targets = random.integers(count, size=rows)
    logits = random.normal(size=(rows, count)) + shift * np.eye(count)[targets]
    return logits.astype(np.float32), targets


def bfloat16(logits):
    return torch.tensor(logits).bfloat16().float().numpy()


@pytest.mark.parametrize(
    ("rows", "positives", "change"),
    [
        (100_000, 20, lambda x: x),
        (5000, 500, lambda x: np.sign(x - 1) * 1000 + x),
        (5000, 500, lambda x: x / 1000 - 5),
        (5000, 500, lambda x: x * 1e-20),
        (5000, 500, lambda x: x * 1e20),
        (5000, 500, lambda x: bfloat16(x / 10 - 5)),
        (5000, 500, np.round),
        (5000, 500, lambda x: x * 0 - 0.3),
        (30, 10, lambda x: x / 100),
    ],
    ids=["rare", "saturated", "narrow", "tiny", "huge", "bfloat16", "whole", "constant", "few"],
)
def test_ranking_scores_are_within_a_thousandth(rows, positives, change):
    logits, targets = binary(rows, positives)
    logits = change(logits)
    expected = [sk.roc_auc_score(targets, logits), sk.average_precision_score(targets, logits)]
    assert list(values(RANKING, logits, targets).values()) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(("count", "scale"), [(3, 1), (5, 1000), (10, 0.001), (100, 1)])
def test_many_classes_rank_one_against_the_rest(count, scale):
    logits, targets = classes(2000, count)
    logits *= scale
    exact = torch.tensor(logits).double()
    odds = [exact[:, c] - exact[:, np.arange(count) != c].logsumexp(1) for c in range(count)]
    truth, odds = np.eye(count)[targets], torch.stack(odds, 1).numpy()
    expected = [sk.roc_auc_score(truth, odds), sk.average_precision_score(truth, odds)]
    assert list(values(RANKING, logits, targets).values()) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("count", [2, 6, 120])
def test_class_scores_are_those_of_scikit_learn(count):
    logits, targets = classes(900, count)
    if count > 2:
        targets[targets < 2] = 2  # class 0 is absent, and class 1 is only predicted
        logits[:, 0] = -math.inf
        logits[:, 3] = -9  # never predicted
    predicted = logits.argmax(1)
    how = {"average": "binary" if count == 2 else "macro", "zero_division": 0}
    probability = torch.tensor(logits).double().softmax(1).numpy()
    expected = {
        "accuracy": sk.accuracy_score(targets, predicted),
        "balanced_accuracy": sk.recall_score(
            targets, predicted, labels=np.unique(targets), average="macro"
        ),
        "f1": sk.f1_score(targets, predicted, **how),
        "dice": sk.f1_score(targets, predicted, **how),
        "precision": sk.precision_score(targets, predicted, **how),
        "sensitivity": sk.recall_score(targets, predicted, **how),
        "iou": sk.jaccard_score(targets, predicted, **how),
        "brier": sk.brier_score_loss(targets, probability, labels=range(count)),
    }
    measured, _ = pooled([*expected, "confusion"], logits, targets)
    assert measured.values == pytest.approx(expected, abs=1e-6)
    confusion = sk.confusion_matrix(targets, predicted, labels=range(count)).tolist()
    assert measured.details.confusion == (confusion if count <= 100 else [])


@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (1e6, 1), (1e12, 1), (0, 1e-9)])
@pytest.mark.parametrize("shape", [(600,), (600, 3)])
def test_regression_scores_hold_at_any_offset_and_unit(centre, unit, shape):
    random = np.random.default_rng(0)
    targets = centre + unit * random.normal(size=shape)
    outputs = targets + unit * random.normal(size=shape) / 2
    expected = {
        "rmse": sk.root_mean_squared_error(targets, outputs),
        "mse": sk.mean_squared_error(targets, outputs),
        "mae": sk.mean_absolute_error(targets, outputs),
        "r2": sk.r2_score(targets - centre, outputs - centre),
    }
    assert values(list(expected), outputs, targets) == pytest.approx(expected, rel=1e-9, abs=0)
