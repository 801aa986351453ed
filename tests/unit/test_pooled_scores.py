"""Pooled scores against scikit-learn on the pooled rows, and against numbers worked by hand."""

import itertools
import math
import zlib

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk

from fedstride.common.errors import SharedError
from fedstride.common.metrics import direction
from fedstride.common.scoring import wide
from fedstride.common.scoring.grid import Grid
from fedstride.common.scoring.measures import finer_grid, measure
from fedstride.common.scoring.names import (
    ALIASES,
    DECISION,
    SCORES,
    cannot_be_averaged,
    canonical,
    check_scores,
)
from fedstride.common.scoring.tally import Tally, describe, word_count
from fedstride.common.training.tallying import Tallier, own_scores

RANKING = ["auroc", "average_precision"]
CLASS_SCORES = [*RANKING, *DECISION, "brier", "calibration"]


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
    tables = sk.multilabel_confusion_matrix(targets, predicted)[1 if count == 2 else 0 :]
    expected["specificity"] = np.mean(tables[:, 0, 0] / tables[:, 0].sum(1))
    stated = probability[:, 1] if count == 2 else probability.max(1)
    gaps = stated - (targets if count == 2 else targets == predicted)
    expected["ece"] = np.abs(np.bincount((stated * 10).astype(int), gaps)).sum() / len(gaps)
    measured, _ = pooled([*expected, "confusion"], logits, targets.astype(np.uint16))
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


def test_ordinary_logits_need_one_pass():
    logits, targets = binary(200_000, 60_000)
    assert pooled(RANKING, logits - 5, targets)[1] == 1


def test_a_grid_is_refined_for_a_site_that_needs_it():
    logits, targets = binary(50_000, 15_000)
    small = tally_of(RANKING, [1.0001, 1.0002], [0, 1])
    total = Tally(small.layout, small.words + tally_of(RANKING, logits, targets).words)
    assert finer_grid([total], RANKING, b"") is None
    grid = finer_grid([total, small], RANKING, b"")
    assert measure(small, RANKING, b"").values["auroc"] == 0.5
    assert measure(tally_of(RANKING, [1.0001, 1.0002], [0, 1], grid), RANKING, grid).values == {
        "auroc": 1,
        "average_precision": 1,
    }
    assert measure(small, RANKING, grid).problem == "the tally was made on another grid"


def test_every_value_falls_between_the_edges_of_its_bin():
    grid = Grid(1, np.array([2**31 + 5]))
    ranks = np.concatenate([grid.edges[1:], grid.edges[1:] - 1]) - 2**31
    floats = np.sign(ranks).astype(np.float32) * np.abs(ranks).astype(np.int32).view(np.float32)
    expected = [*range(1, grid.bins), *range(grid.bins - 1)]
    assert grid.bins_of(floats[None])[0].tolist() == expected


def test_four_rows_by_hand():
    probability = torch.tensor([0.15, 0.65, 0.35, 0.85])
    measured, _ = pooled(CLASS_SCORES, probability.logit(), [0, 0, 1, 1], sites=2)
    details = measured.details
    assert measured.values["auroc"] == 3 / 4
    assert measured.values["average_precision"] == pytest.approx((1 + 2 / 3) / 2)
    assert measured.values["brier"] == pytest.approx((0.15**2 + 0.65**2) / 2)
    assert measured.values["calibration"] == pytest.approx((0.15 + 0.65) / 2)
    assert details.roc == [(0, 0), (0, 0.5), (0.5, 0.5), (0.5, 1), (1, 1)]
    assert details.precision_recall == [(0, 1), (0.5, 1), (1, 0.6667)]
    assert details.calibration == [(0.15, 0, 1), (0.35, 1, 1), (0.65, 0, 1), (0.85, 1, 1)]
    # DeLong: each class has the placements 1/2 and 1, and one more row adds 3/16.
    # So the variance is 2 * (1/8 + 3/16) / 4, which is as wide as (3/16) / (5/32) = 1.2 trials.
    assert details.intervals["auroc"] == pytest.approx((0.1362, 0.9828), abs=1e-3)


