"""Sites that pin each other's keys, between real processes."""

import re

from fedstride.worker.folder import WorkerFolder
from fedstride.worker.privacy.signing import SigningKey
from tests.support import study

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
