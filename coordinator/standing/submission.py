"""Queues jobs, each with a snapshot of its files, so that later edits do not change it."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.job.folder import shareable_files
from fedstride.common.job.schema import Job, split_name
from fedstride.common.job.source import Source, own_algorithm
from fedstride.common.logs import listing
from fedstride.common.storage import files
from fedstride.coordinator.folder import CoordinatorFolder
from fedstride.coordinator.membership.sites import Sites
from fedstride.coordinator.standing.queue import Queue, QueuedJob, now

_RECORD = ".job.json"
_ELSEWHERE = ".elsewhere"  # within a snapshot: what the job names outside its own folder


class _Record(BaseModel):
    keys: dict[str, Any]


def read_submitted(run: CoordinatorFolder) -> Job:
    return Job.model_validate(files.read_record(run.snapshot / _RECORD, _Record).keys)


def submit(
    jobs: Mapping[str, Job], folder: Path | None, state: CoordinatorFolder, *, resume: bool = False
) -> None:
    """Queue all of these jobs, by name, or none. `folder` holds their files, if they have one."""
    queue = Queue.create(state)
    _check(jobs, queue, state, resume=resume)
    with tempfile.TemporaryDirectory(dir=files.make_folder(state.runs), prefix=".") as scratch:
        copies = _Copies(Path(scratch))
        drafts = {name: _snapshot(job, folder, state, copies) for name, job in jobs.items()}
        with queue.editing():
            _check(jobs, queue, state, resume=resume)
            last = max((job.number for job in queue.jobs), default=0)
            queue.jobs = [job for job in queue.jobs if job.name not in jobs]
            for number, (name, job) in enumerate(jobs.items(), last + 1):
                (run := state.run_folder(name)).create()
                run.status.unlink(missing_ok=True)
                files.remove_folder(run.snapshot)
                drafts[name].replace(run.snapshot)
                files.sync(run.path)
                sites = job.workers.sites
                queue.jobs.append(QueuedJob(name=name, number=number, sites=sites, submitted=now()))


def _check(
    jobs: Mapping[str, Job], queue: Queue, state: CoordinatorFolder, *, resume: bool
) -> None:
    invited = {entry.name for entry in Sites(state).entries if not entry.revoked}
    known = {job.name.lower(): job for job in queue.jobs}  # some file systems ignore case
    for name, job in jobs.items():
        if not re.fullmatch(limits.JOB_NAME, name):
            raise FedstrideError(
                "A job's name is 1 to 64 letters, digits, dots, dashes and underscores, and "
                f"begins with a letter or digit. {name!r:.80} is not."
            )
        if (earlier := known.get(name.lower())) and not earlier.is_over:
            raise FedstrideError(f"The job {earlier.name} is {earlier.state} already.")
        if earlier and not (resume and earlier.name == name):
            raise FedstrideError(
                f"A job named {earlier.name} is {earlier.state} already. Choose another name, or "
                "pass --resume to go on with its run."
            )
        if resume and not earlier:
            queue.find(name)
        if unknown := [site for site in job.workers.sites or () if site not in invited]:
            raise FedstrideError(
                f"workers.sites names {listing(unknown)}, who must be invited first. The "
                f"federation has: {listing(sorted(invited)) or 'no sites'}."
            )


class _Copies:
    """Copies each file once, so that the jobs of a sweep share it by hard links."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._numbers, self._first = scratch, itertools.count(), dict[Path, Path]()

    def new_folder(self) -> Path:
        return files.make_folder(self._scratch / str(next(self._numbers)))

    def copy(self, source: Path, target: Path) -> None:
        if target.exists():
            return
        files.make_folder(target.parent)
        if first := self._first.get(source):
            os.link(first, target)
        else:
            self._first[source] = shutil.copyfile(source, target)
            files.sync(target)


def _snapshot(job: Job, folder: Path | None, state: CoordinatorFolder, copies: _Copies) -> Path:
    draft, keys = copies.new_folder(), job.model_dump(exclude_unset=True)
    home = (folder or Path()).resolve()

    def place(root: Path, names: list[str], part: str) -> str:
        """Copy these files, and return the first one's path in the snapshot."""
        is_within = folder and root.is_relative_to(home)
        base = root.relative_to(home) if is_within else Path(_ELSEWHERE, part)
        for name in names:
            copies.copy(root / name, draft / base / name)
        return str(base / names[0])

    def place_code(name: str, part: str) -> str:
        if not split_name(name)[0].endswith(".py"):
            return name
        source = Source.of(name, home)
        return f"{place(source.root, [*source.files], part)}:{source.class_name}"

    if job.task:
        keys["task"] = place_code(job.task, "code")
    if own_algorithm(job.algorithm.name):
        keys["algorithm"]["name"] = place_code(job.algorithm.name, "code")
    if job.weights:
        if not (weights := home / Path(job.weights).expanduser()).is_file():
            raise FedstrideError(f"The weights file {weights} does not exist.")
        keys["weights"] = place(weights.parent.resolve(), [weights.name], "weights")
    for path in _other_files(job, home, state, draft) if folder else ():
        copies.copy(path, draft / path.relative_to(home))
    files.write_record(draft / _RECORD, _Record(keys=keys))
    files.sync(*(path for path in draft.rglob("*") if path.is_dir()))
    return draft


def _other_files(job: Job, home: Path, state: CoordinatorFolder, draft: Path) -> Iterator[Path]:
    """The rest of the job's folder, which the task may read. The sites' data is left out."""
    data = {(home / Path(each).expanduser()).resolve() for each in job.workers.data or ()}
    found, size = [], 0
    for path in shareable_files(home, {state.path.resolve(), *data}, []):
        if not (draft / path.relative_to(home)).exists():
            found.append(path)
            size += path.stat().st_size
        if size > limits.SNAPSHOT_BYTES or len(found) > limits.SNAPSHOT_FILES:
            raise FedstrideError(
                f"A job is submitted with a copy of its folder, and {home} holds over "
                f"{limits.SNAPSHOT_FILES} files or {limits.SNAPSHOT_BYTES >> 30} GiB. Give the job "
                "a folder of its own, and name large data by its absolute path."
            )
    yield from found
