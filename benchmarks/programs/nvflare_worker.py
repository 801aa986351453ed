"""The training script of the NVFlare job. Argument: the work."""

import sys

import nvflare.client as flare

from benchmarks.model import Model
from benchmarks.work import EXAMPLES, Work


def main(work: Work) -> None:
    model = Model(work.values_per_tensor)
    flare.init()
    while flare.is_running():
        model.load_state_dict(flare.receive().params)
        model.add_one()
        meta = {"NUM_STEPS_CURRENT_ROUND": EXAMPLES}
        flare.send(flare.FLModel(params=model.state_dict(), meta=meta))


if __name__ == "__main__":
    main(Work.from_argument(sys.argv[1]))
