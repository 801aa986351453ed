"""A job's [privacy] table."""

from pydantic import Field

from fedstride.common.sections import POSITIVE, Section
from fedstride.proto import federation_pb2 as pb


class Guarantee(Section):
    """Of (epsilon, delta) differential privacy."""

    epsilon: float = Field(ge=0.01, le=1000, description="a number from 0.01 to 1000")
    delta: float = Field(1e-5, ge=1e-15, lt=1, description="a number from 1e-15 to below 1")
    clip: float = Field(1.0, gt=0, description=POSITIVE)


class Privacy(Section):
    secure_aggregation: bool = Field(False, description="true or false")
    range: float = Field(16.0, ge=1e-9, le=1e9, description="a number from 1e-9 to 1e9")
    per_site: Guarantee | None = Field(None, description="a table that holds at least epsilon")
    per_example: Guarantee | None = Field(None, description="a table that holds at least epsilon")

    @property
    def is_differential(self) -> bool:
        """Then a site gives its parameters alone: no buffers, sizes, losses or scores."""
        return bool(self.per_site or self.per_example)


def withhold(update: pb.Update) -> None:
    """Strip an update of all that no noise covers. Every site then weighs alike."""
    update.examples = min(update.examples, 1)
    update.steps = update.test_examples = update.probed_examples = 0
    update.first_loss = update.train_loss = 0.0
    update.test.clear()
    update.scored_examples.clear()
