"""The names in a coordinator's state folder."""

from pathlib import Path

from fedstride.common.state import StateFolder


class CoordinatorState(StateFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "coordinator")
        self.authority = path / "authority.json"
        self.address = path / "address.json"
        self.sites = path / "sites.json"
        self.progress = path / "run.json"
        self.manifest = path / "manifest.pb"
        self.checkpoints = path / "checkpoints"
        self.spool = path / "spool"
        self.metrics = path / "metrics.jsonl"
        self.site_metrics = path / "sites.jsonl"
        self.model = path / "model.safetensors"
        self.saved = path / "saved"
        self.status = path / "status.json"
        self.simulated = path / "simulated"
