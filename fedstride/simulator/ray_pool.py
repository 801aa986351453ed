"""Runners on a Ray cluster, whose nodes need share no disk with this host."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedstride.common.errors import FedstrideError, TaskError, describe, requiring_extra
from fedstride.common.logs import log
from fedstride.common.storage import files
from fedstride.common.storage.blobs import save
from fedstride.simulator.pool import Pool
from fedstride.simulator.ray_files import stage
from fedstride.simulator.site_runner import Answer, SiteRunner, SiteWork
from fedstride.worker.training.task_session import Host

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
with requiring_extra("ray"):
    import ray
    from ray.exceptions import RayError, RayTaskError

RESTARTS = 3  # of each runner; running a site's round again gives the same answer, or is refused


class RayPool(Pool, AbstractContextManager["RayPool"]):
    def __init__(self, host: Host, state: Path, address: str, most: int) -> None:
        self._folder = host.folder.resolve()
        self._host = host._replace(folder=Path())  # each runner starts in a copy of it
        self._upload = tempfile.TemporaryDirectory(prefix="fedstride-")
        stage(self._folder, Path(self._upload.name), state)
        shipped = {"working_dir": self._upload.name}
        try:
            ray.init(address, runtime_env=shipped, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise FedstrideError(f"Cannot use the Ray cluster at {address}: {error}") from None
        has = ray.cluster_resources()
        self._gpus = int(host.device != "cpu" and "GPU" in has)
        room = int(has["GPU"] if self._gpus else has.get("CPU", 0) // (host.threads or 1))
        if not room:
            raise FedstrideError(f"The Ray cluster has fewer than {host.threads} CPU(s) in all.")
        self.size = min(most, room)
        self._pending: dict[Any, tuple[int, SiteWork]] = {}
        self._stored: dict[Path, Any] = {}

    def __exit__(self, *_: object) -> None:
        ray.shutdown()
        self._upload.cleanup()

    def _start_runners(self, run_info: bytes) -> None:
        remote: Any = ray.remote(_RemoteRunner)
        kind = remote.options(
            num_cpus=self._host.threads,
            num_gpus=self._gpus,
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
            scheduling_strategy="SPREAD",
        )
        self._runners = [kind.remote(self._host, run_info) for _ in range(self.size)]
        log.info("training on Ray, in %d process(es)", self.size)

    def run(self, work_items: Sequence[SiteWork]) -> Iterator[tuple[SiteWork, Answer]]:
        """Put each file into Ray's store once, from where it goes once to each node."""
        wanted = {path for work in work_items for path in _files(work)}
        self._stored = {
            path: self._stored.get(path) or ray.put(path.read_bytes()) for path in wanted
        }
        return super().run(work_items)

    def verify(self) -> None:
        try:
            ray.get([runner.verify.remote() for runner in self._runners])
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise FedstrideError(f"Ray lost a process: {error}") from None

    def send(self, runner: int, work: SiteWork) -> None:
        site = work.site
        if site.data and site.data.resolve().is_relative_to(self._folder):
            inside = site.data.resolve().relative_to(self._folder)
            is_shipped = Path(self._upload.name, inside).exists()
            site = replace(site, data=inside if is_shipped else site.data.resolve())
        stored = {path.name: self._stored[path] for path in _files(work)}
        call = self._runners[runner].run.remote(work._replace(site=site), stored)
        self._pending[call] = runner, work

    def receive(self) -> tuple[int, Answer]:
        [call], _ = ray.wait(list(self._pending))
        runner, work = self._pending.pop(call)
        try:
            answer, update, carried = ray.get(call)
        except RayTaskError as error:  # whose text is the traceback on that node
            if isinstance(error.cause, FedstrideError) and not isinstance(error.cause, TaskError):
                raise error.cause from None
            raise TaskError(f"{work.site.name} failed: {describe(error.cause)}") from error
        except RayError as error:
            raise FedstrideError(f"Ray lost a process: {error}") from None
        if update is not None:
            with files.open_private(work.spool, "wb") as file:
                file.write(update)
        for content in carried:
            save(work.store, [content])
        return runner, answer


def _files(work: SiteWork) -> list[Path]:
    return [*work.inputs.paths(), work.frozen]


class _RemoteRunner:
    """Gives a runner the files that it expects, in a scratch folder of its own node."""

    def __init__(self, host: Host, run_info: bytes) -> None:
        self._host, self._run_info = host, run_info
        self._runner: SiteRunner | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="fedstride-")

    def verify(self) -> None:
        if self._runner:
            self._runner.verify()

    def run(
        self, work: SiteWork, stored: dict[str, Any]
    ) -> tuple[Answer, bytes | None, list[bytes]]:
        # Made here, where Ray reports a failure as the task's own.
        self._runner = self._runner or SiteRunner(self._host, self._run_info)
        given, made = (files.make_folder(Path(self._scratch.name, each)) for each in ("in", "out"))
        files.keep_only(given, set(stored))
        for name, reference in stored.items():
            if not (given / name).exists():
                (given / name).write_bytes(ray.get(reference))
        spool = Path(self._scratch.name, "update")
        inputs = work.inputs.moved(lambda path: given / path.name)
        here = work._replace(
            inputs=inputs, frozen=given / work.frozen.name, spool=spool, store=made
        )
        answer = self._runner.run(here)
        return answer, _take(spool) if spool.exists() else None, list(map(_take, made.iterdir()))


def _take(path: Path) -> bytes:
    content = path.read_bytes()
    path.unlink()
    return content
