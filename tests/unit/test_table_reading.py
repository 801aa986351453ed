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


@pytest.fixture
def feature(read):
    """Reads the cells under the job's description of them, as a tab-separated file."""

    def feature(cells, name="x", **column):
        text = f"sep=\t\n{name}\till\n" + "".join(f"{cell}\tno\n" for cell in cells)
        return read(text, {name: column, "ill": COLUMNS["ill"]})[0][:, 0].tolist()

    return feature


NAN, BIRTHS = math.nan, ["1930-01-01", "2005-01-01"]


@pytest.mark.parametrize(
    ("cells", "column", "expected"),
    [
        (["15%", "15", "7.5%"], {"range": [0, 30]}, [0, 0, -0.5]),
        (["15%", "7.5%"], {"range": [0, 0.3]}, [0, -0.5]),
        (["1.250", "2"], {"range": [0, 10]}, [-0.75, -0.6]),
        ([-999, 100_000], {"range": [0, 200_000]}, [NAN, 0]),
        ([-999, 999], {"range": [-999, 999]}, [-1, 1]),
        # 9,161 of the range's 27,394 days
        (["31/01/55", "31-Jan-55"], {"dates": BIRTHS}, [2 * 9161 / 27394 - 1] * 2),
        (["31/12/55"], {"dates": ["2055-12-31", "2056-12-31"]}, [-1]),
        (["2024-01-11 02:00+02:00", "2024-01-11"], COLUMNS["seen"], [0, 0]),
        (["aa", "Aa", "AA", "aA"], {"categories": ["AA", "Aa", "aa"]}, [2, 1, 0, NAN]),
        (["aa", "AA"] * 5, {"categories": ["AA", "AB"]}, [0, 0] * 5),
        (["-", "++", "NA"], {"categories": ["-", "+", "++"]}, [0, 2, NAN]),
        (["f", "F"], {"categories": [0, 1]}, [0, 0]),
        # Honest skew: the old, children, the poor, and a site with many small towns.
        ([80, 90] * 10, {"range": [20, 60]}, [2, 2.5] * 10),
        ([80] * 20, {"range": [50, 56]}, [4] * 20),
        ([0, 5, 10] * 10, {"range": [40, 90]}, [-2.6, -2.4, -2.2] * 10),
        ([1000, 2000] * 10, {"range": [0, 200_000]}, [-0.99, -0.98] * 10),
        (["a", *(f"town {n}" for n in range(30))], {"categories": ["a", "b"]}, [0] + [NAN] * 30),
        ([""] * 20, {"range": [0, 1], "optional": True}, [NAN] * 20),
        # A few unusual rows, as `predict` may be given.
        ([150] * 5, {"range": [20, 40]}, [4] * 5),
        (["Basel"] * 5, COLUMNS["city"], [NAN] * 5),
        ([""] * 5, {"range": [0, 1]}, [NAN] * 5),
    ],
)
def test_the_job_settles_what_cells_leave_open(feature, cells, column, expected):
    assert feature(cells, **column) == pytest.approx(expected, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "column", "message"),
    [
        ([5.2, 4.1, 6.8], {"range": [100, 400]}, "'5.2' is far outside the job's 100 to 400"),
        ([0.14, 0.2] * 10, {"range": [5, 30]}, "like most of the column"),
        ([98, 100] * 10, {"range": [35, 41]}, "like most of the column"),
        ([37, 38] * 10, {"range": [95, 105]}, "like most of the column"),
        ([5e6] * 20, {"range": [1000, 200_000], "scale": "log"}, "like most of the column"),
        (["1924-01-01"] * 20, COLUMNS["seen"], "like most of the column"),
        (["F", "F", "M"], {"categories": [0, 1]}, "'M' is none of the job's categories"),
        (["F"], {"categories": [0, 1], "name": "Sex"}, "'F' is none of the job's categories"),
        ([0, 1, 1], {"categories": ["F", "M"]}, "'0' is none of the job's categories"),
        (["Bern", "ZH", "GE"] * 10, COLUMNS["city"], "seems to use other codes"),
        (["", "NA"] * 10, {"range": [0, 1]}, "missing in every row.*optional = true"),
        (["?"] * 20, COLUMNS["city"], "missing in every row"),
        (["-"] * 5, {"categories": ["+", "++"]}, "'-' may be a category or a gap"),
        (["NA"] * 5, {"categories": ["EU", "APAC"]}, "'NA' may be a category or a gap"),
        (["AA", "Aa"] * 5, {"categories": ["AA", "AB"]}, "'Aa' differs .* only by case"),
    ],
)
def test_a_column_unlike_the_job_s_is_refused_until_the_site_accepts_it(
    feature, monkeypatch, cells, column, message
):
    with pytest.raises(FedstrideError, match=message):
        feature(cells, **column)
    monkeypatch.setenv("FEDSTRIDE_ACCEPT", "x, sex")
    assert len(feature(cells, **column)) == len(cells)


@pytest.mark.parametrize(
    ("cells", "column", "message"),
    [
        (["55.139", "980"], {"range": [0, 200_000]}, "FEDSTRIDE_DECIMAL"),
        (["2%"], {"range": [0, 3]}, "FEDSTRIDE_PERCENT"),
        (["<0.5", 1], {"range": [0, 9]}, "'<0.5' is a limit"),
        ([50, 999], {"range": [20, 90]}, "'999' looks like a code"),
        (["2024-01-02 08:00Z", "2024-01-02 08:00"], COLUMNS["seen"], "FEDSTRIDE_TIMES"),
        (["a", '"', "a", "b", '"', "b"], COLUMNS["city"], "row 4: a quote .* joins 4 rows"),
        (['"', '"', "b"], COLUMNS["city"], "row 3: a quote .* joins 2 rows"),
    ],
)
def test_a_doubtful_cell_is_refused(feature, cells, column, message):
    with pytest.raises(FedstrideError, match=message):
        feature(cells, **column)


def test_a_note_may_span_lines(read):
    assert_clean(*read(rewritten(lambda row: [*row, "a, b, c,\nd, e"])))


def test_a_second_sheet_of_rows_is_not_passed_over(read):
    with pd.ExcelWriter(content := io.BytesIO(), engine="xlsxwriter") as book:
        typed().to_excel(book, sheet_name="May", index=False)
        typed().iloc[:, ::-1].to_excel(book, sheet_name="June", startrow=2)
    with pytest.raises(FedstrideError, match=r"'June' has the same columns as .*'May'"):
        read(content.getvalue())


@pytest.mark.parametrize("as_categories", [False, True])
def test_float32_categories_are_found(read, as_categories):
    dose = pd.Series([0.3, 0.1], dtype="float32")
    table = pd.DataFrame({"dose": dose.astype("category") if as_categories else dose, "ill": "no"})
    columns = {"dose": {"categories": ["0.1", 0.3]}, "ill": COLUMNS["ill"]}
    assert read(table.to_parquet(), columns)[0].tolist() == [[1], [0]]


def test_columns_may_differ_only_by_case(read):
    columns = {"PT": {"range": [0, 20]}, "pT": {"range": [0, 4]}, "ill": COLUMNS["ill"]}
    assert read("pT,PT,ill\n1,15,no\n", columns)[0].tolist() == [[0.5, -0.5]]
    with pytest.raises(FedstrideError, match="has no column 'pT'"):
        read("PT,ill\n15,no\n", columns)
