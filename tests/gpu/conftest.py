"""`make gpu-test` runs these on the accelerator, or on the one named by DEVICE, even the CPU."""

import os

import pytest
import torch

from fedstride.common.training.devices import accelerators


@pytest.fixture(scope="session")
def device():
    if not (name := os.environ.get("DEVICE") or next(iter(accelerators()), None)):
        pytest.exit(
            f"torch {torch.__version__} finds no GPU. Install a build of torch for yours, or check "
            "the tests themselves with: make gpu-test DEVICE=cpu",
            returncode=1,
        )
    return name
