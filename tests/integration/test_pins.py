"""Sites that pin each other's keys, between real processes."""

import os
import re

import pytest

import fedstride
from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.signing import SigningKey, line_of
from tests.support import scripts, study

MASKED = {"privacy": {"secure_aggregation": True}}


def test_a_study_in_which_only_some_sites_pin(fed):
    """One site pins, one only signs, and one has no key. Each has state that only it holds."""
    fed.tasks = study.__file__
    local = {"personal": ["1.*"], "baseline": True}
    fed.job("Clinics", 2, 3, local=local, **MASKED)
    (job := fed.folder / "job.toml").write_text(job.read_text() + '\nscores = ["auroc"]')
    (fed.folder / "peers").write_text(fed.command("key", "--state", "site-1").succeeds().stdout)
    SigningKey.read_or_make(WorkerFolder(fed.folder / "site-0"))
    coordinator, pinning = fed.coordinator(), fed.worker("site-0", "--peers", "peers")
    for process in (fed.worker("site-1"), fed.worker("site-2", "--min-peers=3"), pinning):
        assert "does without" not in process.succeeds().stderr  # its anchor or personal tensors
    assert re.search(r"trained alone, accuracy [\d.]+, auroc", coordinator.succeeds().stderr)
    assert [len(line["workers"]) for line in fed.lines()] == [3, 3]
    assert all("auroc" in line["test"] for line in fed.lines())


def test_a_refusal_names_its_cause_at_both_ends(fed):
    coordinator = fed.job("Line", 1, 2, **MASKED).coordinator()
    site, _ = fed.worker("site-0", "--min-peers=3"), fed.worker("site-1")
    cause = "its owner requires 3 sites in a sum, and this one has 2"
    coordinator.fails(f"site-0 ({cause})")
    site.fails(f"this site refuses the sum: {cause}")


def test_a_script_pins_by_argument_or_by_variable(fed, monkeypatch):
    keys = [SigningKey.read_or_make(WorkerFolder(fed.folder / f"site-{i}")) for i in range(2)]
    (peers := fed.folder / "peers").write_text(line_of(keys[1].public))
    model, optimizer, _ = scripts.climber()
    options = {"examples": 1, "steps": 1, "state": fed.folder / "site-0"}
    monkeypatch.setenv("FEDSTRIDE_MIN_PEERS", "1")
    with pytest.raises(fedstride.FedstrideError, match="from 2 to 1000, not '1'"):
        fedstride.join(model, optimizer, **options)
    scripts.weights_job(fed, model, 1, 2, **MASKED).coordinator()
    with pytest.raises(fedstride.FedstrideError, match=r"sums of 3 or more .* makes 2"):
        next(
            fedstride.join(
                model, optimizer, **options | scripts.site(fed), peers=peers, min_peers=3
            )
        )

    monkeypatch.setenv("FEDSTRIDE_MIN_PEERS", "2")
    monkeypatch.setenv("FEDSTRIDE_PEERS", str(peers))
    other = scripts.start(fed, "site-1", _climb_without_pins)
    scripts.climb(fed)
    other.succeeds()
    assert fed.lines()[0]["workers"] == ["site-0", "site-1"]
    assert any((fed.folder / "site-0" / "globals").glob("*.agreed"))


def _climb_without_pins():
    model, optimizer, step = scripts.climber()
    os.environ.pop("FEDSTRIDE_PEERS", None)
    for _ in fedstride.join(model, optimizer, examples=1, steps=1):
        step()
