"""A table's columns from all sites: who is left out, and which differences stop a job."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedstride import Site
from fedstride.common.analysis.description import describe
from fedstride.common.errors import FedstrideError
from fedstride.common.job.schema import Recipe
from fedstride.table import Table
from fedstride.worker.analysis import Analyst
from tests.support.analysis import ask


def patients(seed, count=150):
    dice = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": dice.integers(20, 90, count),
            "chol": dice.normal(220, 40, count).round(),
            "weight": dice.normal(75, 13, count).round(1),
            "income": dice.lognormal(10, 1, count).round(2),
            "sex": dice.integers(0, 2, count),
            "town": dice.choice(["Aarau", "Bern", "Chur"], count),
            "ill": dice.integers(0, 2, count),
        }
    )


@pytest.fixture
def prepare(tmp_path):
    def prepare(tables, *, masks=False, sent=None, **options):
        """The coordinator's task, once the sites have answered all its questions."""
        options, sites = {"label": "ill"} | options, {}
        for at, table in enumerate(tables):
            table.to_csv(path := tmp_path / f"{at}.csv", index=False)
            site, own = Site("abcd"[at], path, at, len(tables)), Table(**options)
            columns = Analyst(own, Recipe(), site, 10)._columns

            def answer(question, site=site, own=own, columns=columns):
                sums = columns.answer(question) or own.answer(site, question, 10)
                if sent is not None:
                    sent.append(question.model_dump_json())
                return sums

            sites[site.name] = answer
        task = Table(**options)
        description = ask(describe(task.keys, task.label), sites)
        task.description = description.model_dump(exclude_defaults=True)["pooled"]
        asking = task.fit(description)
        task.fitted = ask(masked(asking) if masks else asking, sites).fitted
        return task

    return prepare


def masked(asking):
    question = next(asking)
    while True:
        answers = yield question
        try:
            question = asking.send(answers._replace(by_site=tuple))
        except StopIteration as stop:
            return stop.value


def spelt(table, *names):
    return table.assign(sex=np.array(names)[table.sex])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(chol=t.chol / 38.67), "'chol' seems to have another unit at c: .* 5.5"),
        (lambda t: t.assign(weight=t.weight * 2.2), "'weight' seems to have another unit at c"),
        (lambda t: t.assign(income=t.income / 1000), "'income' seems to have another unit at c"),
        (lambda t: t.assign(weight=t.weight.astype(str) + "%"), "'weight' cannot be read at c"),
        (lambda t: spelt(t, "F", "M"), "'sex' holds a number at some sites, but not at c"),
        (lambda t: t.assign(sex=t.sex + 1), "'sex' seems to have other codes at .*c"),
        (lambda t: t.assign(town=t.town.str[0]), "'town' seems to have other codes at c"),
        (lambda t: t.assign(chol=None), "'chol' is missing in every row at c"),
        (lambda t: t.drop(columns="chol"), "'chol' is absent at c"),
    ],
)
def test_a_site_that_differs_stops_the_job(prepare, change, message):
    with pytest.raises(FedstrideError, match=message):
        prepare([patients(0), patients(1), change(patients(2))])


def test_under_masks_two_units_show_even_if_each_has_half_of_the_sites(prepare):
    tables = [patients(at).eval(f"chol = chol / {38.67 ** (at % 2)}") for at in range(4)]
    with pytest.raises(FedstrideError, match="'chol' seems to have another unit at 2 of the 4"):
        prepare(tables, masks=True)


@pytest.mark.parametrize("column", ["age", "income", "town", "sex"])
def test_sites_that_are_split_by_a_column_agree(prepare, column):
    table = patients(0, 600).sort_values(column)
    assert column in prepare([table[:200], table[200:400], table[400:]]).schema.features


def test_corrections_bring_the_sites_together(prepare):
    odd = spelt(patients(1), "F", "M").assign(chol=0).drop(columns="town")
    corrections = {
        "SEX": {"categories": [["female", "F", 0], ["male", "M", 1]]},
        "chol": {"missing": [0], "optional": True},
        "weight": {"differs": True},
    }
    tables = [patients(0), odd.eval("weight = weight * 10")]
    task = prepare(tables, corrections=corrections, leave_out="town")
    assert list(task.schema.features) == ["age", "chol", "income", "sex", "weight"]
    assert (
        task.description["sex"]["categories"]["male"]
        == patients(0).sex.sum() + patients(1).sex.sum()
    )
    assert task.description["chol"]["mean"] == pytest.approx(patients(0).chol.mean())
    assert list(prepare(tables, use=["Age"]).description) == ["age", "ill"]


def test_a_site_may_lack_what_most_rows_elsewhere_lack(prepare):
    sparse = patients(0).assign(chol=lambda table: table.chol[:60])
    assert prepare([sparse, patients(1).assign(chol=None)]).schema.columns["chol"].optional


def test_a_misspelt_column_is_refused(prepare):
    with pytest.raises(FedstrideError, match=r"'incom', which no site has.*nearest is 'income'"):
        prepare([patients(0)], leave_out=["incom"])


def visits(seed, each):
    """Twenty people, with their rows in a random order."""
    dice = np.random.default_rng(seed)
    person = dice.permutation(np.arange(20).repeat(each))
    return patients(seed, len(person)).assign(
        SUBJID=person,
        family=[f"Quill{chr(97 + at)}" for at in person],
        ref=dice.integers(10**7, 10**8, 20)[person],
        born=(np.datetime64("1950-01-01") + dice.permutation(9000)[:20].astype("m8[D]"))[person],
        height=dice.normal(1.7, 0.1, 20)[person],
    )


@pytest.mark.parametrize("each", [6, 15])
def test_columns_that_identify_people_are_not_asked_about(prepare, each):
    sent = []
    # One family is no sign of people, but the other site's finding holds for all.
    task = prepare([visits(0, each), visits(1, each).assign(family="Quilla")], sent=sent)
    assert task.description.keys() == {*patients(0), "height"}
    assert "Quill" not in "".join(sent)


def test_with_an_id_the_floor_and_the_held_out_rows_go_by_person(prepare, tmp_path):
    table = visits(0, 15)
    table["town"] = np.where(table.SUBJID < 4, "Zermatt", "Bern")
    task = prepare([table], id="subjid", keep="ref")
    assert task.description["town"]["categories"] == {"Bern": 240} and "ref" in task.description
    site, at = Site("a", tmp_path / "0.csv", 0, 1), 2  # after age and chol comes height
    train, test = (
        torch.unique(x(site).tensors[0][:, at]) for x in (task.train_data, task.test_data)
    )
    assert (len(train), len(test)) == (16, 4)


def test_the_additive_part_is_that_of_the_pooled_rows_whatever_the_skew(prepare):
    table = patients(0, 450).sort_values("age")
    table["ill"] = (table.age + table.chol / 4 > 110).astype(int)
    options = {"use": ["age", "chol"], "test_share": 0}
    options["corrections"] = {"age": {"range": [20, 90]}, "chol": {"range": [100, 350]}}
    split = prepare([table[:100], table[100:300], table[300:]], **options).model()
    pooled = prepare([table], **options).model()
    young_and_old = torch.tensor([[-0.8, 0], [0.8, 0]])
    risks = split(young_and_old).softmax(1)[:, 1]
    assert risks[0] < 0.05 and risks[1] > 0.95
    torch.testing.assert_close(split.linear.weight, pooled.linear.weight, atol=1e-4, rtol=0)
