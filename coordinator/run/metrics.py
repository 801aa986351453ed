"""What is recorded of each round: its lines in metrics.jsonl and sites.jsonl."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.scoring.details import Details, Point
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, Hasher, map_file

Values = dict[str, float | None]
Key = tuple[str, str]
"""Where a score comes from, and its name: ("test", "accuracy")."""


class SiteLine(BaseModel):
    """A site may have only trained in a round, or only scored the global that it produced."""

    examples: int | None = None
    seconds: float | None = None
    """From its assignment to its answer."""
    train_loss: float | None = None
    test_examples: int | None = None
    test: Values = {}


class RoundLine(BaseModel):
    round: int


class SiteLines(RoundLine):
    """One line of sites.jsonl."""

    sites: dict[str, SiteLine]


class Line(RoundLine):
    """One line of metrics.jsonl. A score that is not finite is written as null."""

    seconds: float
    workers: list[str]
    rejected: dict[str, str]
    missing: list[str]
    bytes_up: int
    bytes_down: int
    train_loss: float | None
    ages: list[int] = []
    """In asynchronous rounds, by how many rounds the global of each of `workers` was behind."""
    test: Values = {}
    test_sites: list[str] = []
    sites_by_score: dict[str, list[str]] = {}
    """Those that `test` covers, and those of each score that covers fewer."""
    test_of_global: bool = False
    """Whether `test` is of the global, where the model is an average or lies behind it."""
    holdout: Values = {}
    epsilon: float | None = None
    """Spent so far: per site or, if the job has no such privacy, per example."""
    example_epsilon: float | None = None
    """Spent per example, in a job with both kinds."""

    def summary(self) -> str:
        shown = _shown({"train loss": self.train_loss}, self.test, self.holdout, self.epsilon)
        return ", ".join([*shown, f"{len(self.workers)} updates", f"{self.seconds:.2f} s"])

    def scores(self) -> dict[Key, float]:
        """The scores that are finite."""
        found = {("holdout", name): value for name, value in self.holdout.items()}
        found |= {("test", name): value for name, value in self.test.items()}
        found |= {("train", "loss"): self.train_loss, ("privacy", "epsilon"): self.epsilon}
        found["privacy", "example_epsilon"] = self.example_epsilon
        return {key: x for key, x in found.items() if x is not None and math.isfinite(x)}

    def outcomes(self) -> dict[str, list[str]]:
        return {"counted": self.workers, "rejected": [*self.rejected], "missing": self.missing}

    def figures(self) -> dict[str, object]:
        """The line for a log, with counts in place of lists that may hold thousands of names."""
        counts = {outcome: len(names) for outcome, names in self.outcomes().items()}
        lists = {"workers", "test_sites", "sites_by_score", *counts}
        return self.model_dump(exclude=lists, exclude_defaults=True) | counts


class History(BaseModel):
    """Each file is the bytes that its blob names and then its new lines, whatever a crash left."""

    rounds: Blob = Blob.of([])
    new_rounds: list[Line] = []
    sites: Blob = Blob.of([])
    new_sites: list[SiteLines] = []


class SiteScores(BaseModel):
    """One site's part of scores.json. Masks hide its pooled scores, and leave its means."""

    examples: int = 0
    test: Values = {}
    intervals: dict[str, Point] = {}
    """Of its `test` scores."""
    alone: Values = {}
    finetuned: Values = {}


class FinalScores(BaseModel):
    """The content of scores.json: the scores of the published model."""

    round: int
    sites: list[str]
    sites_by_score: dict[str, list[str]] = {}
    """Those that `test` covers, and those of each score that covers fewer."""
    test: Values
    holdout: Values
    alone: Values = {}
    """Of each site's own model, on that site's test data."""
    finetuned: Values = {}
    """The same, of each site's fine-tuned model."""
    epsilon: float | None = None
    example_epsilon: float | None = None
    never_counted: list[str] = []
    """The sites that were asked, and of whose data the model has seen nothing."""
    task: str = ""
    """The digest of the task's code."""
    earlier_tasks: dict[int, str] = {}
    """The same of each earlier version, by the last round that it trained."""
    adapted: dict[str, str] = {}
    """The same of each site whose task differed."""
    unchecked: list[str] = []
    """The sites whose code is not known."""
    by_site: dict[str, SiteScores] = {}
    cross_site: dict[str, dict[str, Values]] = {}
    """By the site whose own model it is, and then by the site whose data it was scored on."""
    details: dict[str, Details] = {}
    """Of the pooled scores in "test", "holdout", "alone" and "finetuned"."""

    def summary(self, members: int) -> str:
        covered = [f"tested at {len(self.sites)} of {members} sites"] if self.sites else []
        text = ", ".join([*_shown({}, self.test, self.holdout, self.epsilon), *covered])
        for label, values in (("trained alone", self.alone), ("fine-tuned", self.finetuned)):
            if values:
                text += f"; {label}, {', '.join(_shown(values, {}, {}, None))}"
        return text


