"""Players on a Ray cluster, whose nodes need share no disk with this host."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedstride.common import files
from fedstride.common.blobs import save
from fedstride.common.errors import FedstrideError, TaskError, describe, requiring_extra
from fedstride.common.logs import log
from fedstride.simulator.crew import Crew
from fedstride.simulator.player import Answer, Cast, Part, Player
from fedstride.simulator.staging import stage

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
with requiring_extra("ray"):
    import ray
    from ray.exceptions import RayError, RayTaskError

RESTARTS = 3  # of each player; playing a part again gives the same answer


class RayCrew(Crew, AbstractContextManager["RayCrew"]):
    def __init__(self, cast: Cast, state: Path, address: str, most: int) -> None:
        self._folder = cast.folder.resolve()
        self._cast = replace(cast, folder=Path())  # Ray starts each player in a copy of the folder
        self._upload = tempfile.TemporaryDirectory(prefix="fedstride-")
        stage(self._folder, Path(self._upload.name), state)
        shipped = {"working_dir": self._upload.name}
        try:
            ray.init(address, runtime_env=shipped, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise FedstrideError(f"Cannot use the Ray cluster at {address}: {error}") from None
        has = ray.cluster_resources()
        self._gpus = int(cast.device != "cpu" and "GPU" in has)
        room = int(has["GPU"] if self._gpus else has.get("CPU", 0) // cast.threads)
        if not room:
            raise FedstrideError(f"The Ray cluster has fewer than {cast.threads} CPU(s) in all.")
        self.size = min(most, room)
        self._pending: dict[Any, tuple[int, Part]] = {}
        self._stored: dict[Path, Any] = {}

    def __exit__(self, *_: object) -> None:
        ray.shutdown()
        self._upload.cleanup()

    def engage(self, welcome: bytes) -> None:
        remote: Any = ray.remote(_RemotePlayer)
        kind = remote.options(
            num_cpus=self._cast.threads,
            num_gpus=self._gpus,
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
            scheduling_strategy="SPREAD",
        )
        self._players = [kind.remote(self._cast, welcome) for _ in range(self.size)]
        log.info("training on Ray, in %d process(es)", self.size)

    def play(self, parts: Sequence[Part]) -> Iterator[tuple[Part, Answer]]:
        """Each file goes into Ray's store once, and from there once to each node."""
        wanted = {path for part in parts for path in _files(part)}
        self._stored = {
            path: self._stored.get(path) or ray.put(path.read_bytes()) for path in wanted
        }
        return super().play(parts)

    def send(self, player: int, part: Part) -> None:
        site = part.site
        if site.data and site.data.resolve().is_relative_to(self._folder):
            inside = site.data.resolve().relative_to(self._folder)
            is_shipped = Path(self._upload.name, inside).exists()
            site = replace(site, data=inside if is_shipped else site.data.resolve())
        stored = {path.name: self._stored[path] for path in _files(part)}
        call = self._players[player].play.remote(part._replace(site=site), stored)
        self._pending[call] = player, part

    def receive(self) -> tuple[int, Answer]:
        [call], _ = ray.wait(list(self._pending))
        player, part = self._pending.pop(call)
        try:
            answer, update, carried = ray.get(call)
        except RayTaskError as error:  # whose text is the traceback on that node
            if isinstance(error.cause, FedstrideError) and not isinstance(error.cause, TaskError):
                raise error.cause from None
            raise TaskError(f"{part.site.name} failed: {describe(error.cause)}") from error
        except RayError as error:
            raise FedstrideError(f"Ray lost a process: {error}") from None
        if update is not None:
            with files.open_private(part.spool, "wb") as file:
                file.write(update)
        for content in carried:
            save(part.store, [content])
        return player, answer


def _files(part: Part) -> list[Path]:
    return [*part.inputs.paths(), part.frozen]


class _RemotePlayer:
    """Gives a player the files that it expects, in a scratch folder of its own node."""

    def __init__(self, cast: Cast, welcome: bytes) -> None:
        self._cast, self._welcome = cast, welcome
        self._player: Player | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="fedstride-")

    def play(self, part: Part, stored: dict[str, Any]) -> tuple[Answer, bytes | None, list[bytes]]:
        # Made here, where Ray reports a failure as the task's own.
        self._player = self._player or Player(self._cast, 0, self._welcome)
        given, made = (files.make_folder(Path(self._scratch.name, each)) for each in ("in", "out"))
        files.keep_only(given, set(stored))
        for name, reference in stored.items():
            if not (given / name).exists():
                (given / name).write_bytes(ray.get(reference))
        spool = Path(self._scratch.name, "update")
        here = Part(
            part.site,
            part.assignment,
            part.inputs.moved(lambda path: given / path.name),
            given / part.frozen.name,
            spool,
            made,
        )
        answer = self._player.play(here)
        return answer, _take(spool) if spool.exists() else None, list(map(_take, made.iterdir()))


def _take(path: Path) -> bytes:
    content = path.read_bytes()
    path.unlink()
    return content
