"""An exact model, from the job to the published file."""

import json

import pytest

from fedstride.report.page import render
from fedstride.report.reading import read_runs
from tests.support.exact import fit, make_job, patients, write_sites


def test_a_masked_fit_is_scored_on_held_out_rows_and_never_trained(fed, tmp_path_factory):
    table, fed.tasks = patients(), "fedstride.table"
    options = make_job("logistic", options={"test_share": 0.25}).options
    workers = {"quorum": None, "data": [str(path) for path in write_sites(fed.folder, table)]}
    fed.job("Table", 10, 3, workers=workers, options=options, privacy={"secure_aggregation": True})
    stderr = fed.simulate().succeeds().stderr
    assert "the fit converged" in stderr and "no batch" not in stderr
    results, scores = (json.loads((fed.state / x).read_text()) for x in ("fit.json", "scores.json"))
    assert results == fit(tmp_path_factory.mktemp("plain"), table, "logistic", test_share=0.25)[0]
    assert results["rows_held_out"] == scores["details"]["test"]["examples"]
    assert results["rows_held_out"] == pytest.approx(100, abs=5) and scores["test"]["auroc"] > 0.6
    page = render(read_runs([fed.state]), None)
    assert "odds ratio" in page and "The fitted model on" in page and "local.lr" not in page
