"""The job that `init --from` writes describes the columns, and no row."""

import pandas as pd
import pytest
import tomli
from click.testing import CliRunner

from fedstride.cli import fedstride
from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import read_job
from fedstride.table.options import read_options
from fedstride.table.schema import read_schema

ROWS = range(40)


def patients():
    return pd.DataFrame(
        {
            "PatientID": [f"P{row // 10}" for row in ROWS],  # four people, ten visits each
            "ticket": [7001 + row for row in ROWS],
            "doctor's note": [f"Saw Mrs Quill {row}" for row in ROWS],
            "age": [23 + row for row in ROWS[:-2]] + [40, 107],
            "dose": [1.5 ** (row // 2) for row in ROWS],
            "town": ["Bern"] * 20 + ["BERN "] * 2 + ["Aarau"] * 14 + ["Zermatt"] * 4,
            "smoker": [0, 1] * 20,
            "seen": [f"2023-03-{row % 28 + 1:02}" for row in ROWS],
            "ward": "A",
            "outcome": ["well", "ill"] * 20,
        }
    )


@pytest.fixture
def init(tmp_path):
    def init(table, *arguments, label="outcome", **style):
        table.to_csv(tmp_path / "sample.csv", index=False, **style)
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        command = ["init", folder, "--from", tmp_path / "sample.csv", "--label", label, *arguments]
        CliRunner().invoke(fedstride, list(map(str, command)), catch_exceptions=False)
        read_options(read_job(folder / "job.toml").options)
        return (folder / "job.toml").read_text()

    return init


def options(job):
    return tomli.loads(job)["options"]


def test_the_job_has_ranges_and_categories_and_nothing_of_one_row(init, tmp_path):
    job = init(patients())
    assert options(job)["columns"] == {
        "outcome": {"categories": ["ill", "well"]},
        "age": {"range": [15, 70]},  # the fifth from each end are 27 and 57, the tenth 32 and 52
        "dose": {"range": [0, 1600], "scale": "log"},  # 1.5 ** 17 = 985, and half of the width more
        "seen": {"dates": ["2023-01-01", "2024-01-01"]},
        "smoker": {"categories": [0, 1]},
        "town": {"categories": ["Aarau", "Bern"]},
    }
    for secret in ("Quill", "Zermatt", "107", "7001", "P0", str(tmp_path)):
        assert secret not in job
    assert "# ticket is left out: numbered like an identifier" in job


def test_a_bound_is_not_one_row_s_own_value(init):
    table = patients().assign(age=[20, 21, 22, 23, 30] + [31] * 30 + [60] * 5)
    assert options(init(table))["columns"]["age"] == {"range": [25, 60]}


def test_another_export_of_the_sample_gives_the_same_job(init):
    assert init(patients().iloc[::-1, ::-1], sep=";", decimal=",") == init(patients())


@pytest.mark.parametrize(
    ("values", "arguments", "column"),
    [
        ([1, 2, 3, 4] * 10, [], {"categories": [1, 2, 3, 4]}),
        ([1, 2, 3, 4] * 10, ["--kind", "regression"], {"range": [1, 4]}),
        ([row / 4 + 0.1 for row in ROWS], [], {"range": [0, 12]}),  # 1.1 and 8.85, each ± 2.5
        ([0.5, 1.5] * 20, ["--kind", "classification"], {"categories": ["0.5", "1.5"]}),
    ],
)
def test_the_label_decides_the_kind(init, values, arguments, column):
    job = init(patients().assign(outcome=values), *arguments, label="OUTCOME")
    assert options(job)["columns"]["outcome"] == column


def test_a_rare_class_is_not_named_and_its_rows_are_skipped(init):
    job = init(patients().assign(outcome=["well", "ill"] * 19 + ["ill", "plague"]))
    assert "plague" not in job
    assert options(job)["skip_rare_labels"]


def test_a_header_can_be_given_and_a_column_kept(init):
    table, names = patients()[["ticket", "outcome"]], ['T "1"', "outcome"]
    job = init(table, "--header", ",".join(names), "--keep", names[0], header=False)
    assert options(job)["header"] == names
    assert options(job)["columns"][names[0]] == {"range": [6995, 7050]}


@pytest.mark.parametrize(
    ("table", "label", "message"),
    [
        (patients(), "outcom", "no column 'outcom'.*The nearest is 'outcome'"),
        (patients().head(9), "outcome", "has 9 rows"),
        (patients(), "ward", "'ward' cannot be the label"),
        (patients(), "seen", "'seen' cannot be the label"),
        (patients()[["ward", "outcome"]], "outcome", "no column to learn from"),
        (
            patients().replace({107: "1O7"}),
            "age",
            r"row 41, column 'age': '1O7' is not a number\.$",
        ),
        (pd.DataFrame([[63.5, 1, 0]] * 20, columns=[71.5, 1, 0]), "0", "If it has no header"),
    ],
)
def test_a_bad_sample_writes_nothing(init, tmp_path, table, label, message):
    with pytest.raises(FedstrideError, match=message):
        init(table, label=label)
    assert not list(tmp_path.glob("*/job.toml"))


def test_an_odd_column_is_left_out_and_its_cell_is_not_in_the_job(init):
    job = init(patients().replace({107: "1O7"}))
    assert "# age is left out: it could not be read" in job and "1O7" not in job


def test_with_an_id_a_category_must_be_of_several_people(init):
    table = patients().assign(who=[row // 4 for row in ROWS])  # Aarau has 14 rows of 4 people
    found = options(init(table, "--id", "WHO"))
    assert (found["id"], found["columns"]["town"]) == ("who", {"categories": ["Bern"]})


def test_with_no_sample_the_job_lists_no_columns(tmp_path):
    command = ["init", str(tmp_path), "--label", "the rent", "--id", "flat", "--kind", "regression"]
    CliRunner().invoke(fedstride, command, catch_exceptions=False)
    given = read_options(read_job(tmp_path / "job.toml").options)
    assert (given.id, given.columns, given.correction("the rent").kind) == ("flat", None, "number")


def test_a_job_too_large_to_send_is_refused(init, monkeypatch):
    monkeypatch.setattr(limits, "OPTIONS_BYTES", 100)
    with pytest.raises(FedstrideError, match="too many columns"):
        init(patients())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": {"range": [2, 1]}}, "options.columns.x needs its lower bound first"),
        ({"x": {"rang": [1, 2]}}, "options.columns.x.rang is unknown; the known keys are range"),
        ({"x": {"categories": ["a", "a "]}}, "lists the category 'a' twice"),
        ({"x ": {"range": [1, 2]}}, "two columns that both read as 'x'"),
        ({"y": {"categories": ["a"]}}, "at least two categories"),
    ],
)
def test_a_slip_in_the_review_is_named(change, message):
    columns = {"x": {"range": [1, 2]}, "y": {"range": [1, 2]}} | change
    with pytest.raises(FedstrideError, match=message):
        read_schema({"label": "y", "columns": columns})
