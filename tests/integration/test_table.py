"""Training on tables, and predicting from the result."""

import io
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from python_calamine import CalamineWorkbook
from safetensors.torch import save_file

from fedstride import Site
from fedstride.cli import fedstride
from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import read_job
from fedstride.common.training.weights import Weights
from fedstride.table import Table

EXAMPLES = Path(__file__).parents[2] / "examples"
COLUMNS = {"x": {"range": [0, 4]}, "y": {"categories": ["low", "=high"]}}


def predict(*arguments):
    command = ["predict", *map(str, arguments)]
    return CliRunner().invoke(fedstride, command, catch_exceptions=False).stdout


def train(fed, job, paths, *settings):
    data = f"workers.data={json.dumps(list(map(str, paths)))}"
    settings = [word for setting in (data, *settings) for word in ("--set", setting)]
    fed.command("simulate", job, "--state", fed.state, *settings).succeeds()
    return fed.lines()[-1]["test"]


def test_the_example_learns_rents_from_three_unlike_exports(fed):
    example = runpy.run_path(EXAMPLES / "table/make_tables.py")
    example["main"](fed.folder)
    paths = [fed.folder / name for name in ("north.csv", "south.csv", "west.xlsx")]
    score = train(fed, EXAMPLES / "table/job.toml", paths, "rounds=8")
    assert 70 < score["mae"] < 160  # the noise alone gives 80, and the mean rent 700
    example["flats"](200, seed=9).to_parquet(fed.folder / "new.parquet")
    result = pd.read_csv(io.StringIO(predict(fed.state, fed.folder / "new.parquet")))
    assert (result.predicted_rent - result.rent).abs().mean() < 160
    assert score["r2"] > 0.95
    job = read_job(EXAMPLES / "table/job.toml", [f"weights={fed.state / 'model.safetensors'}"])
    options = Table(**job.options).job_defaults(job, fed.folder)["options"]
    assert options["columns"]["district"] == {"categories": list(example["DISTRICTS"])}


def test_the_heart_job_reads_files_with_no_header(fed):
    dice, paths = np.random.default_rng(0), [fed.folder / f"{at}.data" for at in range(4)]
    for path in paths:
        rows = dice.integers(1, 5, (100, 14)).astype(object)
        rows[:, 13], rows[:, 11] = (rows[:, 2] > 2) * rows[:, 13], "?"
        rows[:, [1, 5, 8]] = 0
        rows[:, [0, 3, 4, 7]] += [50, 140, 300, 140]
        np.savetxt(path, rows, "%s", ",")
    assert train(fed, EXAMPLES / "heart/table.toml", paths, "rounds=4")["accuracy"] > 0.9
    np.savetxt(fed.folder / "new", rows[:, :13], "%s", ",")
    result = pd.read_csv(io.StringIO(predict(fed.state, fed.folder / "new")))
    assert ((result.predicted_num == "disease") == (result.cp > 2)).mean() > 0.9


def test_the_coordinator_hears_nothing_of_a_site_s_cells_or_paths(fed):
    (fed.folder / "job.toml").write_text(
        'task = "fedstride.table:Table"\nrounds = 1\nworkers.count = 1\n[options]\nlabel = "y"\n'
        "columns = { x.range = [0, 1], y.range = [0, 1] }"
    )
    (fed.folder / "ward7.csv").write_text("x,y\n0,1\nMrs Quill,0\n")
    fed.task, coordinator = "fedstride.table:Table", fed.coordinator()
    fed.worker("site", "--data", "ward7.csv").fails("ward7.csv, row 3, column 'x': 'Mrs Quill'")
    coordinator.says("left: TableError")
    heard = coordinator.stderr + fed.status().model_dump_json()
    assert "Quill" not in heard and "ward7" not in heard


def test_a_site_holds_out_its_own_rows_by_the_seed(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "".join(f"{row / 4},low\n" for row in range(10)))

    def split(seed):
        torch.manual_seed(seed)
        task, site = Table(label="y", columns=COLUMNS), Site("a", tmp_path / "a.csv", 0, 1)
        return [data(site).tensors[0][:, 0].tolist() for data in (task.train_data, task.test_data)]

    train, test = split(0)
    assert (len(train), len(test), len({*train, *test})) == (8, 2, 10)
    assert split(0) == [train, test] != split(1)


