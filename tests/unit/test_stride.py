import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedstride.common.algorithm import LocalRound
from fedstride.worker.stride import Stride, Unstable


def test_beta_by_hand():
    assert Stride(0.44).coefficient(steps=2, gap=1) == pytest.approx(0.2)
    assert Stride(0.42).coefficient(steps=2, gap=2) == pytest.approx(0.1)
    assert Stride(0, 0.01).coefficient(steps=5, gap=3) == 0.01


@given(st.integers(1, 100_000), st.integers(1, 1000))
def test_the_value_named_as_stable_is_stable_and_nearly_the_largest(steps, gap):
    if steps == gap == 1:
        return  # every beta below 1 is stable
    with pytest.raises(Unstable) as refusal:
        Stride(0, 0.99).coefficient(steps, gap)
    named = float(re.search(r"value is ([^;]+);", str(refusal.value))[1])
    assert Stride(0, named).coefficient(steps, gap) == named
    assert gap * ((1 + named) ** steps - 1) < 1 < gap * ((1 + named * 1.002) ** steps - 1)


def test_a_step_by_hand_beside_an_infinity():
    plain, masked = torch.tensor([3.0, -1.0]), torch.tensor([3.0, -torch.inf])
    read = {"anchor": [torch.ones(2), torch.tensor([1.0, -torch.inf])]}.get
    local = LocalRound(2, 1, 0.1, 1, {}, [plain, masked], [False, True], read, None, None)
    stride = Stride(0.25)
    stride.begin(local)
    stride.after_step(local)
    assert plain.tolist() == [3.5, -1.5]
    assert masked.tolist() == [3.5, -torch.inf]
