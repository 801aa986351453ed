"""Times rounds of a 45 MB model along each route: `python -m benchmarks.tunnel`.

Training costs almost nothing here, so a round is mostly its transfers. The routes take turns, and
each is compared with the direct run of the same turn.
"""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.contenders import fedstride
from benchmarks.processes import Run, free_port
from benchmarks.work import Work
from tests.support import middleboxes
from tests.support.middleboxes import HOST

ROUTES = ["direct", "ws", "proxy", "wss+nginx", "proxy+wss+nginx"]


def measure(route: str, work: Work) -> tuple[float, float, float]:
    """A round's median seconds, and the peak megabytes of the coordinator and of a worker."""
    port, tunnel, ingress = free_port(), free_port(), free_port()
    with Run(Path("build/benchmarks")) as run, ExitStack() as servers:
        host = HOST if "proxy" in route else "localhost"
        address = f"ws://{host}:{tunnel}" if route == "ws" else f"{host}:{port}"
        if "nginx" in route:
            certificate = servers.enter_context(middleboxes.nginx(run.folder, ingress, tunnel))
            run.environment["SSL_CERT_FILE"] = str(certificate)
            address = f"wss://{host}:{ingress}/fedstride"
        if "proxy" in route:
            proxy = middleboxes.tinyproxy(run.folder, free_port(), [port, ingress])
            run.environment["https_proxy"] = servers.enter_context(proxy)
        fedstride.write_job(run, work)
        where = "--websocket", f"127.0.0.1:{tunnel}", "--advertise", address
        coordinator = fedstride.start_coordinator(run, port, *where)
        workers = [fedstride.start_worker(run, i, fedstride.TASK) for i in range(work.workers)]
        run.wait_until(coordinator.has_finished)
        fedstride.check(run, "", fedstride.expected_value(fedstride.DEFAULT, work.rounds), 1e-5)
        seconds = median(line["seconds"] for line in fedstride.lines(run)[1:])
        return seconds, coordinator.peak_mb, max(worker.peak_mb for worker in workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES[1:], default=ROUTES[1:])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    work, routes = Work(45, arguments.workers, rounds=12), ["direct", *arguments.routes]
    turns = [{route: measure(route, work) for route in routes} for _ in range(arguments.turns)]
    print(f"{work.name}, load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores\n")
    print("| Route | Round, s | Of direct throughput | Coordinator, MB | Worker, MB |")
    print("| --- | --- | --- | --- | --- |")
    for route in routes:
        seconds, hub, site = map(median, zip(*(turn[route] for turn in turns), strict=True))
        shares = [turn["direct"][0] / turn[route][0] for turn in turns]
        share = f"{median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"
        print(f"| {route} | {seconds:.2f} | {share} | {hub:.0f} | {site:.0f} |")


if __name__ == "__main__":
    main()