def test_a_perfect_score_has_an_interval_and_a_no_skill_rate():
    targets = np.arange(100) < 20
    details = pooled(CLASS_SCORES, targets * 4.0 - 2, targets)[0].details
    assert details.intervals["accuracy"] == pytest.approx((100 / 103.8415, 1))  # n / (n + z²)
    assert details.intervals["recall"] == pytest.approx((20 / 23.8415, 1), abs=1e-5)
    expected = {"accuracy": 0.8, "average_precision": 0.2, "f1": 0.4 / 1.2, "brier": 0.2 * 0.8}
    assert {name: details.no_skill[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", ["f1", "average_precision", "r2"])
def test_intervals_are_as_wide_as_the_spread_between_samples(name):
    def sample(seed):
        logits, targets = classes(400, 4 if name == "f1" else 2, seed, shift=1)
        if name == "r2":
            logits, targets = logits[:, 0], logits.sum(1)
        return measure(tally_of([name], logits, targets), [name], b"")

    samples = [sample(seed) for seed in range(150)]
    width = np.mean([np.diff(sample.details.intervals[name]) for sample in samples])
    spread = np.std([sample.values[name] for sample in samples])
    assert width == pytest.approx(2 * 1.96 * spread, rel=0.15)


def test_mean_curves_enclose_the_mean_scores():
    measured, _ = pooled(RANKING, *classes(3000, 5, shift=1))
    for name, curve in zip(
        RANKING, (measured.details.roc, measured.details.precision_recall), strict=True
    ):
        x, y = np.transpose(curve)
        assert len(curve) <= 100
        assert np.trapezoid(y, x) == pytest.approx(measured.values[name], abs=0.005)


def test_many_labels_skip_their_missing_targets():
    logits, _ = classes(500, 3)
    targets = (logits + classes(500, 3, seed=1)[0] > 1).astype(float)
    targets[:100, 0], targets[50:200, 1] = math.nan, -100
    logits[:100, 0] = math.nan
    columns = [(t[t >= 0], x[t >= 0]) for t, x in zip(targets.T, logits.T, strict=True)]
    by_class = pooled(["auc", "f1"], logits, targets)[0].details.by_class
    assert by_class["f1"] == pytest.approx([sk.f1_score(t, x > 0) for t, x in columns])
    assert by_class["auc"] == pytest.approx([sk.roc_auc_score(*c) for c in columns], abs=0.002)


@pytest.mark.parametrize("channel", [(), (1,)])
def test_volumes_cost_only_counts_and_have_no_interval(channel):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 3, 40, 40, 30, generator=generator).half()
    targets = (logits + torch.randn(logits.shape, generator=generator)).argmax(1)
    targets[:, :5] = -100
    tally = tally_of(["dice"], logits, targets.reshape(2, *channel, 40, 40, 30))
    known = targets >= 0
    measured = measure(tally, ["dice"], b"")
    expected = sk.f1_score(targets[known], logits.argmax(1)[known], average="macro")
    assert measured.values["dice"] == pytest.approx(expected)
    assert (measured.details.examples, measured.details.intervals) == (2, {})
    assert len(tally.words) < 30


def test_a_reused_output_buffer_is_copied():
    tallier, buffer = Tallier(["accuracy"], b""), torch.empty(1)
    for logit in (1, -1, -1, -1):
        tallier.add(buffer.fill_(logit), torch.tensor([1]))
    assert measure(tallier.result(), ["accuracy"], b"").values == {"accuracy": 0.25}
    assert Tallier(["accuracy"], b"").result() is None


@pytest.mark.parametrize("count", [1, 2, 3])
def test_infinite_logits_are_certain(count):
    targets = torch.arange(12) % max(count, 2)
    right = torch.nn.functional.one_hot(targets)[:, -count:].bool()
    logits = torch.where(right, math.inf, -math.inf)
    expected = {"auroc": 1, "f1": 1, "brier": 0, "ece": 0}
    assert values(list(expected), logits, targets) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(("count", "kept"), [(1, ["auroc"]), (2, ["auroc", "f1"]), (3, ["f1"])])
def test_probabilities_give_no_wrong_figure(count, kept):
    logits, targets = map(torch.tensor, binary(60, 20) if count == 1 else classes(60, count))
    names = ["auroc", "f1", "brier"]
    measured, _ = pooled(names, logits.sigmoid() if count == 1 else logits.softmax(1), targets)
    given = {name: value for name, value in measured.values.items() if not math.isnan(value)}
    assert given == pytest.approx(values(kept, logits, targets), abs=0.001)
    assert "return logits" in measured.problem


@pytest.mark.parametrize(
    ("name", "outputs", "targets", "problem"),
    [
        ("f1", [math.nan, 2.0], [0, 1], "some outputs are NaN"),
        ("mae", [math.inf, 2.0], [0, 1], "infinite or too large"),
        ("mae", [1e30, 2.0], [0, 1], "infinite or too large"),
        ("auroc", [1.0, 2.0], [1, 1], "there is no auroc because the targets lack a class"),
        ("f1", [1.0, 2.0], [-100, -100], "no example has a target"),
        ("r2", [1.0, 2.0, 3.0], np.full(3, 1e-30), "the targets do not vary"),
    ],
)
def test_an_undefined_score_says_why(name, outputs, targets, problem):
    measured, _ = pooled([name], outputs, targets)
    assert math.isnan(measured.values[name])
    assert problem in measured.problem


@pytest.mark.parametrize(
    ("name", "outputs", "targets", "cause"),
    [
        ("f1", torch.zeros(4, 3), torch.zeros(4, 2), r"\[4, 3\] do not fit .* \[4, 2\]"),
        ("f1", torch.zeros(4, 3), torch.full([4], 3), "from 0 to 2"),
        ("f1", torch.zeros(4), torch.full([4], -1), "from 0 to 1"),
        ("f1", torch.zeros(4, 3), torch.full([4, 3], 0.5), "whole targets"),
        ("f1", torch.zeros(4).long(), torch.zeros(4), "need logits"),
        ("f1", torch.zeros(1, 100_000), torch.zeros(1), "cannot be pooled"),
        ("auc", torch.zeros(1, 5000), torch.zeros(1), "at most 4096 classes"),
        ("mae", torch.zeros(4, 3), torch.zeros(4), "equal shapes"),
    ],
)
def test_wrong_outputs_and_targets_are_refused(name, outputs, targets, cause):
    with pytest.raises(SharedError, match=cause):
        tally_of([name], outputs, targets)


@pytest.mark.parametrize("edges", [[0], [5, 5], [6, 5], [-1], [2**32], range(1, 2**17)])
def test_a_site_refuses_a_malformed_grid(edges):
    with pytest.raises(SharedError, match="grid"):
        tally_of(["auroc"], [1.0], [1], np.array(edges, "<i8").tobytes())


def test_malformed_tallies_are_refused():
    tally = tally_of(["f1"], *classes(20, 10))
    assert describe(tally.layout) == "10 classes"
    for data in (b"", b"junk", tally.pack()[:-1], tally.pack() + b"x", zlib.compress(bytes(10**6))):
        with pytest.raises(ValueError, match="words"):
            Tally.unpack(tally.layout, data)
    for columns in (b"0", b"2", b"10 ", b"4000000000", b"[" * 5000, b"\xff"):
        with pytest.raises(ValueError, match="tally"):
            word_count(tally.layout.replace(b"10", columns))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["binary", "classes", "labels", "regression"])
