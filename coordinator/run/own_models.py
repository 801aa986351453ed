"""After the last round, has each site fine-tune the result and train alone, and scores both.

No I/O. Each stage ends in a commit, so a crash repeats only the stage that was under way.
"""

from collections.abc import Mapping, Sequence

from fedstride.common.job.schema import Job
from fedstride.common.logs import listing, log
from fedstride.common.storage.blobs import Blob
from fedstride.coordinator.rounds.requests import OwnTraining, Scoring
from fedstride.coordinator.rounds.scheduler import Scheduler, Steps
from fedstride.coordinator.run.actions import Commit, CountRounds, KeepModel
from fedstride.coordinator.run.scores import Scores
from fedstride.coordinator.run.scoring import Failure, SiteScoring
from fedstride.coordinator.run.state import Checkpoint, OwnModel, OwnModels, OwnState, RunState


class OwnModelStages:
    def __init__(self, job: Job, state: RunState, scheduler: Scheduler, result: Checkpoint) -> None:
        """Forgets what the sites made for another result, or under another job."""
        self._job, self._state, self._scheduler, self._result = job, state, scheduler, result
        self._scoring = SiteScoring(scheduler)
        self._recipe = scheduler.assignments.recipe_digest
        if not (state.own.is_of(result) and state.own.recipe == self._recipe):
            state.own = OwnState()

    def run(self) -> Steps[bool]:
        """Do the stages that are left, and say whether there were any."""
        local, result, own = self._job.local, self._result, self._state.own
        if own.is_done or not (local.finetune or local.baseline):
            return False
        own.round, own.model, own.recipe = result.round, result.model, self._recipe
        try:
            if local.finetune:
                first, members = self._job.rounds + 1, self._scheduler.roster.members
                rounds = dict.fromkeys(members, range(first, first + local.finetune))
                yield from self._stage("finetuned", OwnTraining(result.model, result.round, rounds))
            if local.baseline:
                assert self._state.model.initial
                counted: Mapping[str, Sequence[int]] = yield CountRounds(result.round)
                request = OwnTraining(self._state.model.initial, 0, counted, local.cross_site)
                yield from self._stage("alone", request)
            if local.cross_site:
                yield from self._score_across_sites(own.models["alone"].by_site)
        except Failure as failure:
            log.warning("the sites' own models are not all scored: %s", failure)
        else:
            own.is_done = not any(models.absent for models in own.models.values())
        return True

    def _stage(self, kind: str, request: OwnTraining) -> Steps[None]:
        own = self._state.own
        if not (models := own.models.get(kind)) or models.absent:
            log.info("each site %s", "trains alone" if kind == "alone" else "fine-tunes the model")
            if models:
                left = {name: request.rounds.get(name, ()) for name in models.absent}
                request = request._replace(rounds=left)
            made, absent = yield from self._train(request)
            models = own.models.setdefault(kind, OwnModels(by_site={}))
            models.by_site |= made
            models.absent = [name for name in absent if request.rounds.get(name)]
            if made:
                models.scores.are_complete, own.cross_site = False, {}
            yield Commit()
        if self._scheduler.assignments.sites_evaluate and not models.scores.are_complete:
            scoring = Scoring(request.model, request.round, models.by_site)
            models.scores = yield from self._scoring.score(scoring, Scores(), needs_quorum=True)
            yield Commit()

    def _train(self, request: OwnTraining) -> Steps[tuple[dict[str, OwnModel], list[str]]]:
        """Each site's model, and the sites that did not answer."""
        round_ = yield from self._scoring.ask(request)
        members, made = dict(self._scheduler.roster.members), {}
        for name in sorted(round_.accepted, key=members.__getitem__):
            update = round_.accepted[name]
            state = {key: Blob.from_proto(blob) for key, blob in update.state.items()}
            if "model" in state:
                made[name] = OwnModel(blob=state["model"], personal=state.get("personal"))
                if update.examples:
                    made[name].shared = yield KeepModel(round_.number, members[name])
        return made, list(round_.unanswered)

    def _score_across_sites(self, models: Mapping[str, OwnModel]) -> Steps[None]:
        table = self._state.own.cross_site
        if withheld := [name for name, model in models.items() if not model.shared]:
            text = "the cross-site table has no row for %s: a site must allow it, with %s"
            log.warning(text, listing(withheld), "--allow-cross-site")
        for name, model in models.items():
            if model.shared and name not in table:
                request = Scoring(model.shared, 0)
                scores = yield from self._scoring.score(request, Scores(), needs_quorum=True)
                table[name] = scores.by_site("test")
                yield Commit()
