"""However a site exports its table, the model gets the same numbers."""

import csv
import io
import math
from datetime import date

import numpy as np
import pandas as pd
import pytest

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.table.examples import read_examples
from fedstride.table.reading.rows import read_rows
from fedstride.table.schema import read_schema
from fedstride.table.typed import typed_column

COLUMNS = {
    "city": {"categories": ["Bern", "Genève", "Zürich"]},
    "net pay": {"range": [-1000, 3000]},
    "seen": {"dates": ["2024-01-01", "2024-01-21"]},
    "ill": {"categories": ["no", "yes"]},
}
CLEAN = """\
city,net pay,seen,ill
Zürich,2000.5,2024-01-01,yes
Genève,-500,2024-01-16,no
Bern,,2024-01-06,no
,1000,,yes
"""
# Pay is (x - 1000) / 2000, and the 20 days run from -1 to 1. The first was a Monday.
PAY, SEEN, CITY = [0.50025, -0.75, math.nan, 0], [-1, 0.5, -0.5, math.nan], [2, 1, 0, math.nan]
WEEKDAY, ILL = [-1, -5 / 7, 3 / 7, math.nan], [1, 0, 0, 1]


@pytest.fixture
def read(tmp_path):
    def read(content, columns=COLUMNS, **options):
        path = tmp_path / "site.data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(path, read_schema({"label": "ill", "columns": columns} | options))

    return read


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "warning", lambda text, *values: lines.append(text % values))
    return lines


def assert_clean(inputs, labels):
    np.testing.assert_allclose(inputs[:, [0, 1, 3, 5]].T, [PAY, SEEN, WEEKDAY, CITY], atol=1e-6)
    assert labels.tolist() == ILL


def rewritten(change=lambda row: row, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(change, csv.reader(CLEAN.splitlines())))
    return text.getvalue()


def typed():
    table = pd.read_csv(io.StringIO(CLEAN), parse_dates=["seen"])
    return table.assign(ill=table.ill == "yes")


def workbook():
    with pd.ExcelWriter(content := io.BytesIO(), engine="xlsxwriter") as book:
        pd.DataFrame({"About": ["city"]}).to_excel(book, sheet_name="Notes")
        typed().to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    return content.getvalue()


