"""The names in a coordinator's state folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.common.storage.folder import FORMAT, StateFolder, forget, remember
from fedstride.coordinator.membership import site_table


class CoordinatorFolder(StateFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "coordinator")
        self.authority = path / "authority.json"
        self.address = path / "address.json"
        self.sites = path / "sites.db"
        self.format_1_sites = path / "sites.json"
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
        has_list = has_served and self._has_rounds() and not self.sites.exists()
        sites = {self.sites: False, self.format_1_sites: has_list}
        return {self.authority: has_served, **sites, self.jobs: False}

    @contextmanager
    def locked(self) -> Iterator[None]:
        with super().locked():
            if self.sites.exists():
                with site_table.transaction(self.sites) as table:
                    table.all()  # so that damage is found before anything is written
            if self.format_1_sites.exists():
                self._migrate_sites()
            yield

    def migrate(self) -> None:
        """Move to the present format, for a command that edits the sites.

        That takes the lock, since a coordinator of the first version would lose its list.
        """
        if self._is_outdated():
            try:
                with self.locked():
                    pass
            except FedstrideError:
                if self._is_outdated():  # or else a coordinator has started, and done it
                    raise

    def _is_outdated(self) -> bool:
        return self.format() < FORMAT or self.format_1_sites.exists()

    def _migrate_sites(self) -> None:
        """Move sites.json into the database. After a crash at any step, it can be done again."""
        with self.editing():
            if not self.sites.exists():
                site_table.create(self.sites, site_table.read_format_1(self.format_1_sites))
            remember(self.sites)
            forget(self.format_1_sites)
            self.format_1_sites.unlink()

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
