"""Runs the coordinator's half of a job's questions, and writes what they have found."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedstride.common.analysis.columns import Keys
from fedstride.common.analysis.description import describe
from fedstride.common.analysis.questions import Answers, Asking, Findings, Sums, from_tally
from fedstride.common.errors import FedstrideError, Halted
from fedstride.common.logs import listing, log
from fedstride.common.scoring.tally import Tally, word_count
from fedstride.common.storage import files
from fedstride.coordinator.aggregation.pooling import unmasked
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.run.actions import Measure
from fedstride.coordinator.run.task_host import TaskHost

_MOST_FLAGS = 20  # in the log


class Analyser:
    def __init__(self, host: TaskHost, folder: CoordinatorFolder) -> None:
        if host.job.privacy.is_differential:
            raise FedstrideError(
                "This job begins with a description of the sites' data, which differential "
                "privacy does not cover. For a table, give options.columns; for a task of your "
                "own, remove describe()."
            )
        self._host, self._job, self._folder = host, host.job, folder
        self._questions = self._ask()
        self.findings: Findings | None = None
        self.summary = ""

    def step(self, action: Measure | None, masked: Sequence[Path]) -> bytes | None:
        """Take in the answers to the last question. Returns the next, if there is one."""
        try:
            answers = self._answers(action, masked) if action else None
            question = self._questions.send(answers) if answers else next(self._questions)
        except StopIteration:
            return None
        except FedstrideError as error:  # so that the sites learn that the job is over
            raise Halted("its analysis cannot go on", str(error)) from None
        return question.model_dump_json().encode()

    def _ask(self) -> Asking[None]:
        task, built_in, folder = self._host.task, self._host.built_in, self._folder
        for stale in (folder.description, folder.model, folder.scores, *folder.fit_results):
            stale.unlink(missing_ok=True)
        keys, label = (built_in.keys, built_in.label) if built_in else (Keys(), None)
        description = yield from describe(keys, label)
        content = description.model_dump_json(indent=1, exclude_defaults=True) + "\n"
        files.write_file(folder.description, content.encode())
        log.info("%d columns are described in %s", len(description.pooled), folder.description)
        if description.left_out:
            log.warning("left out, as a site's log explains: %s", listing(description.left_out))
        for flag in description.flags[:_MOST_FLAGS]:
            log.warning("%s%s: %s", flag.column, f" at {flag.site}" * bool(flag.site), flag.text)
        task.description = description.model_dump(exclude_defaults=True)["pooled"]
        fit = yield from self._host.fit(description)
        for name, result in fit.files.items() if fit else ():
            files.write_file(folder.path / name, result)
        self.summary = fit.summary if fit else ""
        self.findings = Findings(
            description=task.description,
            fitted=fit.fitted if fit else {},
            is_portable=not built_in,
        )

    def _answers(self, action: Measure, masked: Sequence[Path]) -> Answers:
        reports = action.reports
        layout = next(iter(reports.values())).tally.layout

        def tallies() -> Iterator[tuple[str, Tally]]:
            for name, report in reports.items():
                try:
                    yield name, Tally.unpack(layout, report.tally.words)
                except ValueError:
                    raise FedstrideError(f"the answer of {name} is malformed") from None

        def by_site() -> Iterator[tuple[str, Sums]]:
            is_hidden = self._job.privacy.secure_aggregation  # in a simulation too
            return ((name, from_tally(tally)) for name, tally in (() if is_hidden else tallies()))

        if masked:
            return Answers(
                from_tally(unmasked(layout, masked, action.residue)), len(reports), by_site
            )
        words = sum((tally.words for _, tally in tallies()), np.zeros(word_count(layout), np.int64))
        return Answers(from_tally(Tally(layout, words)), len(reports), by_site)
