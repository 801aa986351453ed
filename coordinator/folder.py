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
        self.jobs = path / "jobs.json"
        self.description = path / "description.json"
        self.fit_results = [path / name for name in ("coefficients.csv", "fit.json")]

    def result(self) -> str:
        """Says where a finished job's result is."""
        if self.description.exists() and not self.model.exists():
            return f"the description is {self.description}"
        return f"the model is {self.model}"

    @property
    def runs(self) -> Path:
        """A standing coordinator's jobs each have a state folder in here."""
        return self.path / "runs"

    @property
    def snapshot(self) -> Path:
        """The files of a submitted job."""
        return self.path / "job"

    @property
    def federation(self) -> CoordinatorFolder:
        """The folder that holds its authority and sites: its standing coordinator's, or itself."""
        above = CoordinatorFolder((path := self.path.resolve()).parent.parent)
        is_submitted = path.parent == above.runs and above.jobs.exists() and self.snapshot.exists()
        return above if is_submitted else self

    def run_folder(self, name: str) -> CoordinatorFolder:
        return CoordinatorFolder(self.runs / name)

    def irreplaceable(self) -> dict[Path, bool]:
        has_served = self.address.exists() and not self.simulated.exists()
        has_sites = has_served and self._has_rounds()
        return {self.authority: has_served, self.sites: has_sites, self.jobs: False}

    def _has_rounds(self) -> bool:
        return self.metrics.exists() and self.metrics.stat().st_size > 0

    def claim(self, *, simulated: bool) -> None:
        """Real workers keep their own anchors and a simulation keeps them here, so never both."""
        if self.jobs.exists() or self.federation is not self:
            raise FedstrideError(
                f"{self.path} belongs to a standing coordinator. Use `fedstride submit`, or "
                "another --state folder."
            )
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
