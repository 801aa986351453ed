"""What fedstride's own tasks can do beyond a user's, and how any task takes part in an analysis."""

from pathlib import Path
from typing import Any

from fedstride.common.analysis.columns import Keys
from fedstride.common.analysis.description import Description
from fedstride.common.analysis.questions import Asking, Findings, Fit, Question, Sums
from fedstride.common.errors import SharedError
from fedstride.common.job.schema import Job, Recipe
from fedstride.common.site import Site
from fedstride.common.tensors.dtypes import Array
from fedstride.common.training.task import Task, overrides


class BuiltInTask(Task):
    """These are no part of `Task`, so that they can change, and clash with no user's names."""

    keys = Keys()
    label: str | None = None
    """The described column that is to be predicted."""
    fitted: dict[str, Any] = {}  # noqa: RUF012
    """What `fit` found. It is set before `model` is called, as `description` is."""

    def needs_description(self) -> bool:
        """Whether it needs one in order to train."""
        return False

    def job_defaults(self, job: Job, folder: Path) -> dict[str, Any]:
        """Nested keys for a job that does not set them. It may also refuse the job."""
        return {}

    def default_scores(self) -> list[str]:
        """The pooled scores of a job that names none. They may depend on the description."""
        return []

    def persons(self, site: Site) -> Array | None:
        """The person of each described row, numbered from 0."""
        return None

    def fit(self, description: Description) -> Asking[Fit | None]:
        """On the coordinator, after the description: check it, and ask any further questions."""
        yield from ()
        return None

    def answer(self, site: Site, question: Question, floor: int) -> Sums:
        """At a site: answer a question of `fit`."""
        raise SharedError(f"The task cannot answer a question of the kind {question.kind!r:.40}.")


def is_described(task: Task, job: Job) -> bool:
    """Whether the job begins with a description of the sites' data."""
    if not isinstance(task, BuiltInTask):
        return overrides(task, "describe")
    return task.needs_description() or is_only_described(job)


def is_only_described(job: Job) -> bool:
    return not (job.rounds or job.weights)


def give_findings(task: Task, findings: Findings) -> None:
    task.description = findings.description
    if isinstance(task, BuiltInTask):
        task.fitted = findings.fitted


def scores_of(task: Task, recipe: Recipe) -> list[str]:
    if recipe.scores or recipe.privacy.is_differential or not isinstance(task, BuiltInTask):
        return recipe.scores
    return task.default_scores()
