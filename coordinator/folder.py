"""The names in a coordinator's state folder."""

from pathlib import Path

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.folder import StateFolder


class CoordinatorFolder(StateFolder):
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
        self.scores = path / "scores.json"
        self.saved = path / "saved"
        self.status = path / "status.json"
        self.simulated = path / "simulated"

    def irreplaceable(self) -> dict[Path, bool]:
        has_served = self.address.exists() and not self.simulated.exists()
        return {self.authority: has_served, self.sites: has_served and self._has_rounds()}

    def _has_rounds(self) -> bool:
        return self.metrics.exists() and self.metrics.stat().st_size > 0

    def claim(self, *, simulated: bool) -> None:
        """Real workers keep their own anchors and a simulation keeps them here, so never both."""
        if not (self.progress.exists() or self._has_rounds()):
            self.simulated.unlink(missing_ok=True)
            if simulated:
                files.write_file(self.simulated, b"")
            return
        if not (self.simulated.exists() or self.authority.exists()):  # real workers need one
            files.write_file(self.simulated, b"")
        if simulated != self.simulated.exists():
            held = "a run with real workers" if simulated else "a simulation"
            raise FedstrideError(
                f"{self.path} holds {held}, which this command cannot continue. Use another "
                "--state folder."
            )
