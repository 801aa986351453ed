"""The tasks of the long runs."""

import time
from contextlib import suppress
from pathlib import Path

from tests.support.tasks import Net


class Timed(Net):
    """Notes when each site begins to train."""

    def __init__(self, number):
        super().__init__(ballast=50_000)
        self.number = number

    def loss(self, model, batch):
        if model.training:
            with suppress(FileExistsError):
                Path("began", f"{self.number}-{self.site.name}").touch(exist_ok=False)
        return super().loss(model, batch)


class SlowToOpen(Net):
    """Keeps the coordinator inside the job's code."""

    def holdout_data(self):
        Path("opening").touch()
        time.sleep(600)
