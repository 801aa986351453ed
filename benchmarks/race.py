"""Time and bytes to the same accuracy, against Flower: `python -m benchmarks.race [LINK...]`."""

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median

from benchmarks import environments
from benchmarks.contenders import fedstride
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.fashion import EXAMPLE, OURS, SEEDS, rounds_to_target, settings, tuned_rate
from benchmarks.processes import Run, free_port
from benchmarks.report import table
from tests.support.proxy import Proxy

SITES = 10
# How many 20 Mbit/s links with 50 ms of delay the sites share, and the seeds to run.
LINKS = {"loopback": (0, SEEDS), "one-link": (1, SEEDS[:1]), "link-each": (SITES, SEEDS[:1])}


def start_flower(run: Run, port: int, ports: list[int], seed: int) -> None:
    program = (
        environments.python("flower", DEFAULT_FOLDER),
        "-m",
        "benchmarks.programs.flower_fashion",
    )
    (run.folder / "port").write_text(str(port))
    for role, address in [("coordinator", port), *enumerate(ports)]:
        run.start(f"flower-{role}", *program, role, address, tuned_rate("fedavg"), seed)


def start_fedstride(run: Run, port: int, ports: list[int], seed: int, compression: str) -> None:
    for name in ("job.toml", "task.py"):
        shutil.copy(EXAMPLE / name, run.folder)
    keys = {"local__lr": tuned_rate(OURS), "transport__compression": compression}
    keys["algorithm__name"] = OURS
    fedstride.start_coordinator(run, port, *settings(rounds=1000, seed=seed, **keys))
    for index, each in enumerate(ports):
        fedstride.start_worker(run, index, "task.py:Fashion", "--coordinator", f"127.0.0.1:{each}")


def race(start: Callable[[Run, int, list[int], int], None], links: int, seed: int) -> list[float]:
    """Rounds, seconds from the first command, seconds after round 1, and MB on the links."""
    port, history, first = free_port(), [], []
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(port)) for _ in range(links)]
        for proxy in proxies:
            proxy.delay, proxy.bytes_per_second = 0.05, 20e6 / 8
        run = stack.enter_context(Run(DEFAULT_FOLDER))
        start(run, port, [proxies[i % links].port if links else port for i in range(SITES)], seed)

        def has_arrived() -> bool:
            with suppress(FileNotFoundError, ValueError):  # no line yet, or half of one
                history[:] = fedstride.lines(run)
            if history and not first:
                first.append(time.time())
            return rounds_to_target(history) <= len(history)

        run.wait_until(has_arrived)
        now, carried = time.time(), sum(sum(proxy.carried.values()) for proxy in proxies)
        return [rounds_to_target(history), now - run.started, now - first[0], carried / 1e6]


def main() -> None:
    environments.require_peers(["flower"], DEFAULT_FOLDER)
    for name in ("fedavg", OURS):
        tuned_rate(name)  # now, and not on anyone's clock
    for link in sys.argv[1:] or LINKS:
        links, seeds = LINKS[link]
        compression = "int4" if links else "none"
        starters = start_flower, partial(start_fedstride, compression=compression)
        runs = [[race(start, links, seed) for start in starters] for seed in seeds]
        theirs, ours = (
            [float(median(m)) for m in zip(*side, strict=True)] for side in zip(*runs, strict=True)
        )
        ratios = [f"{a / b:.1f}x" if b else "" for a, b in zip(theirs, ours, strict=True)]
        rows = [
            ["Flower, FedAvg", *theirs],
            [f"fedstride, {compression}", *ours],
            ["Ratio", *ratios],
        ]
        print(
            table([link, "Rounds", "Seconds", "Seconds after round 1", "MB"], rows),
            end="\n\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