def test_a_run_cannot_go_on_with_edited_columns():
    def manifest(high, **options):
        columns = COLUMNS | {"x": {"range": [0, high]}}
        return Weights(Table(label="y", columns=columns, **options).model()).manifest

    assert manifest(4).difference(manifest(5), "here", "there")
    assert not manifest(4).difference(manifest(4, penalty=2), "here", "there")


@pytest.fixture
def model(tmp_path):
    """The odds of "=high" are 1 at x = 2, and triple with each further 1."""
    network = Table(label="y", columns=COLUMNS, hidden=[]).model()
    network.linear.weight.data[1, 0] = np.log(3)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def new(tmp_path):
    text = "Ward 3\n\ncode;X;note\n007;3,0;=1+1\n\n008;1;Zoë\n009;-1;{=A1}\nTotal;3;\n"
    (tmp_path / "new.csv").write_text(text)
    return tmp_path / "new.csv"


def test_predictions_keep_the_rows_and_no_text_becomes_a_formula(model, new, tmp_path):
    expected = (
        "code;X;note;predicted_y;probability_low;probability_=high\n"
        "007;3,0;'=1+1;'=high;0,25;0,75\n"
        "008;1;Zoë;low;0,75;0,25\n"
        "009;-1;{=A1};low;0,9643;0,0357\n"  # 27 to 1
        "Total;3;;;;\n"
    )
    assert predict(model, new) == expected
    predict(model, new, "--out", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == expected.encode("utf-8-sig")


def test_predictions_as_a_workbook_and_as_parquet(model, new, tmp_path):
    for ending in ("xlsx", "parquet"):
        predict(model, new, "--out", tmp_path / f"out.{ending}")
    book = CalamineWorkbook.from_path(tmp_path / "out.xlsx")
    cells = book.get_sheet_by_index(0, load_merged_cells=False).to_python()
    assert cells[1] == ["007", 3, "=1+1", "=high", 0.25, 0.75]
    assert cells[3][2] == "{=A1}"
    first = pd.read_parquet(tmp_path / "out.parquet").iloc[0].tolist()
    assert first == ["007", "3,0", "=1+1", "=high", 0.25, 0.75]


def test_unused_cells_are_written_back_unchanged(model, tmp_path):
    (tmp_path / "a.csv").write_text("x,version,count,m²\n2,1.10,7,++\n2,1.2,8,-\n")
    names, first, _ = predict(model, tmp_path / "a.csv").splitlines()
    assert names.startswith("x,version,count,m²,") and first.startswith("2,1.10,7,++,")
    predict(model, tmp_path / "a.csv", "--out", tmp_path / "out.xlsx")
    book = CalamineWorkbook.from_path(tmp_path / "out.xlsx")
    cells = book.get_sheet_by_index(0, load_merged_cells=False).to_python()
    assert [row[:4] for row in cells[1:]] == [[2, "1.10", 7, "++"], [2, "1.2", 8, "-"]]
    pd.DataFrame({"x": [2], "dose": np.float32([0.1])}).to_parquet(tmp_path / "b.parquet")
    assert predict(model, tmp_path / "b.parquet").splitlines()[1].startswith("2,0.1,")


def test_a_failed_prediction_loses_nothing(model, new, tmp_path):
    before, out = new.read_bytes(), tmp_path / "out.csv"
    out.write_text("earlier")
    save_file({"weight": torch.ones(1)}, tmp_path / "other")
    (tmp_path / "bad.csv").write_text("x\n1\ntwo\n")
    (tmp_path / "unit.csv").write_text("x\n100\n200\n300\n")
    for arguments, message in [
        ((model, tmp_path / "unit.csv", "--out", out), "far outside the job's 0 to 4"),
        ((model, new, "--out", new), "would overwrite"),
        ((new, new, "--out", out), "is not a model"),
        ((tmp_path / "other", new, "--out", out), "was not trained by"),
        ((model, tmp_path / "bad.csv", "--out", out), "row 3, column 'x': 'two' is not a number"),
    ]:
        with pytest.raises(FedstrideError, match=message):
            predict(*arguments)
    assert (new.read_bytes(), out.read_text()) == (before, "earlier")


def test_without_the_extra_it_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['pandas'] = None; from fedstride.cli import main; main()"
    command = [sys.executable, "-c", script, "init", "job", "--from", "a.csv", "--label", "y"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith('run: pip install ".[table]"\n')
