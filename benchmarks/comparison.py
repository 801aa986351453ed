"""The command line of a benchmark that times each chosen contender on each chosen size."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import environments
from benchmarks.measurement import Measurement, UnsupportedError
from benchmarks.report import Result, markdown
from benchmarks.work import Work

Measure = Callable[[Work, Path], Measurement]


def compare(
    name: str,
    description: str,
    contenders: Mapping[str, Measure],
    cases: Mapping[str, Work],
    baseline: str,
    default_cases: Sequence[str] = (),
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=list(contenders))
    parser.add_argument("--cases", nargs="+", choices=cases, default=default_cases or list(cases))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=environments.DEFAULT_FOLDER)
    parser.add_argument("--json", type=Path, help=f"raw results (default: FOLDER/{name}.json)")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    environments.require_peers(arguments.contenders, arguments.folder)

    output = arguments.json or arguments.folder / f"{name}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    results = [
        Result(contender, cases[case])
        for case in arguments.cases
        for contender in arguments.contenders
    ]
    # Interleaved, so that a slow spell of the machine falls on every contender.
    for repeat in range(1, arguments.repeats + 1):
        for result in results:
            print(f"Repeat {repeat}: {result.work.name}, {result.contender}", file=sys.stderr)
            try:
                result.repeats.append(contenders[result.contender](result.work, arguments.folder))
            except UnsupportedError as reason:
                result.skipped = str(reason)
            # After every run, so that a later failure loses nothing.
            output.write_text(json.dumps([asdict(each) for each in results], indent=2) + "\n")
    print(markdown(results, baseline))