SEMICOLONS = rewritten(delimiter=";").replace("2000.5", "2000,5")
EXPORTS = {
    "clean": CLEAN,
    "reversed": rewritten(lambda row: row[::-1]),
    "capitals": CLEAN.upper().replace("NET PAY", "Net_Pay"),
    "tabs, all quoted": rewritten(delimiter="\t", quoting=csv.QUOTE_ALL),
    "spaces": CLEAN.replace(",", " , "),
    "an unknown column": rewritten(lambda row: ['5" tall, or so', *row, ""]),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": CLEAN.replace("2000.5", '"2000,5"'),
    "thousands points": SEMICOLONS.replace("2000,5", "2.000,5").replace("1000", "1.000"),
    "thousands commas": CLEAN.replace("2000.5", '"$2,000.50"').replace("1000", '"1,000"'),
    "an accountant's minus": CLEAN.replace("-500", "(500)"),
    "marks": CLEAN.replace("Bern,,", "Bern,?,").replace(",1000,,", "N/A,1000,NULL,"),
    "empty rows": CLEAN.replace("Bern", "\n,,,\n  \nBern") + "\n,,,\n",
    "a title": "Who is ill, by city\n\nLabel:,ill\n" + CLEAN,
    "a stated separator": "sep=;\n" + SEMICOLONS,
    "units and totals": CLEAN.replace("ill\n", "ill\n,CHF,,\n") + "Total,2500.5,,\n4 rows\n",
    "joined exports": CLEAN.replace("Bern", "city,net pay,seen,ill\nBern"),
    "other truths": CLEAN.replace("yes", "TRUE").replace("no", "0"),
    "day first": CLEAN.replace("2024-01-16", "16/01/2024").replace("2024-01-06", "6/1/24"),
    "month first": CLEAN.replace("2024-01-16", "1/16/2024").replace("2024-01-06", "1/6/2024"),
    "dots and names": CLEAN.replace("2024-01-06", "06.01.2024").replace(
        "2024-01-16", "16 Jan 2024"
    ),
    "a serial date": CLEAN.replace("2024-01-01", "45292"),
    "separate accents": CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}"),
    "old line ends": CLEAN.replace("\n", "\r"),
    **{name: SEMICOLONS.encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")},
    "parquet": typed().to_parquet(),
    "xlsx": workbook(),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_reads_as_the_clean_file(read, name):
    assert_clean(*read(EXPORTS[name]))


@pytest.mark.parametrize("top", ["", "Ward 3\n\n", "CITY;Net pay;seen;ill\n"])
def test_the_job_names_the_columns_of_a_file_with_no_header(read, top):
    assert_clean(*read(top + SEMICOLONS.partition("\n")[2], header=list(COLUMNS)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("Genève,-500", "\nGenève,5OO"), "row 4, column 'net pay': '5OO' is not a n"),
        (CLEAN.replace("-500", "inf"), "row 3, column 'net pay': 'inf' is not a number"),
        (CLEAN.replace("01-16", "02-30"), "row 3, column 'seen': '2024-02-30' is not a date"),
        (CLEAN.replace("no", "nope"), r"row 3 \(and 1 more row\), column 'ill': 'nope' is none of"),
        (CLEAN.replace("2024-01-06", "06/01/2024"), "row 4, column 'seen'.*FEDSTRIDE_DATES"),
        (SEMICOLONS.replace("2000,5", "2.500"), "row 2, column 'net pay'.*FEDSTRIDE_DECIMAL"),
        (CLEAN.replace("2000.5", '"2,500"'), "row 2, column 'net pay'.*FEDSTRIDE_DECIMAL"),
        (CLEAN.replace("2000.5", "2000,5"), "row 2 has 5 cells where the header has 4"),
        (CLEAN.replace("Bern,,", "Bern,"), "row 4 has 3 cells where the header has 4"),
        (CLEAN.replace("Bern", '"Bern'), "row 4: a cell opens a quote"),
        (CLEAN.replace("net pay", "net pays"), "no column 'net pay'.*The nearest is 'net pays'"),
        (rewritten(lambda row: [*row, row[0]]), "columns 1 and 5 are both named 'city'"),
        (CLEAN.partition("\n")[2], "If it has no header"),
        (CLEAN.partition("\n")[0], "has no rows of data"),
        (CLEAN.replace("yes", "?").replace("no", ""), "has no row with a label"),
        ("", "is empty"),
        (EXPORTS["parquet"][:-20], "is not a whole Parquet file"),
        (EXPORTS["xlsx"][:-200], "is not a workbook that can be read"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "is not a CSV, Parquet or xlsx file"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_what_is_wrong_or_ambiguous_is_named(read, content, message):
    with pytest.raises(FedstrideError, match=message):
        read(content)


def test_a_site_states_the_conventions_that_its_file_leaves_open(read, monkeypatch):
    monkeypatch.setenv("FEDSTRIDE_DATES", "month-first")
    monkeypatch.setenv("FEDSTRIDE_DECIMAL", "comma")
    inputs, _ = read("city;net pay;seen;ill\nBern;2.000;01/06/2024;no\n")
    assert inputs[0, :2].tolist() == [0.5, -0.5]


def test_another_column_shows_the_decimal_mark(read):
    inputs, _ = read("city;net pay;seen;ill;height\nBern;2.000;;no;1,8\n")
    assert inputs[0, 0] == 0.5


def test_a_workbook_s_own_numbers_are_never_in_doubt(read):
    table = typed().assign(**{"net pay": [1.234, "2000,5", 0, 0]})
    table.to_excel(content := io.BytesIO(), index=False, engine="xlsxwriter")
    assert read(content.getvalue())[0][:2, 0] == pytest.approx([-0.499383, 0.50025])


def test_a_class_that_is_common_at_a_site_is_not_skipped(read):
    assert read(CLEAN + "Bern,,,maybe\n" * 4, skip_rare_labels=True)[1].tolist() == ILL
    with pytest.raises(FedstrideError, match=r"row 6 \(and 4 more rows\), column 'ill': 'maybe'"):
        read(CLEAN + "Bern,,,maybe\n" * 5, skip_rare_labels=True)


def test_a_merged_cell_counts_for_each_of_its_rows(read):
    with pd.ExcelWriter(content := io.BytesIO(), engine="xlsxwriter") as book:
        typed().to_excel(book, index=False)
        book.sheets["Sheet1"].merge_range("A4:A5", "Bern")
    assert read(content.getvalue())[0][:, 5].tolist() == [2, 1, 0, 0]


def test_strays_are_mentioned_and_do_no_harm(read, warnings):
    inputs, labels = read(CLEAN + "Basel,4000,,no\nBern,1e9,,yes\nBern,junk,,?\n")
    assert math.isnan(inputs[4, 5])
    assert inputs[4:, 0].tolist() == [1.5, 4]  # beyond the range it goes on, then stops
    assert labels.tolist() == [*ILL, 0, 1]
    assert [line.partition("site.data")[2][:45] for line in warnings] == [
        ": skipping 1 of 7 rows for want of a label, f",
        ", row 6, column 'city': 'Basel' is not in the",
        ", row 7, column 'net pay': '1e9' is far outsi",
    ]


def test_the_job_s_own_marks_spellings_and_optional_columns(read):
    columns = {
        "a": {"range": [0, 10], "missing": [-9, "n.d."]},
        "b": {"range": [1, 10_000], "scale": "log"},
        "c": {"categories": ["NA", ["Europe", "EU"]]},
        "d": {"dates": [date(2020, 1, 1), date(2021, 1, 1)], "optional": True},
        "ill": {"categories": [["well", 0], ["ill", 1, 2]]},
    }
    text = "a,b,c,ill\n-9.0,1,NA,0.0\nN.D.,10000,eu,2\n5,1,?,Ill\n5,1,EU,7\n"
    inputs, labels = read(text, columns, skip_rare_labels=True)
    expected = [[math.nan, math.nan, 0], [-1, 1, -1], [math.nan] * 3, [0, 1, math.nan]]
    np.testing.assert_allclose(inputs[:, [0, 1, 2, 6]].T, expected, atol=1e-6)
    assert labels.tolist() == [0, 1, 1]


@pytest.fixture
def column(tmp_path):
    """Reads the cells with no job, as column x of a tab-separated file."""

    def column(cells, kind=None):
        (tmp_path / "site").write_text("sep=\t\nx\tn\n" + "".join(f"{c}\t1\n" for c in cells))
        values = typed_column(read_rows(tmp_path / "site", ["x"]), "x", kind)
        return [None if pd.isna(value) else str(value) for value in values]

    return column


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "NA", "-999", "70000"], ["1.5", None, None, "70000.0"]),
        (["-9", "-4", "99", "60"], ["-9.0", "-4.0", "99.0", "60.0"]),
        (["31/01/55", "31-Jan-55", ""], ["1955-01-31T00:00:00"] * 2 + [None]),
        (["31JAN72", "Jan 31, 72", "31.01.72"], ["1972-01-31T00:00:00"] * 3),
        (["2024-01-31T08:15:01Z"], ["2024-01-31T08:15:01"]),
        (["Bern", "BERN ", "NA", "-", "TRUE"], ["bern", "bern", None, None, "yes"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["-", "+", "++", "NA"], ["-", "+", "++", None]),
        (["M", "m", "F"] * 5, ["m", "m", "f"] * 5),
        (["<5", "5", ">5"], ["<5", "5", ">5"]),
    ],
)
def test_a_column_is_typed_with_no_job(column, cells, expected):
    assert column(cells) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*range(1, 20), *["<0.5"] * 10], "'<0.5' is a limit"),
        ([20, 90, 999], "'999' looks like a code"),
        ([20, 90, *[-9] * 5], "'-9' looks like a code"),
        ([f"31/01/{(date.today().year + 3) % 100:02}"], "either of two centuries"),
        (["pT1", "PT1"] * 5, "'pT1' differs from 'PT1' only by case"),
    ],
)
def test_with_no_job_a_doubtful_cell_is_refused(column, cells, message):
    with pytest.raises(FedstrideError, match=message):
        column(cells)


@pytest.mark.parametrize(
    ("cells", "variable", "choice", "first"),
    [
        (["55.139", "980"], "DECIMAL", "comma", "55139.0"),
        (["13.99%"], "PERCENT", "points", "13.99"),
        (["50%"], "PERCENT", "fraction", "0.5"),
        (["NA", "EU"], "NA", "category", "NA"),
        (["NA"], "NA", "gap", None),
        (["-"], "NA", "category", "-"),
        (["2024-01-31 08:00+02:00"], "TIMES", "local", "2024-01-31T08:00:00"),
        (["2024-01-31 08:00+02:00"], "TIMES", "utc", "2024-01-31T06:00:00"),
    ],
)
def test_a_site_states_what_sites_might_read_apart(
    column, monkeypatch, cells, variable, choice, first
):
    with pytest.raises(FedstrideError, match=f"Set FEDSTRIDE_{variable} to"):
        column(cells)
    monkeypatch.setenv(f"FEDSTRIDE_{variable}", choice)
    assert column(cells)[0] == first
