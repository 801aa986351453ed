"""Times rounds under secure aggregation, beside Flower's SecAgg+: `python -m benchmarks.masks`."""

from functools import partial

from benchmarks.comparison import Measure, compare
from benchmarks.contenders import fedstride, flower_secagg
from benchmarks.work import Work

CONTENDERS: dict[str, Measure] = {
    "fedstride": fedstride.measure,
    "fedstride-masked": partial(
        fedstride.measure,
        settings=["privacy.secure_aggregation=true"],
        relative_error=flower_secagg.ERROR_A_ROUND,  # no coarser than Flower's
    ),
    "flower-relay": flower_secagg.over_relay,
    "flower-simulation": flower_secagg.in_simulation,
    "flower-superlink": flower_secagg.on_superlink,
}
CASES = {
    "0.8x4": Work(megabytes=0.8, workers=4, rounds=12),
    "45x4": Work(megabytes=45, workers=4, rounds=4),
}

if __name__ == "__main__":
    compare(
        "masks", __doc__, CONTENDERS, CASES, baseline="fedstride-masked", default_cases=["45x4"]
    )
