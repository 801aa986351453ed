from functools import cache

import pytest

from tests.upgrade.jobs import named_job
from tests.upgrade.released import Release, Upgrading


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    release = Release(tmp_path_factory.mktemp("released"))
    with release.server:
        yield release


@pytest.fixture
def fed(tmp_path, release):
    with Upgrading(tmp_path, release) as federation:
        yield federation


@pytest.fixture(scope="session")
def calm(tmp_path_factory, release):
    """Gives the release's finished federation of a job, with nothing gone wrong."""

    @cache
    def finished(name):
        with Upgrading(tmp_path_factory.mktemp("calm"), release) as fed:
            named_job(fed, name).run().succeeds()
        return fed

    return finished
