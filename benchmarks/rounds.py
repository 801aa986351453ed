"""Times rounds of each contender, side by side: `python -m benchmarks.rounds`."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import environments
from benchmarks.contenders import fedstride, floor, flower, nvflare
from benchmarks.measurement import Measurement, UnsupportedError
from benchmarks.processes import require_loopback_only
from benchmarks.report import Result, markdown
from benchmarks.work import Work

CONTENDERS: dict[str, Callable[[Work, Path], Measurement]] = {
    "fedstride": fedstride.measure,
    "fedstride-run": partial(fedstride.measure, together=True),
    "floor": floor.measure,
    "floor-durable": partial(floor.measure, durable=True),
    "flower": flower.measure,
    "nvflare": nvflare.measure,
}
CASES = {
    "0.8x4": Work(megabytes=0.8, workers=4, rounds=40),
    "45x4": Work(megabytes=45, workers=4, rounds=8),
    "45x16": Work(megabytes=45, workers=16, rounds=4),
    "500x4": Work(megabytes=500, workers=4, rounds=3),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=environments.DEFAULT_FOLDER)
    parser.add_argument("--json", type=Path, help="raw results (default: FOLDER/rounds.json)")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    for peer in environments.REQUIREMENTS.keys() & arguments.contenders:
        if not environments.is_installed(peer, arguments.folder):
            parser.error(f"{peer} is not installed: run `python -m benchmarks.environments`")
        try:
            require_loopback_only()
        except RuntimeError as error:
            parser.error(str(error))
    return arguments


def main() -> None:
    arguments = parse_arguments()
    output = arguments.json or arguments.folder / "rounds.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    results = [
        Result(contender, CASES[case])
        for case in arguments.cases
        for contender in arguments.contenders
    ]
    # Interleaved, so that a slow spell of the machine falls on every contender.
    for repeat in range(1, arguments.repeats + 1):
        for result in results:
            print(f"Repeat {repeat}: {result.work.name}, {result.contender}", file=sys.stderr)
            try:
                result.repeats.append(CONTENDERS[result.contender](result.work, arguments.folder))
            except UnsupportedError as reason:
                result.skipped = str(reason)
            # After every run, so that a later failure loses nothing.
            output.write_text(json.dumps([asdict(each) for each in results], indent=2) + "\n")
    print(markdown(results))


if __name__ == "__main__":
    main()
