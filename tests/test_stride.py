import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedstride.common.job import Algorithm
from fedstride.worker.stride import Stride, Unstable, coefficient


def test_beta_by_hand():
    assert coefficient(Algorithm(momentum=0.44), steps=2, gap=1) == pytest.approx(0.2)
    assert coefficient(Algorithm(momentum=0.42), steps=2, gap=2) == pytest.approx(0.1)
    assert coefficient(Algorithm(beta=0.01), steps=5, gap=3) == 0.01
    assert coefficient(Algorithm(name="fedavg", beta=0.9), steps=5, gap=1) == 0


@given(st.integers(1, 100_000), st.integers(1, 1000))
def test_the_value_named_as_stable_is_stable_and_nearly_the_largest(steps, gap):
    if steps == gap == 1:
        return  # every beta below 1 is stable
    with pytest.raises(Unstable) as refusal:
        coefficient(Algorithm(beta=0.99), steps, gap)
    named = float(re.search(r"value is ([^;]+);", str(refusal.value))[1])
    assert coefficient(Algorithm(beta=named), steps, gap) == named
    assert gap * ((1 + named) ** steps - 1) < 1 < gap * ((1 + named * 1.002) ** steps - 1)


def test_a_step_by_hand_beside_an_infinity():
    plain, masked = torch.tensor([3.0, -1.0]), torch.tensor([3.0, -torch.inf])
    Stride(
        [plain, masked], [torch.ones(2), torch.tensor([1.0, -torch.inf])], [False, True], beta=0.25
    ).step()
    assert plain.tolist() == [3.5, -1.5]
    assert masked.tolist() == [3.5, -torch.inf]
