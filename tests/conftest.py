import os
import sys

import pytest
from hypothesis import settings

from tests.support.faults import Fault
from tests.support.federation import Federation
from tests.support.proxy import Proxy

# Bytecode is kept, or every process that a test starts would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val):
    return val.name if isinstance(val, Fault) else None


@pytest.fixture
def fed(tmp_path):
    with Federation(tmp_path) as federation:
        yield federation


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The finished federation of `standard_job`, with nothing gone wrong."""
    with Federation(tmp_path_factory.mktemp("undisturbed")) as federation:
        federation.standard_job().run().succeeds()
    return federation


@pytest.fixture
def proxy(fed):
    """Stands between `fed`'s workers and its coordinator."""
    with Proxy(fed.port) as link:
        fed.advertised = f"127.0.0.1:{link.port}"
        yield link
