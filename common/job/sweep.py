"""Turns one job into many, one for each combination of some keys' values."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedstride.common import limits
from fedstride.common.errors import FedstrideError
from fedstride.common.job.reading import nested, parse_value


def parse_sweep(texts: Sequence[str]) -> dict[str, list[object]]:
    """Reads `--sweep` arguments, such as `local.lr=0.01,0.1`."""
    sweep = {}
    for text in texts:
        key, _, given = (part.strip() for part in text.partition("="))
        if not (key and given) or key in sweep:
            raise FedstrideError(
                f"--sweep takes KEY=A,B,... once for a key, as in local.lr=0.01,0.1, not {text!r}."
            )
        values = parse_value(f"[{given}]")
        bare = [parse_value(each.strip()) for each in given.split(",")]
        sweep[key] = values if isinstance(values, list) else bare
    return sweep


def variants(name: str, sweep: Mapping[str, Sequence[Any]]) -> dict[str, list[dict[str, Any]]]:
    """Each job's changes, by its name: `name` with its values, or else with its number."""
    if not 0 < (count := math.prod(map(len, sweep.values()))) <= limits.SWEEP:
        raise FedstrideError(f"A sweep has 1 to {limits.SWEEP} jobs, and this one has {count}.")
    combinations = list(itertools.product(*sweep.values()))
    names = ["-".join(map(str, [name, *values])) for values in combinations]
    are_valid = all(re.fullmatch(limits.JOB_NAME, each) for each in names)
    if sweep and not (are_valid and len({each.lower() for each in names}) == count):
        names = [f"{name}-{number}" for number in range(1, count + 1)]
    changes = (list(map(nested, sweep, values, strict=True)) for values in combinations)
    return dict(zip(names, changes, strict=True))
