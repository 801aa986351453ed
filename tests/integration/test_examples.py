"""The examples, on small made-up files in their data sets' formats."""

import gzip
import json
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_heart(fed):
    dice, paths = np.random.default_rng(0), []
    for index in range(4):
        rows = dice.integers(0, 5, (100, 14)).astype(object)
        rows[:, 13] = (rows[:, 0] > 2) * 3
        rows[:, 11], rows[:50, 4] = "?", "?"  # a column that is dropped, and rows that are
        paths.append(str(fed.folder / f"{index}.data"))
        np.savetxt(paths[-1], rows, "%s", ",")
    settings = "--set", f"workers.data={json.dumps(paths)}", "--set", "local.lr=0.01"
    fed.command("run", EXAMPLES / "heart/job.toml", "--state", fed.state, *settings).succeeds()
    assert [worker.examples for worker in fed.status().workers] == [33] * 4
    assert fed.lines()[-1]["test"]["accuracy"] > 0.9


def test_fashion(fed):
    labels = np.arange(400, dtype=np.uint8) % 10
    images = np.repeat(np.eye(14, dtype=np.uint8)[labels] * 255, 56, axis=1)  # a bright band
    for part in ("train", "t10k"):
        for name, header, body in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + body.tobytes())
            (fed.folder / f"{part}-{name}-ubyte.gz").write_bytes(content)
    settings = "--set", "rounds=12", "--set", "workers={count=3,quorum=3}"
    arguments = EXAMPLES / "fashion/job.toml", "--state", fed.state, *settings
    fed.command("run", *arguments, environment={"FASHION_MNIST": str(fed.folder)}).succeeds()
    assert sum(worker.examples for worker in fed.status().workers) == 400
    assert fed.lines()[-1]["holdout"]["accuracy"] > 0.9
