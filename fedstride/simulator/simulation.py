"""Puts a simulation together, and drives its run with sites that are always up and never late."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedstride.common import limits
from fedstride.common.errors import FedstrideError, describe, users_code
from fedstride.common.job.schema import Job
from fedstride.common.loading import import_algorithm
from fedstride.common.logs import log
from fedstride.common.site import Site
from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, map_file
from fedstride.common.training.devices import DeviceChoice
from fedstride.common.training.loading import find_task, make_task
from fedstride.coordinator.rounds.round import Wait
from fedstride.coordinator.rounds.scheduler import TICK
from fedstride.coordinator.run.actions import AddNoise, Aggregate, Notify, Spooled, Withdraw
from fedstride.coordinator.run.analysis import AnalysisRun
from fedstride.coordinator.run.executor import Executor
from fedstride.coordinator.run.job_code import JobCode
from fedstride.coordinator.run.state import Member
from fedstride.coordinator.status import State
from fedstride.coordinator.status_writer import snapshot
from fedstride.launch import Launch, processes
from fedstride.monitor.watching import watching
from fedstride.proto import federation_pb2 as pb
from fedstride.simulator.clock import Speeds, VirtualClock
from fedstride.simulator.pool import InlinePool, Pool, ProcessPool
from fedstride.simulator.site_results import write_site_results
from fedstride.simulator.site_runner import Answer, SiteWork
from fedstride.worker.algorithms import imported_algorithm
from fedstride.worker.analysis import Analyst
from fedstride.worker.storage.store import find_inputs
from fedstride.worker.training.task_session import Host


def simulate_job(launch: Launch, runners: int | None, ray: str | None, speeds: Speeds) -> None:
    state, monitors, due = launch.state, launch.monitors, 0.0
    # The monitors start after the runners, since they may start threads.
    with (
        open_simulation(launch, runners, ray, speeds) as simulation,
        watching(state, monitors) as watch,
    ):

        def report(stage: State, error: str = "") -> None:
            status = snapshot(simulation.run, stage, error)
            files.write_record(state.status, status, durable=False)
            watch(status)

        report("running")
        try:
            for _ in simulation.rounds():
                if time.monotonic() > due:
                    report("running")
                    due = time.monotonic() + TICK
        except (Exception, SystemExit) as error:
            with suppress(OSError):  # the failure may be of this very disk
                why = "A site failed." if isinstance(error, SystemExit) else describe(error)
                report("failed", why)
            raise
        report("done")
    log.info("done: %s", state.result())


@contextmanager
def open_simulation(
    launch: Launch, runners: int | None, ray: str | None, speeds: Speeds | None = None
) -> Iterator[Simulation]:
    """`runners` is how many sites train at once, and `ray` is the address of a cluster."""
    job, folder, state, device, threads, _ = launch
    job.require_task("simulate")
    data = job.workers.data_paths(folder)
    (speeds := speeds or Speeds()).check(job.workers.count)
    state.create()
    with state.locked():
        state.claim(simulated=True)
        threads = threads or processes.threads_each(job.workers)
        host = Host(job.task, folder, device, threads, job.algorithm.name)
        size = min(job.workers.chosen, runners or job.workers.chosen)
        if size > 1 and not (runners or ray):  # one runner for each GPU
            gpus = processes.usable_gpus(DeviceChoice(device.lower()))
            size = min(size, gpus or max(1, processes.cores() // threads))
        with _open_pool(host, size, state.path, ray) as pool:
            anchored = _is_anchored(job, folder)
            code = JobCode(job, folder, state, device, threads)
            yield Simulation(
                Executor(state, code, keeps_anchors=anchored), pool, data, folder, speeds
            )


@users_code()
def _is_anchored(job: Job, folder: Path) -> bool:
    find_task(job.task, folder)  # whose file may be what imports the algorithm
    import_algorithm(job.algorithm.name, folder)
    return imported_algorithm(job.algorithm)().anchored


@contextmanager
def _open_pool(host: Host, size: int, state: Path, ray: str | None) -> Iterator[Pool]:
    if ray:
        from fedstride.simulator.ray_pool import RayPool

        with RayPool(host, state, ray, size) as pool:
            yield pool
    elif size == 1:
        yield InlinePool(host)
    else:
        with processes.ending_children():
            yield ProcessPool(host, size)


class Simulation:
    def __init__(
        self, executor: Executor, pool: Pool, data: list[Path], folder: Path, speeds: Speeds
    ) -> None:
        self._pool, self._data, self._folder = pool, data, folder
        self._speeds, self._clock = speeds, VirtualClock(speeds)
        self._open(executor)

    def _open(self, executor: Executor) -> None:
        self._executor, self._analysts = executor, dict[str, Analyst]()
        executor.also_kept = self._clock.site_state
        self.run, self._scheduler = executor.run, executor.run.scheduler
        count, roster = self.run.job.workers.count, self._scheduler.roster
        if len(roster.members) > count:
            raise FedstrideError(
                f"The run in {executor.store.folder.path} has more than workers.count = {count} "
                "sites. Use another --state folder for a new run."
            )
        for index, name in enumerate(self.run.job.workers.names()):
            roster.join(name, index, now=0)
        self._unchecked = set(self.run.state.site_blobs(anchored=executor.keeps_anchors))
        """The sites' files that an earlier process left."""
        if not isinstance(self.run, AnalysisRun):
            self._pool.open_session(self._scheduler.assignments.run_info("", 0).SerializeToString())

    def rounds(self) -> Iterator[None]:
        """Drive the run to its end, and yield after each round."""
        yield from self._stage()
        while self.run.has_next_stage:
            self._open(self._executor.next_stage())
            yield from self._stage()

    def _stage(self) -> Iterator[None]:
        outcome, finished = None, self.run.state.round
        while action := self.run.advance(self._time(), outcome):
            outcome = None
            match action:
                case Wait():
                    if finished != (finished := self.run.state.round):
                        yield
                    self._answer()
                case Notify() | Withdraw():
                    pass
                case _:
                    if isinstance(action, (AddNoise, Aggregate)):
                        self._encode_unmasked(action.updates)
                    outcome = self._executor.perform(action)

    def _answer(self) -> None:
        scheduler = self._scheduler
        if scheduler.end is not None:
            if scheduler.end.HasField("result"):
                self._pool.verify()
                write_site_results(self._executor, self._find)
            scheduler.roster.dismissed.update(scheduler.roster.members)
            return
        assert scheduler.round and scheduler.round.unanswered
        if isinstance(self.run, AnalysisRun):
            for name in scheduler.round.unanswered:
                self._answer_question(name)
            return
        workers, clock = self.run.job.workers, self._clock
        if not (self._speeds.step_seconds or workers.buffer):
            for work, answer in self._pool.run([*map(self._site_work, scheduler.round.unanswered)]):
                self._receive(work.site.name, answer)
            return
        asked = {name: scheduler.directive(name).assignment for name in scheduler.round.unanswered}
        if new := [self._site_work(x) for x in asked if not clock.has_started(x, asked[x])]:
            for work, answer in sorted(self._pool.run(new), key=lambda pair: pair[0].site.index):
                clock.add(work, answer)
        if arrival := clock.advance(TICK if workers.deadline else math.inf):
            self._receive(arrival[0].site.name, arrival[1])

    def _time(self) -> float:
        return self._clock.now if self._speeds.step_seconds else time.monotonic()

    def _answer_question(self, name: str) -> None:
        """In this process, since the answers need no model."""
        scheduler, job = self._scheduler, self.run.job
        if name not in self._analysts:
            task = make_task(find_task(job.task, self._folder), job)
            self._analysts[name] = Analyst(task, job, self._site(name), limits.FLOOR)
        report = self._analysts[name].report(scheduler.directive(name).assignment)
        report.manifest_digest = scheduler.assignments.manifest.digest
        if not scheduler.offer(name, report):
            scheduler.accept(name, report)

    def _site(self, name: str) -> Site:
        index = self._scheduler.roster.members[name]
        data = self._data[index] if self._data else None
        return Site(name, data, index, self.run.job.workers.count)

    def _site_work(self, name: str) -> SiteWork:
        store, member = self._executor.store, self._member(name)
        assignment, index = self._scheduler.directive(name).assignment, member.index
        self._scheduler.note_download(_download_size(assignment))
        if not self._executor.keeps_anchors:
            assignment.anchor.ClearField("blob")
        start = store.path(Blob.from_proto(assignment.start))
        return SiteWork(
            self._site(name),
            assignment.SerializeToString(),
            find_inputs(assignment, start, store.path, self._find),
            store.path(self.run.state.model.frozen),
            self._executor.spool.path(assignment.round_id.round, index),
            store.folder.checkpoints,
            member.ledger,
            self._speeds.of(index),
        )

    def _member(self, name: str) -> Member:
        """The site's record, or a blank one if it is new and only asked for scores."""
        index = self._scheduler.roster.members[name]
        return self.run.state.members.sites.get(name) or Member(index=index)

    def _find(self, blob: Blob) -> Path | None:
        path = self._executor.store.path(blob)
        if blob in self._unchecked and not blob.is_at(path):
            return None
        self._unchecked.discard(blob)
        return path

    def _receive(self, name: str, answer: Answer) -> None:
        scheduler, first = self._scheduler, pb.UploadPart.FromString(answer.first)
        assert scheduler.round
        self._member(name).ledger, update = answer.ledger, first.update
        if first.HasField("refusal"):
            scheduler.refuse(name, first.refusal)
        elif not scheduler.offer(name, update):
            scheduler.round.bytes_up += scheduler.assignments.update_size * bool(update.examples)
            if answer.defect:
                scheduler.reject(name, answer.defect, update)
            else:
                scheduler.accept(name, update, answer.move)
                scheduler.round.seconds[name] = answer.seconds

    def _encode_unmasked(self, updates: object) -> None:
        """Encode a secure sum's updates as workers do, but with no masks, which cancel exactly."""
        spool, sums = self._executor.spool, self._scheduler.assignments.sums
        if isinstance(updates, Spooled) and spool.fixed_point:
            start = self._executor.store.path(self.run.state.model.head.blob)
            for index, share in updates.shares.items():
                path = spool.path(updates.number, index)
                words = b"".join(spool.fixed_point.encode(start, [map_file(path)], share, [], sums))
                files.write_file(path, words, durable=False)


def _download_size(assignment: pb.Assignment) -> int:
    """What a worker would fetch, whose newest global is its anchor."""
    size, deltas = assignment.start.size, assignment.deltas
    for index, delta in enumerate(deltas):
        if delta.base == assignment.anchor.blob:
            size = sum(later.difference.size for later in deltas[index:])
    return size + assignment.shared.size + assignment.arrays.size
