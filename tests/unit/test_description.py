"""The description of the sites' columns, against pandas on their pooled rows."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch

from fedstride.common.analysis.columns import Column, Keys, SiteColumns
from fedstride.common.analysis.description import describe
from fedstride.common.analysis.questions import from_tally, to_tally
from fedstride.common.analysis.union import answer_union, ask_union
from tests.support.analysis import ask


def described(sites, label=None, persons=None, keys=Keys(), heard=None):  # noqa: B008
    columns = {name: SiteColumns(own, persons, 10, keys) for name, own in sites.items()}
    return ask(describe(keys, label), {name: own.answer for name, own in columns.items()}, heard)


def table(seed, rows):
    dice = np.random.default_rng(seed)
    age = dice.integers(20 + 10 * seed, 60 + 10 * seed, rows).astype(float)
    return {
        "age": np.where(dice.random(rows) < 0.1, np.nan, age),
        "income": dice.lognormal(10 + seed / 2, 1.5, rows),
        "stamp": 1.7e9 + dice.normal(0, 3, rows),
        "dose": np.where(dice.random(rows) < 0.8, 0, dice.random(rows) * 1e-6),
        "town": dice.choice(["Aarau", "Bern", "Chur"], rows).astype(object),
        "ill": (age > 50).astype(int),
    }


def test_statistics_equal_those_of_the_pooled_rows():
    sites = {f"s{seed}": table(seed, rows) for seed, rows in enumerate([3000, 400, 1100])}
    found = described(sites, "ill")
    frames = {name: pd.DataFrame(own) for name, own in sites.items()}
    for statistics, frame, floors in [
        (found.pooled, pd.concat(frames.values()), 3 * 10),
        (found.sites["s1"], frames["s1"], 10),
    ]:
        assert statistics["town"].categories == frame["town"].value_counts().to_dict()
        for name, column in frame.drop(columns="town").items():
            own = statistics[name]
            assert (own.count, own.missing) == (column.count(), column.isna().sum())
            assert own.mean == pytest.approx(column.mean(), rel=1e-12)
            assert own.std == pytest.approx(column.std(), rel=1e-7)
            slack, width = floors / own.count, own.std / 100
            for share, value in own.quantiles.items():
                ranks = np.clip([float(share) - slack, float(share) + slack], 0, 1)
                low, high = column.quantile(ranks)
                assert low - width <= value <= high + width, (name, share)
    ages, bars = pd.concat(frames.values())["age"].dropna(), found.pooled["age"].histogram
    assert bars["counts"] == np.histogram(ages, [0, *bars["edges"], 99])[0].tolist()
    assert found.pooled["age"].explains_label > 0.8 > 0.3 > found.pooled["town"].explains_label


def test_no_rare_value_and_no_extreme_leaves_a_site():
    def site(extreme, rare):
        values = np.r_[np.linspace(0, 1, 200), extreme, 1000 - extreme]
        return {"x": values, "name": np.array(["common"] * 193 + [rare] * 9), "few": [1.0, 2.0]}

    heard = [], []
    found = described({"a": site(100, "Lovelace")}, heard=heard[0])
    described({"a": site(400, "Noether")}, heard=heard[1])
    assert (found.pooled["name"].categories, found.pooled["name"].withheld) == ({"common": 193}, 9)
    assert (found.pooled["few"].count, found.pooled["few"].mean) == (2, None)
    differing = {
        name
        for one, other in zip(*heard, strict=True)
        for name in one
        if not np.allclose(one[name], other[name])
    }
    assert differing == {"squares"}  # a deviation cannot but show that something is far out


def test_the_floor_counts_people():
    persons = np.repeat(np.arange(30), 12)
    columns = {
        "surname": persons.astype(str),
        "sex": np.where(persons < 15, "f", "m"),
        "x": persons,
    }
    found = described({"a": columns}, persons=persons).pooled
    assert (found["surname"].categories, found["sex"].categories) == ({}, {"f": 180, "m": 180})
    assert (found["x"].quantiles["0.01"], found["x"].quantiles["0.99"]) == (9, 20)


def test_sites_that_stand_apart_are_flagged():
    def site(seed):
        dice = np.random.default_rng(seed)
        sex = dice.choice(["f", "m"], 200)
        bmi, ill = dice.random(200), dice.random(200) < 0.2
        own = {"Chol": dice.normal(200, 30, 200), "sex": sex, "code": sex, "bmi": bmi, "ill": ill}
        return own | {"leak": dice.random(200) + ill}

    a, b, c = map(site, range(3))
    c["CHOL"], c["sex"] = c.pop("Chol") / 38.7, c["sex"] == "f"
    b["code"], b["bmi"][:150] = np.where(b["code"] == "f", "w", "h"), np.nan
    found = described({"a": a, "b": b, "c": c}, "ILL", keys=Keys(column=str.lower))
    assert {(flag.site, flag.column, flag.kind) for flag in found.flags} == {
        ("c", "Chol", "units"),
        ("c", "sex", "codes"),
        ("b", "code", "codes"),
        ("b", "bmi", "gaps"),
        (None, "leak", "label"),
    }


@pytest.mark.parametrize(("own", "shared"), [(0, 0), (1, 0), (300, 20), (0, 4000)])
def test_a_union_is_found_from_sums(own, shared):
    sets = {s: [f"{s}ü{i}" for i in range(own)] + [*map(str, range(shared))] for s in "abcde"}
    sites = {s: lambda question, s=s: answer_union(sets[s], question.given) for s in sets}
    expected = {text: 1 if "ü" in text else 5 for texts in sets.values() for text in texts}
    assert ask(ask_union("texts", {}), sites) == expected


def test_real_sums_lose_nothing():
    values = np.array([1e30, -1 / 3, 1e-15, 0.0, -(2.0**24)])
    assert from_tally(to_tally({"x": values}))["x"].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("values", "kind", "mean"),
    [
        ([1.5, None, 2.5], "number", 2),
        (pd.array([True, None, False], "boolean"), "number", 0.5),
        (torch.tensor([1, torch.nan, 3], dtype=torch.bfloat16), "number", 2),
        ([torch.ones(1), torch.tensor([torch.nan, 3])], "number", 2),
        ([date(1970, 1, 2), None, date(1970, 1, 4)], "date", 2),
        (
            pd.Series(pd.to_datetime(["1970-01-02 01:00+01:00", None, "1970-01-02 01:00+01:00"])),
            "date",
            1,
        ),
        (["a", np.nan, "b"], "category", 0.5),
        (pd.array(["a", None, "b"], "string"), "category", 0.5),
    ],
)
def test_a_column_may_come_in_any_usual_form(values, kind, mean):
    column = Column(values, None, 1, Keys())
    assert (column.kind, column.missing, column.known.mean()) == (kind, 1, mean)
