"""Each file of a run, lost or harmed: one clear error that destroys nothing, or the same result."""

import shutil

import pytest

from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.metrics import RoundLine
from fedstride.coordinator.run.state import Checkpoint, ModelState, RunState
from fedstride.coordinator.run.store import RunStore
from tests.support.federation import Federation

JOB = {"transport": {"compression": "int8"}, "algorithm": {"name": "fedacg"}}
HARMS = {
    "lost": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "torn": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "altered": lambda path: path.write_bytes(altered(path.read_bytes())),
}
REBUILT = ["manifest.pb", "model.safetensors", "scores.json"]
NAMED = ["run.json", "metrics.jsonl", "sites.jsonl"]


def altered(content):
    """A digit becomes another, if there is one, so that the file still parses."""
    at = max(content.find(b"1"), 0)
    return content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "status.json")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The same run after two rounds, and after three."""
    with Federation(tmp_path_factory.mktemp("runs")) as fed:
        fed.job("ScoredBowl", 2, 1, **JOB).simulate().succeeds()
        shutil.copytree(fed.state, fed.folder / "two")
        fed.simulate("--set=rounds=3").succeeds()
    return fed


def extended(fed, runs, name, harm):
    shutil.rmtree(fed.state, ignore_errors=True)
    shutil.copytree(runs.folder / "two", fed.state)
    HARMS[harm](fed.state / name)
    before, process = contents(fed.state), fed.job("ScoredBowl", 3, 1, **JOB).simulate()
    if process.wait():
        process.fails(str(name))
        assert contents(fed.state) == before
    else:
        assert fed.outcome() == runs.outcome()
    return process.status


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", REBUILT + NAMED)
def test_each_named_file(fed, runs, name, harm):
    assert extended(fed, runs, name, harm) == (name in NAMED)


def test_each_blob(fed, runs):
    blobs = [path for path in (runs.folder / "two/checkpoints").iterdir() if path.stat().st_size]
    assert len(blobs) > 6
    for path in blobs:
        shutil.rmtree(fed.state, ignore_errors=True)
        shutil.copytree(runs.folder / "two", fed.state)
        HARMS["altered"](fed.state / "checkpoints" / path.name)
        process = fed.job("ScoredBowl", 3, 1, **JOB).simulate()
        if process.wait():
            process.fails(path.name)
        else:  # or it is a site's own, which the site does without for a round
            assert fed.outcome() == runs.outcome() or path.name in process.stderr


def test_a_rollback_sets_a_damaged_history_aside(fed, runs):
    extended(fed, runs, "metrics.jsonl", "torn")
    torn = (fed.state / "metrics.jsonl").read_bytes()
    fed.command("report", fed.state, "--out", "page.html").fails("metrics.jsonl is damaged")
    fed.admin("rollback", "last").succeeds()
    fed.simulate().succeeds()
    assert [line["round"] for line in fed.lines()] == [3]
    assert (fed.state / "metrics.damaged").read_bytes() == torn


def test_a_resume_logs_only_real_changes(fed):
    fed.job("Bowl", 1, 1).simulate().succeeds()
    same = "--set=algorithm.momentum=0.85", "--set=local.epochs=1", "--set=rounds=2"
    lines = fed.simulate(*same).succeeds().stderr.splitlines()
    assert [line[20:] for line in lines if "from round" in line] == [
        "from round 2 on, rounds is 2, not 1"
    ]
    assert not any("round 1/" in line for line in lines)
    assert "from round" not in fed.simulate(same[2], "--set=local.lr=1").succeeds().stderr


def test_run_json_names_no_file_that_is_not_on_the_disk(tmp_path, monkeypatch):
    store, flushed = RunStore(CoordinatorFolder(tmp_path)), []
    first, second = (Checkpoint(round=n, blob=store.put([bytes([n])])) for n in range(2))
    model = ModelState(manifest=first.blob, frozen=first.blob, checkpoints=[first])
    state = RunState(run="r", job={}, model=model)
    store.record(state)
    monkeypatch.setattr(files, "sync", lambda *paths: flushed.extend(x.name for x in paths))
    model.checkpoints.append(second)
    state.metrics.history.new_rounds.append(RoundLine(round=1))
    store._complete_history(state)
    store.record(state)
    before = flushed[: flushed.index(".run.json.draft")]
    assert set(before) == {second.blob.digest, "checkpoints", "metrics.jsonl"}
    flushed.clear()
    store.put([bytes([1])])  # which replaces a file that run.json names
    assert flushed[0].startswith("draft-")