def _shown(first: Values, test: Values, holdout: Values, epsilon: float | None) -> list[str]:
    scores = first | {f"test {name}": value for name, value in test.items()}
    scores |= {f"holdout {name}": value for name, value in holdout.items()} | {"epsilon": epsilon}
    return [f"{name} {value:.4g}" for name, value in scores.items() if value is not None][:7]


class HistoryFile:
    """metrics.jsonl or sites.jsonl, whose digest run.json holds."""

    def __init__(self, path: Path) -> None:
        self._path, self._hasher = path, Hasher()

    def verify(self, blob: Blob) -> None:
        """Raise unless the file begins with these bytes."""
        self._hasher = Hasher()
        if blob.size and self._path.exists():
            self._hasher.add(map_file(self._path)[: blob.size])
        if self._hasher.blob() != blob:
            raise FedstrideError(
                f"{self._path} is damaged or missing. Restore it from a backup, or go on without "
                "its lines after `fedstride rollback last`."
            )

    def complete(self, blob: Blob, lines: Sequence[BaseModel]) -> Blob:
        """Make the file these bytes and then these lines, and name the result. Flushes nothing."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size < blob.size or self._hasher.blob() != blob:
            self.verify(blob)
        texts = [each.model_dump_json(exclude_defaults=True) + "\n" for each in lines]
        tail = "".join(texts).encode()
        with files.open_private(self._path, "a+b") as file:
            file.seek(blob.size)
            if file.read(len(tail) + 1) != tail:
                file.truncate(blob.size)
                file.write(tail)
        self._hasher.add(tail)
        return self._hasher.blob()

    def through(self, blob: Blob, number: int) -> Blob:
        """Name its lines up to this round's. A damaged file is set aside, and leaves none."""
        try:
            self.verify(blob)
        except FedstrideError:
            if self._path.exists():
                self._path.replace(self._path.with_suffix(".damaged"))
            return Blob.of([])
        lines, size = iter(reader := HistoryReader(self._path, RoundLine)), 0
        while size < blob.size and next(lines).round <= number:
            size = reader.offset
        return Blob.of([map_file(self._path)[:size]] if size else [])


class HistoryReader[Kind: RoundLine]:
    """Reads metrics.jsonl or sites.jsonl. Each iteration gives the rounds that are new."""

    def __init__(self, path: Path, kind: type[Kind], *, skips_damage: bool = False) -> None:
        self._path, self._kind, self._skips_damage = path, kind, skips_damage
        self.offset, self._last = 0, b""
        """Where the last line that was read ends, and its text."""
        self._round, self._has_warned = 0, False

    def __iter__(self) -> Iterator[Kind]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self.offset - len(self._last))
            if file.read(len(self._last)) != self._last:  # the file has been emptied
                self.offset, self._last = file.seek(0), b""
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):  # the coordinator is still writing it
                    return
                self.offset, self._last = self.offset + len(text), text
                if (line := self._parse(text, number)) and line.round > self._round:
                    self._round = line.round
                    yield line

    def _parse(self, text: bytes, number: int) -> Kind | None:
        with suppress(ValidationError):
            return self._kind.model_validate_json(text)
        if not self._skips_damage:
            raise FedstrideError(f"Line {number} of {self._path} is damaged.")
        if not self._has_warned:
            damage = f"{self._path} is damaged after round {self._round}"
            log.warning("%s; monitors skip what they cannot read", damage)
        self._has_warned = True
        return None
