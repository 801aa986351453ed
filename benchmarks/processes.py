"""Starts a contender's processes, reads their peak memory and ends them. Linux only."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

POLL_SECONDS = 0.1
POLLS_PER_SCAN = 10  # a scan of all processes takes milliseconds from the contender
SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or a contender might compile its imports at every start
    "PYTHONPATH": str(Path(__file__).resolve().parent.parent),
}


class Process:
    """One command and its descendants.

    `peak_mb` is the largest sum seen of the kernel's high-water marks (VmHWM) of those that were
    alive together. Pages that they share count once for each. `getrusage` would not do: a child
    inherits its parent's mark there.
    """

    def __init__(self, command: list[str], log: Path, environment: dict[str, str]) -> None:
        self.log = log
        self.peak_mb = 0.0
        with log.open("wb") as output:
            self._popen = subprocess.Popen(
                command,
                cwd=log.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        # psutil tells a process from a stranger that has been given its id.
        self._members = {self._popen.pid: psutil.Process(self._popen.pid)}

    def has_finished(self) -> bool:
        """Raises if the command failed."""
        if self._members and (status := self._popen.poll()):  # it has none once we kill it
            tail = self.log.read_text(errors="replace")[-2000:]
            raise RuntimeError(f"exit status {status}; {self.log} ends:\n{tail}")
        return self._popen.returncode is not None

    def wait(self) -> None:
        self._popen.wait()
        self.has_finished()

    def cpu_seconds(self) -> float:
        """Of the command's own process, with all its threads."""
        times = self._members[self._popen.pid].cpu_times()
        return float(times.user + times.system)

    def read_memory(self) -> None:
        self.peak_mb = max(self.peak_mb, sum(map(_high_water_mb, self._members)))

    def find_descendants(self, children: dict[int, list[int]]) -> None:
        self._members = {pid: each for pid, each in self._members.items() if each.is_running()}
        parents = list(self._members)
        while parents:
            for child in set(children[parents.pop()]) - self._members.keys():
                with suppress(psutil.NoSuchProcess):
                    self._members[child] = psutil.Process(child)
                    parents.append(child)

    def kill(self) -> None:
        self.find_descendants(_children_by_parent())
        for member in self._members.values():
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self._members.clear()
        self._popen.wait()


class Run:
    """The processes of one measurement, in a scratch folder that is kept only after a failure."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=parent)).absolute()
        self._processes: list[Process] = []
        self.environment = {
            **{name: text for name, text in os.environ.items() if "_proxy" not in name.lower()},
            **SETTINGS,
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
        }
        os.sync()  # or this run's fsyncs would pay for the last run's writes
        self.started = time.time()

    def __enter__(self) -> Run:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for process in self._processes:
            process.kill()
        if error_type is None:
            shutil.rmtree(self.folder)

    def start(self, name: str, *command: object) -> Process:
        log = self.folder / f"{name}.log"
        process = Process([str(word) for word in command], log, self.environment)
        self._processes.append(process)
        return process

    def wait_until(self, condition: Callable[[], bool], timeout_seconds: float = 900) -> None:
        """Reads memory meanwhile, and raises as soon as any process fails."""
        deadline = time.monotonic() + timeout_seconds
        for poll in count():
            children = _children_by_parent() if poll % POLLS_PER_SCAN == 0 else None
            for process in self._processes:
                if children is not None:
                    process.find_descendants(children)
                process.read_memory()
                process.has_finished()
            if condition():
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"not done in {timeout_seconds} s; see logs in {self.folder}")
            time.sleep(POLL_SECONDS)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for_port(port: int) -> None:
    while True:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.01)


def require_loopback_only() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit(
            "NVFlare and Ray listen on every interface, so the peers run only where loopback is "
            "the only one. Put this before the command:\n"
            """  unshare -n sh -c 'ip link set lo up && exec "$@"' -"""
        )


def _children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in (path.name for path in Path("/proc").glob("[0-9]*")):
        with suppress(FileNotFoundError, ProcessLookupError):
            # The fields follow a name in brackets, which may itself hold any character.
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append(int(pid))
    return children


def _high_water_mb(pid: int) -> float:
    with suppress(FileNotFoundError, ProcessLookupError):
        if rest := Path(f"/proc/{pid}/status").read_bytes().partition(b"VmHWM:")[2]:
            return int(rest.split()[0]) * 1024 / 1e6
    return 0.0  # it has ended
