"""The names in a worker's state folder."""

from pathlib import Path

from fedstride.common.storage.folder import StateFolder


class WorkerFolder(StateFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "worker")
        self.identity = path / "identity.json"
        self.new_key = path / "new-key.pem"
        self.signing_key = path / "signing-key.json"
        self.globals = path / "globals"
        self.update = path / "update"
        self.budget = path / "budget.json"
        self.openings = path / "openings"
        self.audit = path / "audit.jsonl"
        self.audit_head = path / "audit.head"
        self.done = path / "done"
        self.final = path / "final.json"
        self.model = path / "model.safetensors"
        self.alone = path / "alone.safetensors"
        self.saved = path / "saved"
        self.kept_results = path / "kept-results"
        self.personal = path / "personal"
        self.run = path / "run-id"
        self.approvals = path / "approvals"

    def irreplaceable(self) -> dict[Path, bool]:
        optional = self.budget, self.openings, self.signing_key
        return {self.identity: self.globals.exists()} | dict.fromkeys(optional, False)
