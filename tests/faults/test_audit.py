"""What real workers record, across a kill."""

import json
import subprocess
import sys
from pathlib import Path

from fedstride.common.storage.blobs import Blob
from fedstride.worker.audit.chain import Chain
from fedstride.worker.audit.verify import verify
from fedstride.worker.folder import WorkerFolder
from tests.support import points
from tests.support.faults import Point, die

WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = sys.modules['fedstride.coordinator'] = None\n"
    "from fedstride.cli import main; main()"
)


def before_syncing_an_upload():
    def is_due(call):
        return b'"kind":"update"' in Path("a/audit.jsonl").read_bytes()

    return Point("before", Chain.sync, is_due)


def test_an_update_counts_only_after_its_entry_and_one_sent_again_is_recorded_again(fed):
    coordinator = fed.job("Net", 1, 1).coordinator(setup=die(points.before_closing, 1))
    assert fed.worker("a", setup=die(before_syncing_an_upload)).wait() < 0
    assert coordinator.status is None
    fed.worker("a")
    assert coordinator.wait() < 0
    [spooled] = (fed.state / "spool").iterdir()
    state = WorkerFolder(fed.folder / "a")
    entries = map(json.loads, state.audit.read_bytes().splitlines())
    digests = [entry["digest"] for entry in entries if entry.get("kind") == "update"]
    assert digests == [Blob.of([spooled.read_bytes()]).digest] * 2
    assert verify(state).intact
    command = [sys.executable, "-c", WITHOUT_TORCH, "audit", "--state", state.path]
    assert "2 x update" in subprocess.check_output(command, text=True)
