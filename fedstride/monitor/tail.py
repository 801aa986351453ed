"""Follows metrics.jsonl as it grows."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from fedstride.common.logs import log
from fedstride.coordinator.run.metrics import Line


class Tail:
    """Each iteration gives the rounds that are new since the last. Damaged lines are skipped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset, self._last = 0, b""
        """Where the last line that was read ends, and its text."""
        self._round, self._has_warned = 0, False

    def __iter__(self) -> Iterator[Line]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:  # its owner has emptied it
                self._offset, self._last = file.seek(0), b""
            for text in file:
                if not text.endswith(b"\n"):  # the rest is on its way
                    return
                line = self._parse(text)
                self._offset, self._last = self._offset + len(text), text
                if line and line.round > self._round:
                    self._round = line.round
                    yield line

    def _parse(self, text: bytes) -> Line | None:
        try:
            return Line.model_validate_json(text)
        except ValidationError:
            if not self._has_warned:
                log.warning(
                    "%s is damaged after round %d; monitors skip what they cannot read",
                    self._path,
                    self._round,
                )
            self._has_warned = True
            return None
