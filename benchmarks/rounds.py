"""Times rounds of each contender, side by side: `python -m benchmarks.rounds`."""

from functools import partial

from benchmarks.comparison import Measure, compare
from benchmarks.contenders import fedstride, floor, flower, nvflare
from benchmarks.work import Work

CONTENDERS: dict[str, Measure] = {
    "fedstride": fedstride.measure,
    "fedstride-stride": partial(fedstride.measure, algorithm="stride"),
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

if __name__ == "__main__":
    compare("rounds", __doc__, CONTENDERS, CASES, baseline="fedstride")
