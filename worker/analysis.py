"""Answers a job's questions about the site's data, before there is any model."""

from functools import cached_property

from torch import nn

from fedstride.common.analysis.columns import Keys, SiteColumns
from fedstride.common.analysis.questions import Question, to_tally
from fedstride.common.errors import SharedError, users_code
from fedstride.common.job.schema import Recipe
from fedstride.common.site import Site
from fedstride.common.training.built_in import BuiltInTask
from fedstride.common.training.loading import make_task, seed_everything
from fedstride.common.training.task import Task
from fedstride.common.training.weights import Weights
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.training.hooks import AlgorithmHooks, Check, Inputs
from fedstride.worker.training.session import LocalTrainer, Session, read_recipe


class Analyst:
    """One site's answers. No cell under its owner's `floor` is among them."""

    def __init__(self, task: Task, recipe: Recipe, site: Site, floor: int) -> None:
        if recipe.privacy.is_differential:
            raise SharedError("Differential privacy does not cover a description of the data.")
        self._task, self._seed, self._site, self._floor = task, recipe.seed, site, floor

    @users_code()
    def report(self, assignment: pb.Assignment) -> pb.Update:
        task, question = self._task, Question.model_validate_json(assignment.question)
        if (sums := self._columns.answer(question)) is None:
            if not isinstance(task, BuiltInTask):
                raise SharedError(f"This worker cannot answer a question of {question.kind!r:.40}.")
            sums = task.answer(self._site, question, self._floor)
        tally = to_tally(sums)
        answer = pb.Tally(layout=tally.layout, words=tally.pack())
        return pb.Update(round_id=assignment.round_id, test_examples=1, tally=answer)

    @cached_property
    def _columns(self) -> SiteColumns:
        task, site = self._task, self._site
        seed_everything(self._seed, "data", site.index)
        columns = task.describe(site)
        if isinstance(task, BuiltInTask):
            return SiteColumns(columns, task.persons(site), self._floor, task.keys)
        return SiteColumns(columns, None, self._floor, Keys())


class AnalysisSession(Session):
    """A session with an empty model, so that its answers pass the same filters as scores do."""

    def __init__(
        self, run_info: pb.RunInfo, task_class: type[Task], site: Site, floor: int
    ) -> None:
        recipe = read_recipe(run_info)
        self._analyst = Analyst(make_task(task_class, recipe), recipe, site, floor)
        super().__init__(run_info, Weights(nn.Module()))
        self.trainer = _Answering(self._analyst, self.weights.manifest.digest)


class _Answering(LocalTrainer):
    def __init__(self, analyst: Analyst, manifest_digest: str) -> None:
        self._analyst, self._manifest_digest = analyst, manifest_digest

    def work(
        self, assignment: pb.Assignment, inputs: Inputs, hooks: AlgorithmHooks, check: Check
    ) -> pb.Update:
        report = self._analyst.report(assignment)
        report.manifest_digest = self._manifest_digest
        return report
