"""The tasks that a site offers, and which of them a job may run. Its owner alone decides that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedstride.common import limits
from fedstride.common.errors import FedstrideError, SharedError
from fedstride.common.job.source import code_of
from fedstride.common.logs import log
from fedstride.common.site import Site
from fedstride.common.training.devices import DeviceChoice
from fedstride.common.training.task import Task
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.analysis import AnalysisSession
from fedstride.worker.training.session import Session
from fedstride.worker.training.task_session import Host, TaskSession


class Offer(NamedTuple):
    """A task, and the data that it is given."""

    host: Host
    data: Path | None = None


class Choice(NamedTuple):
    offer: Offer
    code: pb.Code
    approval: str = ""
    """The digest that the site's owner approved, if they are asked."""


@dataclass
class SiteTasks:
    offers: Sequence[Offer]
    is_adapted: bool = False
    """Whether a task may differ from the job's."""
    floor: int = limits.FLOOR
    """The fewest rows or people behind any cell of a description."""
    _loaded: dict[Offer, tuple[pb.Code, type[Task], DeviceChoice]] = field(default_factory=dict)

    def check(self, *, imports: bool) -> None:
        """Fail now on a wrong path, and not when a job comes."""
        for offer in self.offers:
            if offer.data and not offer.data.exists():
                raise FedstrideError(f"The data {offer.data} does not exist.")
            if imports and offer.host.task:
                self._load(offer, self._code(offer))
            elif offer.host.task:
                self._code(offer)

    def find(self, wanted: pb.Code) -> Choice | None:
        """The offer with the job's code, or else the adapted one that stands for it."""
        choices = [Choice(x, self._code(x)) for x in self.offers if x.host.task]
        if same := [each for each in choices if _is_same(each.code, wanted)]:
            return same[0]
        if self.is_adapted or not wanted.digest:  # a job for scripts names no task
            named = [each for each in choices if each.code.name == wanted.name]
            if len(candidates := named or choices) == 1:
                if wanted.digest:
                    log.warning("this site's task differs from the job's, as --adapted allows")
                return candidates[0]
        return None

    def choose(self, run_info: pb.RunInfo) -> Choice:
        if choice := self.find(wanted := run_info.task):
            return choice
        site, codes = run_info.site.name, [self._code(offer) for offer in self.offers]
        if not wanted.digest:
            raise SharedError(f"The job names no task, and {site} offers several.")
        if not (own := next((code for code in codes if code.name == wanted.name), None)):
            raise SharedError(
                f"The job's task is {wanted.name:.80}, which {site} does not offer. Pass it to the "
                "worker with --task, or pass --adapted if another stands for it."
            )
        what = "algorithm" if own.digest == wanted.digest else f"task {own.name}"
        raise SharedError(
            f"The {what} of {site} differs from the job's. Give the site the job's files, or pass "
            "--adapted to its worker if the difference is meant."
        )

    def open_session(self, choice: Choice, run_info: pb.RunInfo) -> Session:
        _, task_class, device = self._load(choice.offer, choice.code)
        site = Site(run_info.site.name, choice.offer.data, run_info.site.index, run_info.site.count)
        if run_info.describes and not run_info.findings:
            return AnalysisSession(run_info, task_class, site, self.floor)
        session = TaskSession(run_info, task_class, device)
        session.take_site(site)
        return session

    def _code(self, offer: Offer) -> pb.Code:
        """Of what this process has imported, or else of the files as they are now."""
        if offer in self._loaded:
            return self._loaded[offer][0]
        return code_of(offer.host.task, offer.host.algorithm, offer.host.folder)

    def _load(self, offer: Offer, code: pb.Code) -> tuple[pb.Code, type[Task], DeviceChoice]:
        if offer not in self._loaded:
            self._loaded[offer] = code, *offer.host.prepare()
        return self._loaded[offer]


def _is_same(own: pb.Code, wanted: pb.Code) -> bool:
    """An algorithm that the task's file imports has no digest of its own."""
    algorithms = {own.algorithm, wanted.algorithm} - {""}
    return own.digest == wanted.digest and len(algorithms) < 2
