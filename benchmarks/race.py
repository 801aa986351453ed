"""Time and bytes to the same accuracy, against Flower: `python -m benchmarks.race [LINK...]`."""

import argparse
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks import environments
from benchmarks.contenders import fedstride
from benchmarks.environments import DEFAULT_FOLDER
from benchmarks.fashion import EXAMPLE, SEEDS, rounds_to_target, settings
from benchmarks.processes import Run, free_port
from benchmarks.race_tuning import Trial, history_of, tuned
from benchmarks.report import table
from tests.support.proxy import Proxy

SITES = 10
# How many 20 Mbit/s links with 50 ms of delay the sites share, and the seeds to run.
LINKS = {"loopback": (0, SEEDS), "one-link": (1, SEEDS[:1]), "link-each": (SITES, SEEDS[:1])}


def start_flower(best: Trial, run: Run, port: int, ports: list[int], seed: int) -> None:
    program = (
        environments.python("flower", DEFAULT_FOLDER),
        "-m",
        "benchmarks.programs.flower_fashion",
    )
    (run.folder / "port").write_text(str(port))
    for role, address in [("coordinator", port), *enumerate(ports)]:
        run.start(f"flower-{role}", *program, role, address, best.lr, seed)


def start_fedstride(best: Trial, run: Run, port: int, ports: list[int], seed: int) -> None:
    for name in ("job.toml", "task.py"):
        shutil.copy(EXAMPLE / name, run.folder)
    keys = {"local__lr": best.lr, "transport__compression": best.compression}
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
            history[:] = history_of(run) or history
            if history and not first:
                first.append(time.time())
            return rounds_to_target(history) <= len(history)

        run.wait_until(has_arrived)
        now, carried = time.time(), sum(sum(proxy.carried.values()) for proxy in proxies)
        return [rounds_to_target(history), now - run.started, now - first[0], carried / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("links", nargs="*", choices=LINKS)
    parser.add_argument("--seeds", type=int, choices=range(1, len(SEEDS) + 1), help="how many")
    arguments = parser.parse_args()
    environments.require_peers(["flower"], DEFAULT_FOLDER)
    best = tuned()
    for link in arguments.links or LINKS:
        links, seeds = LINKS[link]
        seeds = SEEDS[: arguments.seeds or len(seeds)]
        flower, own = best["flower"], best["links" if links else "loopback"]
        starters = partial(start_flower, flower), partial(start_fedstride, own)
        runs = [[race(start, links, seed) for start in starters] for seed in seeds]
        theirs, ours = (
            [float(median(m)) for m in zip(*side, strict=True)] for side in zip(*runs, strict=True)
        )
        ratios = [f"{a / b:.1f}x" if b else "" for a, b in zip(theirs, ours, strict=True)]
        rows = [
            [f"Flower, FedAvg at {flower.lr}", *theirs],
            [f"fedstride at {own.lr}, {own.compression}", *ours],
            ["Ratio", *ratios],
        ]
        print(
            table([link, "Rounds", "Seconds", "Seconds after round 1", "MB"], rows),
            end="\n\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
