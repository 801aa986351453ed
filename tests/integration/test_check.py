"""`fedstride check`, at a site that is ready and at sites that are not."""

import errno
import fcntl
import shutil
from unittest.mock import Mock

import pytest

from fedstride.common.errors import FedstrideError
from fedstride.worker.checks.disk import check_disk
from fedstride.worker.folder import WorkerFolder

TASK = """
import fedstride, torch

class Rows(fedstride.Task):
    def __init__(self, width):
        self.width = width

    def model(self):
        return torch.nn.Linear(self.width, 2)

    def train_data(self, site):
        values = [[float(word)] * 3 for word in site.data.read_text().split()]
        return torch.utils.data.TensorDataset(torch.tensor(values), torch.zeros(len(values)).long())
"""


def check(fed, *arguments, state="a"):
    """Each check's line, by its name."""
    process = fed.command("check", "--state", state, *arguments)
    status = process.wait()
    lines = dict(line.split(maxsplit=1) for line in process.stdout.splitlines())
    assert list(lines) == ["route", "identity", "task", "device", "data", "disk"], process.stderr
    assert status == ("FAILED" in process.stdout)
    return {name: " ".join(line.split()) for name, line in lines.items()}


def test_it_spends_no_invitation_and_ends_no_stream(fed):
    fed.job("Net", 1, 2).coordinator().says("listening")
    fed.invite("first")
    fed.invite("a")
    invite = "--invite", "a.invite"
    lines = check(fed, *invite, "--job", "job.toml")
    assert all(line.startswith("ok") for line in lines.values()), lines
    assert lines["identity"] == "ok the invitation of a can be used"
    assert lines["data"].startswith("ok 20 training and 5 test examples")  # the second site's
    assert not (fed.folder / "a").exists()

    worker = fed.worker("a")
    worker.says("connected as a")
    assert check(fed)["identity"] == "ok enrolled as a"
    assert "FAILED this invitation was already used" in check(fed, *invite, state="b")["identity"]
    assert worker.stderr.count("connected as") == 1 and "lost" not in worker.stderr

    fed.admin("revoke", "a").succeeds()
    worker.fails("revoked")
    assert "FAILED this worker's access was revoked" in check(fed, *invite)["identity"]
    fed.invite("a")
    assert check(fed, *invite)["identity"] == "ok a can enrol again with its new invitation"


def test_each_failure_is_named_and_hides_no_other(fed):
    fed.invite("a")
    (fed.folder / "rows.py").write_text(TASK)
    (fed.folder / "rows.txt").write_text("1 nan")
    task = "--task", "rows.py:Rows", "--data", "rows.txt"

    lines = check(fed, *task, "--invite", "a.invite", "--device", "cuda:99")
    assert f"nothing listens on port {fed.port}" in lines["route"]
    assert lines["identity"] == "skipped it needs the route"
    assert "missing a required argument: 'width'" in lines["task"]
    assert lines["device"].startswith("FAILED --device cuda:99 is not available")
    assert lines["disk"].startswith("ok")

    lines = check(fed, *task, "--set", "options.width=3", state="rows.txt/state")
    assert "pass --invite FILE" in lines["route"]
    assert lines["task"] == "ok Rows builds a model of 8 parameters"
    assert lines["data"].startswith("FAILED a batch's loss is nan")
    assert "ask IT for a folder" in lines["disk"]

    (fed.folder / "rows.txt").write_text("1 two")
    data = check(fed, *task, "--set", "options.width=3")["data"]
    assert data.startswith("FAILED ValueError at") and "rows.py:12" in data


def test_a_disk_that_is_too_small_or_has_no_locks(tmp_path, monkeypatch):
    state = WorkerFolder(tmp_path / "state")
    with pytest.raises(FedstrideError, match="ask IT for at least"):
        check_disk(state, shutil.disk_usage(tmp_path).free // 2, 0)
    monkeypatch.setattr(fcntl, "lockf", Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    with pytest.raises(FedstrideError, match=r"cannot be locked \(No locks\)"):
        check_disk(state, 0, 0)
    assert not list(tmp_path.iterdir())