def test_no_words_make_measuring_raise(kind):
    names = ["rmse", "mae", "r2"] if kind == "regression" else CLASS_SCORES
    logits, targets = classes(20, 2 if kind == "binary" else 3)
    honest = tally_of(names, logits, targets if kind in ("binary", "classes") else logits > 0)
    random = np.random.default_rng(0)
    for low, high, share in [(-(2**63), 2**63, 1), (0, 2**63, 1), (0, 2**63, 0.02), (0, 2, 0.1)]:
        words = random.integers(low, high, len(honest.words))
        tally = Tally(honest.layout, words * (random.random(len(words)) < share))
        tally.parts()["not_finite"][...] = 0
        assert "null" not in measure(tally, names, b"").details.model_dump_json(
            exclude={"by_class"}
        )
        if finer := finer_grid([tally], names, b""):
            Grid.read(finer, 1 if kind == "binary" else 3)


def test_wide_numbers_add_exactly():
    assert wide.decode(wide.encode([1e60, 2.0**-200, -1e60]).sum(0)) == [2.0**-200]
    assert wide.decode(wide.encode([-0.75, 0.25]).sum(0)) == [-0.5]


def test_own_torchmetrics_objects_pool():
    logits, targets = classes(300, 3)
    how = {"task": "multiclass", "num_classes": 3}
    own = {
        "mcc": torchmetrics.MatthewsCorrCoef(**how),
        "hinge": torchmetrics.HingeLoss(**how),
        "all": torchmetrics.MetricCollection(
            {"f1": torchmetrics.F1Score(**how, average=None), "ppv": torchmetrics.Precision(**how)}
        ),
    }
    first = tally_of([], logits[:100], targets[:100], batch=40, own=own)
    second = tally_of([], logits[100:], targets[100:], own=own)
    scores = own_scores(Tally(first.layout, first.words + second.words), own)
    predicted = logits.argmax(1)
    f1 = sk.f1_score(targets, predicted, average=None)
    hinge = torchmetrics.HingeLoss(**how)(torch.tensor(logits), torch.tensor(targets))
    assert scores == pytest.approx(
        {"mcc": sk.matthews_corrcoef(targets, predicted), "hinge": float(hinge)}
        | {"all_ppv": sk.accuracy_score(targets, predicted)}
        | {f"all_f1_{index}": value for index, value in enumerate(f1)},
        rel=1e-5,
    )
    assert tally_of([], logits[:100], targets[:100], batch=40, own=own) == first
    with pytest.raises(SharedError, match="thresholds="):
        Tallier([], b"", {"auc": torchmetrics.AUROC(**how)})


