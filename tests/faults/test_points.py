"""A test fails if a fault that it planted was never reached."""

import pytest

from fedstride.common.storage import files
from fedstride.coordinator.run.store import RunStore
from tests.support import points
from tests.support.faults import both, die, override, replace
from tests.support.federation import Federation


def test_a_kill_or_a_substitute_that_is_never_reached_fails_the_test(tmp_path):
    planted = both(
        die(points.before_commit, 3),
        replace(RunStore.roll_back, print),
        replace(RunStore.export, print),
    )
    missed = "never reached: before_commit 3, the substitute of RunStore.roll_back\n"
    with pytest.raises(AssertionError) as failure, Federation(tmp_path) as fed:
        fed.job("Bowl", 2, 1).simulate("--processes=1", setup=planted).wait()
    assert len(fed.lines()) == 2
    assert missed in f"{failure.value}\n"


def test_a_constant_that_is_not_there_cannot_be_overridden():
    with pytest.raises(AttributeError):
        override(files, "ABSENT", 1)
