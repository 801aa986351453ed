"""Exact models, beside statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import save_file
from statsmodels.discrete.discrete_model import Logit
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight
from statsmodels.genmod.families import Poisson
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import OLS

from fedstride.common.errors import FedstrideError
from fedstride.table import Table
from fedstride.table.exact import design
from fedstride.table.predict import predict
from tests.support.exact import MODELS, PREDICTORS, fit, make_job, patients


def pooled(table, model, **more):
    rows = table.dropna()
    stages = {f"stage[{name}]": rows.stage == name for name in ("II", "III")}
    x = rows[["age", "income"]].assign(**stages, **more).astype(float)
    y = rows[MODELS[model]["label"]]
    if model == "cox":
        return list(x), PHReg(rows.days, x, y, strata=rows.site).fit()
    x.insert(0, "Intercept", 1.0)
    if model == "linear":
        return list(x), OLS(y, x).fit()
    if model == "logistic":
        return list(x), Logit(y == "yes", x).fit(disp=0)
    return list(x), GLM(y, x, Poisson()).fit(tol=1e-12)


def coefficients(folder):
    return pd.read_csv(folder / "coefficients.csv", index_col="term")


def predictions(folder, task):
    save_file(task.model().state_dict(), folder / "model.safetensors")
    return pd.concat(predict(folder, path)[1] for path in sorted(folder.glob("site-*.csv")))


@pytest.mark.parametrize("model", MODELS)
def test_a_fit_and_its_predictions_are_those_of_the_pooled_rows(tmp_path, model, monkeypatch):
    monkeypatch.setattr(design, "_BLOCK", 200)  # so that tied times lie across blocks
    results, task = fit(tmp_path, table := patients(), model)
    (terms, expected), found = pooled(table, model), coefficients(tmp_path)
    assert list(found.index) == terms
    assert list(found)[:5] == ["estimate", "std_error", "low", "high", "p"]
    columns = expected.params, expected.bse, expected.conf_int(), expected.pvalues
    np.testing.assert_allclose(found.iloc[:, :5], np.column_stack(columns), 1e-6)
    if model != "linear":
        np.testing.assert_allclose(found.iloc[:, 5:], np.exp(found[["estimate", "low", "high"]]))
    assert results["log_likelihood"] == pytest.approx(expected.llf, abs=1e-8)
    assert results.get("r2") == pytest.approx(getattr(expected, "rsquared", None))
    assert (results["rows_dropped"], results["rounds"] <= 7) == (table.income.isna().sum(), True)
    assert results["reference_levels"] == {"stage": "I"}

    predicted = predictions(tmp_path, task).iloc[:, -1].to_numpy()
    assert (np.isnan(predicted) == table.income.isna()).all()
    if model == "cox":
        means = [table.age.mean(), table.income.mean(), 0, 0]
        wanted = np.exp((expected.model.exog - means) @ expected.params)
    else:
        wanted = expected.predict()
    np.testing.assert_allclose(predicted[table.income.notna()], wanted, 1e-6)


def test_dates_count_in_years_and_unlisted_categories_form_one_level(tmp_path):
    table, random = patients().dropna(), np.random.default_rng(1)
    table["=seen"] = pd.Timestamp("2020") + pd.to_timedelta(
        random.integers(0, 900, len(table)), "D"
    )
    table.loc[table.index[::30], "stage"] = [f"rare {at % 2}" for at in range(14)]
    results, _ = fit(tmp_path, table, "linear", use=[*PREDICTORS, "=seen"])
    years = (table["=seen"] - pd.Timestamp(0)).dt.days / 365.25
    more = {"'=seen[per year]": years, "stage[(other)]": table.stage.str.startswith("rare")}
    terms, expected = pooled(table, "linear", **more)
    np.testing.assert_allclose(coefficients(tmp_path).estimate[terms], expected.params, 1e-6)
    assert "rare" not in str(results)

    table = table[table.stage != "rare 0"]
    results, _ = fit(tmp_path, table, "linear", corrections={"stage": {"categories": ["III"]}})
    assert (results["rows_dropped"], results["reference_levels"]) == (7, {"stage": "III"})


def test_a_step_that_overshoots_is_halved(tmp_path, caplog):
    table = patients()
    table.loc[table.index[::14], "stage"] = "IV"
    table.loc[table.stage == "IV", "visits"] += 5000
    with caplog.at_level("INFO", "fedstride"):
        fit(tmp_path, table, "poisson", floor=3, use="stage")
    means = table.groupby("stage").visits.mean()
    assert coefficients(tmp_path).rate_ratio["stage[IV]"] == pytest.approx(means.IV / means.I)
    assert "halved" in caplog.text


@pytest.mark.parametrize(
    ("model", "change", "options", "message"),
    [
        ("linear", {"x": "age * 12 + 3"}, {}, "column x is collinear with age\\."),
        ("cox", {"x": "site * 2.5"}, {}, "column x does not vary within any site"),
        ("logistic", {"x": "(ill == 'yes') + age / 200"}, {}, "for x grows without bound"),
        ("logistic", {"x": "(ill == 'yes') & (visits > 5)"}, {"rounds": 10}, r"for x\S* grows"),
        ("poisson", {"x": "1 * (visits == 0)"}, {}, "for x grows without bound"),
        ("cox", {"x": "1 * (died == 0)"}, {}, "for x grows without bound"),
        ("logistic", {}, {"rounds": 2}, "not converged by round 2"),
        ("logistic", {}, {"label": "stage"}, "must have two classes"),
        ("poisson", {"visits": "visits - 1"}, {}, "no count"),
        ("linear", {}, {"floor": 61}, "fewer complete rows.*income has the most gaps"),
    ],
)
def test_a_fit_that_cannot_be_made_says_why(tmp_path, model, change, options, message):
    table = patients()
    table = table.assign(**{name: table.eval(x, engine="python") for name, x in change.items()})
    with pytest.raises(FedstrideError, match=message):
        fit(tmp_path, table, model, use=[*PREDICTORS, *change], **options)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"local": {"lr": 0.1}}, "local.lr"),
        ({"options": {"penalty": 2}}, "options.penalty"),
        ({"workers": {"count": 3, "per_round": 2}}, "workers.per_round"),
        ({"scores": ["r2"]}, "scores"),
    ],
)
def test_settings_that_do_nothing_are_refused(tmp_path, keys, name):
    job = make_job("linear", **keys)
    with pytest.raises(FedstrideError, match=f"{name} does nothing"):
        Table(**job.options).job_defaults(job, tmp_path)


def test_the_c_index_and_the_curve_are_those_of_the_rows(tmp_path):
    results, task = fit(tmp_path, table := patients().dropna(), "cox", floor=1, use="stage")
    risk = predictions(tmp_path, task).relative_hazard.to_numpy()
    site, days, died = (table[name].to_numpy() for name in ("site", "days", "died"))
    outlasts = (days > days[:, None]) | ((days == days[:, None]) & (died == 0))
    pairs = outlasts & (died[:, None] == 1) & (site == site[:, None])
    assert results["c_index"] == pytest.approx(
        (np.sign(risk[:, None] - risk)[pairs].mean() + 1) / 2
    )
    curve = results["kaplan_meier"]
    width = curve["times"][0]
    expected = SurvfuncRight(np.ceil(days / width) * width, died)
    found = pd.Series(curve["survival"], curve["times"])[np.array(curve["events"]) > 0]
    np.testing.assert_allclose(found, expected.surv_prob[: len(found)])
    assert len(found) > 30


def test_no_count_of_a_curve_is_under_the_floor(tmp_path):
    table = patients().dropna()
    table.loc[table.index[5:][table.site[5:] == 0], "died"] = 0
    results, _ = fit(tmp_path, table, "cox", floor=12)
    assert list(results["kaplan_meier_by_site"]) == ["site-1", "site-2"]
    assert results["kaplan_meier"]["at_risk"][0] == (table.site > 0).sum()
    for curve in results["kaplan_meier_by_site"].values():
        censored = -np.diff(curve["at_risk"], append=0) - curve["events"]
        assert min(filter(None, [*curve["events"], *censored])) >= 12
