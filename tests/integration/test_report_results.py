"""What the report says of the published model, whichever parts scores.json has."""

import html
import re

import pytest

from fedstride.common.storage import files
from fedstride.coordinator.run.state import RunState
from fedstride.report.comparison import metrics_of
from fedstride.report.curves import figures
from fedstride.report.page import render
from fedstride.report.reading import read_runs
from fedstride.report.results import results
from tests.support.studies import study

NOTHING_ELSE = {"alone": {}, "finetuned": {}, "by_site": {}, "cross_site": {}, "details": {}}


def text(state, metric=None):
    body = render(read_runs([state.path]), metric).partition("<main>")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


@pytest.mark.parametrize(
    ("changes", "metric", "lead"),
    [
        ({"stop": {"metric": "rmse"}}, None, "0.300 pooled test RMSE"),
        ({"stop": {"metric": "accuracy"}}, None, "0.850 pooled test AUROC"),
        ({"stop": {"metric": "rmse"}}, "AUROC", "0.850 pooled test AUROC"),
        ({"scores": {"test": {"auroc": None, "rmse": 0.3}}}, None, "0.300 pooled test RMSE"),
        ({"scores": {"test": {}, "holdout": {"auroc": 0.6}}}, None, "0.600 pooled holdout AUROC"),
    ],
)
def test_which_score_leads(tmp_path, changes, metric, lead):
    assert text(study(tmp_path, **changes), metric).startswith(lead)


def test_curves_stand_beside_no_skill_and_training_alone(tmp_path):
    runs = read_runs([study(tmp_path).path])
    metrics = {metric.key: metric for metric in metrics_of(runs, None)}
    drawn = figures(results(runs[0], metrics, []))
    roc, precision, calibration = ({c.look: c.points for c in each.curves} for each in drawn)
    assert roc == {
        "no-skill": [(0, 100), (100, 0)],
        "alone": [(0, 100), (30, 30), (100, 0)],
        "model": [(0, 100), (12.5, 25), (100, 0)],
    }
    assert precision["no-skill"] == [(0, 80), (100, 80)]  # 20 of 100 are positive
    assert calibration["model"] == [(10, 95), (90, 20)]  # without the empty bin


def test_a_site_gains_when_its_error_falls(tmp_path):
    assert "graz 60 examples 0.300 0.400 -0.100 gained" in text(study(tmp_path), "rmse")


@pytest.mark.parametrize(("low", "is_doubted"), [(0.49, True), (0.51, False)])
def test_an_interval_that_reaches_no_skill_is_pointed_out(tmp_path, low, is_doubted):
    details = {"test": {"intervals": {"auroc": (low, 0.9)}, "no_skill": {"auroc": 0.5}}}
    page = text(study(tmp_path, scores={"details": details}))
    assert ("does not show skill" in page) == is_doubted


def test_a_pooled_rank_that_contradicts_the_sites_is_explained(tmp_path):
    sites = {name: {"test": {"auroc": 0.8}, "alone": {"auroc": 0.7}} for name in "ab"}
    for alone, is_explained in [(0.9, True), (0.8, False)]:
        state = study(tmp_path / str(alone), scores={"by_site": sites, "alone": {"auroc": alone}})
        assert ("Yet 2 of 2 sites gained" in text(state)) == is_explained


def test_under_masks_sites_are_shown_by_their_means(tmp_path):
    sites = {"graz": {"examples": 60, "test": {"accuracy": 0.9}, "alone": {"accuracy": 0.8}}}
    page = text(study(tmp_path, scores={"by_site": sites}, privacy={"secure_aggregation": True}))
    assert "Masks hide each site's AUROC" in page
    assert "graz 60 examples 90.0% 80.0% +10.0 pt gained" in page


def test_a_secret_draw_names_no_site(tmp_path):
    job = {"privacy": {"per_site": {"epsilon": 1}}, "workers": {"count": 3, "per_round": 2}}
    assert not re.search("graz|2 of 3|100 test", text(study(tmp_path, **job)))


def test_evaluation_alone_shows_no_training(tmp_path):
    page = text(study(tmp_path, rounds=0, scores=NOTHING_ELSE))
    assert page.startswith("0.850 pooled test AUROC The given model on the test data at 2 of 3")
    assert not re.search("No round|By round|Training|took part|Federated", page)


def test_scores_of_a_model_that_the_run_has_left_behind_are_not_shown(tmp_path):
    state = study(tmp_path)
    run = files.read_record(state.progress, RunState)
    run.model.published_after = 1
    files.write_record(state.progress, run)
    page = text(state)
    assert "0.830 test AUROC" in page and "the latest round's score" in page
    assert "0.850" not in page
