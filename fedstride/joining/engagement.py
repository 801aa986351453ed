"""An engagement whose model and training are a script's."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from fedstride.common.manifest import Manifest
from fedstride.joining.model import adopt, weights_of
from fedstride.proto import federation_pb2 as pb
from fedstride.worker.engagement import Engagement, read_recipe
from fedstride.worker.orders import Withdrawn
from fedstride.worker.steering import Inputs


class ScriptEngagement(Engagement):
    def __init__(self, welcome: pb.Welcome, model: nn.Module) -> None:
        self.weights, self.recipe = weights_of(model), read_recipe(welcome)
        adopt(self.weights, Manifest.from_proto(welcome.manifest), self.recipe)
        super().__init__(welcome, self.weights)
        self.steering = self._steering


class Errand(NamedTuple):
    """An assignment, with all that the script needs to carry it out."""

    engagement: ScriptEngagement
    assignment: pb.Assignment
    inputs: Inputs
    check: Callable[[], None] = lambda: None

    def is_withdrawn(self) -> bool:
        try:
            self.check()
        except Withdrawn:
            return True
        return False