def test_score_names_are_normalised_and_checked():
    assert check_scores(["ROC-AUC", "roc auc", "F1"]) == ["roc_auc", "f1"]
    assert check_scores(["R²"]) == ["r2"]
    for names in (["aurok"], ["auc", "mae"]):
        with pytest.raises(ValueError, match=r"^scores accepts "):
            check_scores(names)


def test_every_score_has_a_direction():
    lower = {"brier", "calibration", "rmse", "mae", "mse"}
    for name in (*SCORES, *ALIASES):
        expected = -1 if canonical(name) in lower else 1
        assert direction(name) == (None if "confusion" in name else expected), name


def test_names_that_cannot_be_a_mean_of_batches_get_a_remedy():
    refused = {"val_auc": '["auroc"]', "macroF1": '["f1"]', "R²": '["r2"]', "rmse": '["rmse"]'}
    refused |= {"val_pr_auc": "average_precision", "balanced accuracy": "balanced_accuracy"}
    refused |= {"ece": "calibration", "mcc": "torchmetrics", "c_index": "torchmetrics"}
    for name, remedy in refused.items():
        assert remedy in cannot_be_averaged(name)
    accepted = ["dice", "mIoU", "f1_loss", "recall_at_5", "precision@10", "f1_per_example"]
    for name in [*accepted, "auc_site_mean", "accuracy", "mae", "sauce"]:
        assert cannot_be_averaged(name) is None
