"""Extending a run, refusing to, and going back."""

import json
import struct

import pytest
from safetensors.torch import load_file

from fedstride.common.storage.blobs import Blob
from tests.support import reference
from tests.support.federation import Federation
from tests.support.reference import STRIDE


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_raising_rounds_extends_a_finished_run(fed, undisturbed):
    fed.standard_job().run("--set", "rounds=2").succeeds()
    # A run's last line has the test scores of the averaged model, and the others of the global.
    _, expected = outcome = undisturbed.outcome()
    expected[1]["test"] = fed.lines()[1]["test"]
    del expected[1]["test_of_global"]
    workers = [
        fed.command(
            "worker",
            "--task",
            fed.task,
            "--state",
            f"state/workers/site-{index}",
            "--coordinator",
            fed.advertised,
        )
        for index in range(2)
    ]
    for process in (fed.coordinator(), *workers):
        process.succeeds()
    assert fed.outcome() == outcome
    fed.run().succeeds()
    assert fed.outcome() == outcome


def test_a_change_that_cannot_continue_is_refused_by_name(fed):
    fed.job("Net", 2, 1).run().succeeds()
    before = contents(fed.state)
    fed.run("--set", "options.hidden=9").fails("tensor 0.bias is float32 [9]", "in this job")
    fed.run("--set", "seed=1").fails("seed is 1 in this job, but 0 in that run")
    fed.run("--set", "rounds=1").fails("rounds is 1, but that run has finished 2")
    assert contents(fed.state) == before
    changed = fed.run("--set", "rounds=3", "--set", "local.lr=0.01").succeeds()
    assert "from round 3 on, local.lr is 0.01, not 0.05" in changed.stderr


def test_the_best_and_the_latest_checkpoints_are_kept(fed):
    # One site drives the model past its target and back, so an early round is the best.
    local = {"batch_size": 4, "lr": 0.05}
    expected = reference.globals_of([[0]] * 12, [4], momentum=0.95, **local)
    best = min(range(1, 13), key=lambda t: reference.loss(expected[t], 0))
    fed.job(
        "ScoredBowl", 12, 1, local=local, algorithm=STRIDE | {"momentum": 0.95}
    ).run().succeeds()
    assert best < 8 and fed.status().checkpoints == [best, 8, 9, 10, 11, 12]
    assert len(list((fed.state / "checkpoints").iterdir())) == 6 + 2  # frozen tensors and source
    fed.admin("export", "best", "--out", "best.safetensors").succeeds()
    assert load_file(fed.folder / "best.safetensors")["w"].tolist() == pytest.approx(expected[best])
    fed.admin("rollback", 1).fails("no checkpoint of round 1", "8, 9, 10, 11, 12")


def test_after_a_rollback_no_abandoned_anchor_is_used(fed):
    local = {"batch_size": 4, "lr": 0.1}
    fed.job("ScoredBowl", 5, 1, local=local, algorithm=STRIDE).run().succeeds()
    kept, old = fed.lines()[:3], reference.globals_of([[0]] * 3, [4], **local)[3]
    fed.admin("rollback", 3).succeeds()
    assert fed.lines() == kept and fed.model()["w"].tolist() == pytest.approx(old)
    assert (fed.status().state, fed.status().round) == ("stopped", 3)
    fed.run().succeeds()
    # As if a new run had started there: the distance to the target shrinks by the same factors.
    fresh = reference.globals_of([[0]] * 2, [4], **local)[2][1]
    expected = [c + (w - c) * fresh for w, c in zip(old, reference.target(0), strict=True)]
    assert fed.model()["w"].tolist() == pytest.approx(expected, abs=1e-9)
    assert [line["round"] for line in fed.lines()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("harm", ["damaged", "from another run", "lost", "lost on both sides"])
def test_a_bad_anchor_is_downloaded_again_or_left_out(fed, tmp_path, harm):
    fed.job("Bowl", 1, 1, local={"lr": 0.5}, algorithm=STRIDE).run().succeeds()
    anchor = fed.state / "workers/site-0/globals" / Blob.of([struct.pack("<3d", 1, 1, 1)]).digest
    if harm == "damaged":
        anchor.write_bytes(b"\1" + anchor.read_bytes()[1:])
    else:
        anchor.unlink()
    if harm == "from another run":
        with Federation(tmp_path / "other") as other:
            other.job("Bowl", 3, 1).run().succeeds()
        for foreign in (other.state / "workers" / "site-0" / "globals").iterdir():
            foreign.rename(anchor.with_name(foreign.name))
    if is_gone := harm == "lost on both sides":
        (fed.state / "checkpoints" / anchor.name).write_bytes(bytes(24))
    stderr = fed.run("--set", "rounds=2").succeeds().stderr
    assert ("anchor is damaged or missing" in stderr) == is_gone
    plain = [1, 0.25, 0.625]  # after two steps. The momentum adds 0.8 of the way from the anchor.
    expected = [w + (not is_gone) * 0.8 * (w - 1) for w in plain]
    assert fed.model()["w"].tolist() == pytest.approx(expected)


def test_a_damaged_checkpoint_is_named_and_can_be_left_behind(fed):
    fed.job("Bowl", 3, 1).run().succeeds()
    head = json.loads((fed.state / "run.json").read_text())["model"]["checkpoints"][-1]["blob"][
        "digest"
    ]
    (fed.state / "checkpoints" / head).write_bytes(bytes(24))
    fed.run().fails("the checkpoint of round 3, is damaged", "fedstride rollback")
    fed.admin("rollback", 2).succeeds()
    fed.run().succeeds()
    assert [line["round"] for line in fed.lines()] == [1, 2, 3]


def test_a_newer_format_is_left_alone(fed):
    fed.job("Bowl", 1, 1).invite("a")
    (fed.state / "fedstride.json").write_text('{"role": "coordinator", "format": 3}')
    fed.run().fails("has format 3, and this fedstride reads up to format 2")


def test_a_run_that_never_finished_a_round_gives_way_to_a_mended_task(fed):
    fed.job("Broken", 1, 2).run().fails("FileNotFoundError", traceback=True)
    assert "starting afresh" in fed.job("Bowl", 1, 2).run().succeeds().stderr
    fed.job("Bowl", 2, 1).run().fails("more than workers.count = 1")
