"""An algorithm of a user's kind that sends arrays and adds sums."""

import numpy as np

import fedstride

BALLAST = 600_000  # 4.8 MB, which is more than one gRPC message holds


class Recentre(fedstride.Algorithm):
    """Each site starts a round from the mean square of the last round's updates."""

    def __init__(self, ballast=1, flaw=None):
        self.ballast, self.flaw = ballast, flaw

    def declare_sums(self, shapes):
        return {"square": shapes["w"], "ballast": [self.ballast], "tiny": ()}

    def begin(self, local):
        if local.arrays:
            assert local.arrays["ballast"].eq(-1e15).all()
            local.parameters[0].copy_(local.arrays["square"])

    def finish(self, local):
        if local.sums:
            local.sums["square"] = local.parameters[0].square()
            local.sums["ballast"] -= 1e15
            local.sums["tiny"] += 1e-12
        if self.flaw and local.parameters[0].item() == 4:
            local.sums["tiny"] = {"nan": np.nan, "shape": [1, 2]}[self.flaw]

    def conclude(self, closing):
        if closing.sums:
            assert abs(closing.sums["tiny"] - 1e-12) < 1e-18
            self.arrays = {"square": closing.sums["square"], "ballast": closing.sums["ballast"]}
